"""What is shared by the code that recognises one op in the several that JAX writes for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from egraph_xla.ir.dtypes import DTYPES, is_integer, preserves_values
from egraph_xla.ir.graph import CAPTURE, OPAQUE, PARAMETER, RESULT, WHILE, Graph, GraphBuilder, Node
from egraph_xla.ir.types import UNMODELLED, Shape
from egraph_xla.mlir.locations import Origin
from egraph_xla.ops import infer
from egraph_xla.ops.services import need
from egraph_xla.readers.loops import count_trips

Formula = Any  # a name, a number, or an op with the formulas of its operands and then its attributes


class Loop(NamedTuple):
    trips: int | None
    starts: Sequence[int]
    yields: Sequence[int]
    scope: int  # of its body


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


class Idioms:
    """Looks back from the node that was read last. Whatever does not fit raises Unmodelled."""

    def __init__(self, builder: GraphBuilder, origins: Sequence[Origin]) -> None:
        self._builder, self._origins, self.nodes = builder, origins, builder.nodes
        self._provisional: list[tuple[int, int, Node]] = []

    def add(self, op: str, args: Sequence[int], *attrs: Any, like: int) -> int:
        """A node at the source location of `like`."""
        type = infer(op, tuple(self.nodes[arg].type for arg in args), attrs)
        return self._builder.add(Node(op, tuple(args), attrs, type, self.nodes[like].origin))

    def _giver(self, result: int) -> tuple[Node, int]:
        """The opaque node that gives a result, and which it is. From HLO, several results come as one tuple."""
        node = self.nodes[result]
        need(node.op == RESULT)
        opaque = self.nodes[node.args[0]]
        if opaque.attrs[1].name != "stablehlo.get_tuple_element":
            return opaque, node.attrs[1] if node.type != UNMODELLED else -1
        return self._giver(opaque.args[0])[0], self._origins[opaque.attrs[1].source].op.attributes["index"].value

    def source(self, result: int, position: int) -> Any:
        """The MLIR op of which a node is this result."""
        opaque, at = self._giver(result)
        need(at == position)
        return self._origins[opaque.attrs[1].source].op

    def unless_needed_anyway(self, new: int, old: int, result: int) -> int:
        """`new` stands for `old` only if nothing else turns out to need the op that gives `result`."""
        need(all(old == its for own, its, _ in self._provisional if own == new))  # it can go back to only one node
        self._provisional.append((new, old, self._giver(result)[0]))
        return new

    def settled(self, graph: Graph) -> Graph:
        """The whole graph, before it is pruned."""
        live = {id(node) for at in graph.live() if (node := graph.nodes[at]).op == OPAQUE} if self._provisional else ()
        undone = {new: graph.nodes[old] for new, old, giver in self._provisional if id(giver) in live}
        return replace(graph, nodes=tuple(undone.get(at, node) for at, node in enumerate(graph.nodes)))

    def operands(self, result: int) -> tuple[int, ...]:
        """Those of the opaque op that gives `result`."""
        opaque = self._giver(result)[0]
        return opaque.args[: opaque.attrs[1].operands]

    def number(self, index: int) -> Any:
        node = self.nodes[index]
        return node.attrs[0].first if node.op == "Constant" and node.attrs[0].is_splat else None

    def plain(self, index: int) -> int:
        """What a node is but for unit axes, captures and integers made wider."""
        node = self.nodes[index]
        x = self.nodes[node.args[0]].type if node.args else node.type
        keeps_order = node.op == "Reshape" or (
            node.op == "BroadcastInDim" and [*node.attrs[0]] == sorted(node.attrs[0])
        )
        widens = node.op == "Convert" and is_integer(node.type.dtype) and preserves_values(x.dtype, node.type.dtype)
        is_same = node.op == CAPTURE or widens or (keeps_order and squeezed(x.shape) == squeezed(node.type.shape))
        return self.plain(node.args[0]) if is_same else index

    def index(self, index: int) -> int:
        """`plain`, for an index that is in range, and so without JAX's wrapping of negative ones, or its narrowing."""
        node = self.nodes[index := self.plain(index)]
        if node.op == "Convert" and is_integer(node.type.dtype) and DTYPES[node.type.dtype].bits >= 32:
            return self.index(node.args[0]) if is_integer(self.nodes[node.args[0]].type.dtype) else index
        test = self.nodes[node.args[0]] if node.op == "Select" else node
        if node.op == "Select" and (test.op, test.attrs) == ("Compare", ("LT",)) and self.number(test.args[1]) == 0:
            return self.index(node.args[2]) if self.plain(test.args[0]) == self.plain(node.args[2]) else index
        return index

    def loop(self, result: int) -> Loop:
        """The loop without effects that gives `result`."""
        node = self.nodes[self.nodes[result].args[0]]
        need(node.op == OPAQUE and node.attrs[1].name == WHILE and len(node.args) == 2 * node.attrs[1].operands + 1)
        count = node.attrs[1].operands
        starts, yields = node.args[:count], node.args[count + 1 :]
        scopes = [scope for scope, _ in node.attrs[1].regions]
        return Loop(
            count_trips(self.nodes, starts, scopes, node.args[count : count + 1], yields), starts, yields, scopes[1]
        )

    def carry(self, loop: Loop, index: int) -> int | None:
        """The position of the carry that a node is."""
        node = self.nodes[index]
        return node.attrs[1] if node.op == PARAMETER and node.attrs[0] == loop.scope else None

    def formula(self, index: int, names: Mapping[int, str], depth: int = 8) -> Formula:
        node = self.nodes[index := index if index in names else self.plain(index)]
        if index in names or self.number(index) is not None:
            return names.get(index, self.number(index))
        need(depth)
        return (node.op, *(self.formula(arg, names, depth - 1) for arg in node.args), *node.attrs)
