"""A whole function as one flat list of nodes in dependency order, regions included.

A modelled node belongs to no region: it runs in the outermost scope that has its operands.
That is what moves invariant work out of loops. Branches and all other regions are *fenced*:
outer values enter them through a Capture, which pins whatever is computed from it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from egraph_xla.ir.types import TensorType

PARAMETER = "Parameter"  # attrs: (scope, position)
CAPTURE = "Capture"  # args: (outer value,), attrs: (scope,)
OPAQUE = "Opaque"  # args: operands, then each region's results, then earlier effects; attrs: (scope, OpaqueOp)
RESULT = "Result"  # args: (opaque node,), attrs: (scope, position)
STRUCTURAL = frozenset({PARAMETER, CAPTURE, OPAQUE, RESULT})

ROOT = 0
FLOATING = -1  # the scope of a node that is computed from constants alone
NO_ORIGIN = -1
WHILE, CASE = "stablehlo.while", "stablehlo.case"
WRITTEN_ANEW = -1  # the source of a loop whose carries have changed, or of a case that a rule built


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]
    attrs: tuple[Any, ...]
    type: TensorType
    origin: int = NO_ORIGIN  # which op of the source gives this node its location


class OpaqueOp(NamedTuple):
    name: str
    source: int  # which op of the source to copy
    operands: int
    regions: tuple[tuple[int, int], ...]  # the scope and the number of results of each


class Scope(NamedTuple):
    parent: int
    fenced: bool
    trips: float  # runs for each run of the parent
    partitioned: bool = False  # XLA's SPMD partitioner will split its values across devices
    depends_on_data: bool = False  # `trips` is only a guess


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    scopes: tuple[Scope, ...] = (Scope(FLOATING, True, 1.0),)
    effects: tuple[int, ...] = ()  # kept although no result needs them

    @property
    def roots(self) -> tuple[int, ...]:
        return self.results + self.effects

    def node_scopes(self) -> list[int]:
        # A scope's number exceeds its parent's, so along one chain the largest is the innermost.
        found: list[int] = []
        for node in self.nodes:
            found.append(node.attrs[0] if node.op in STRUCTURAL else innermost(found[arg] for arg in node.args))
        return found

    def scope_weights(self) -> dict[int, float]:
        """How often each scope runs in one call."""
        weights = {FLOATING: 1.0}
        for number, scope in enumerate(self.scopes):
            weights[number] = weights[scope.parent] * scope.trips
        return weights

    def live(self) -> set[int]:
        live = set(self.roots)
        for index in reversed(range(len(self.nodes))):
            if index in live:
                live.update(self.nodes[index].args)
        return live

    def pruned(self) -> "Graph":
        """The graph without the nodes that nothing needs."""
        position = {index: at for at, index in enumerate(sorted(self.live()))}

        def moved(indices: tuple[int, ...]) -> tuple[int, ...]:
            return tuple([position[index] for index in indices])

        nodes = tuple(self.nodes[index]._replace(args=moved(self.nodes[index].args)) for index in position)
        return Graph(nodes, moved(self.results), self.scopes, moved(self.effects))


def innermost(scopes: Iterable[int]) -> int:
    return max(scopes, default=FLOATING)


def behind(nodes: Sequence[Node], index: int, ops: Collection[str]) -> int:
    """The first node that is none of `ops`, going from `index` through first operands."""
    while nodes[index].op in ops:
        index = nodes[index].args[0]
    return index


class GraphBuilder:
    """Collects nodes, sharing equal ones."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._known: dict[tuple[Any, ...], int] = {node[:4]: at for at, node in enumerate(self.nodes)}

    def add(self, node: Node) -> int:
        index = self._known.setdefault(node[:4], len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(node)
        return index
