"""Changes to a graph that can be made or left out one by one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from egraph_xla.ir.graph import Graph, GraphBuilder, Node


class Decision(NamedTuple):
    """A rule's making of one type of value. Repeated layers have the same rules and types, so they are one decision."""

    rule: str
    type: str


@dataclass(eq=False)
class Patch:
    """A node of the input goes by its index, and a new node by a negative number."""

    replaces: dict[int, int]
    nodes: dict[int, Node]  # the new ones
    scopes: dict[int, int]  # of the new ones
    removed: tuple[int, ...]  # the replaced nodes, and those that only they needed
    is_plain: bool  # it only removes work, or is forced: it needs no timing
    is_forced: bool
    foreign_rules: tuple[str, ...]  # those of its rules that are the user's
    origin: int
    rules: tuple[str, ...]  # the most telling first
    summary: str
    decisions: frozenset[Decision]
    everywhere: frozenset[str]  # those of its rules that must then take every place that they match
    nanoseconds: tuple[float, float]  # predicted, before and after
    flops: tuple[float, float]

    @property
    def added_ops(self) -> int:
        return sum(bool(node.args) for node in self.nodes.values()) - len(self.removed)


class CycleError(Exception):
    """Patches of different proposals each compute a value from the other's."""


class Overlay:
    """A graph as it would be with some patches, without building it."""

    def __init__(self, graph: Graph, patches: Iterable[Patch]) -> None:
        self.graph = graph
        self._replaces: dict[int, int] = {}
        self._nodes: dict[int, Node] = {}
        self.new_scopes: dict[int, int] = {}
        for patch in patches:
            self._replaces |= patch.replaces
            self._nodes |= patch.nodes
            self.new_scopes |= patch.scopes

    def swapped(self, out: Iterable[Patch], into: Patch) -> "Overlay":
        other = Overlay(self.graph, [into])
        gone = {old for patch in out for old in patch.replaces}
        other._replaces = {old: new for old, new in self._replaces.items() if old not in gone} | into.replaces
        other._nodes, other.new_scopes = self._nodes | into.nodes, self.new_scopes | into.scopes
        return other

    def node(self, number: int) -> Node:
        return self._nodes[number] if number < 0 else self.graph.nodes[number]

    def resolve(self, number: int) -> int:
        if number not in self._replaces:
            return number
        for _ in range(len(self._replaces) + 1):
            if number not in self._replaces:
                return number
            number = self._replaces[number]
        raise CycleError

    def postorder(self, roots: Sequence[int], operands: Callable[[int], Sequence[int]]) -> Iterator[int]:
        """What `roots` need, each after its operands."""
        done: dict[int, bool] = {}
        pending = [(root, False) for root in reversed(roots)]
        while pending:
            number, leaving = pending.pop()
            if leaving:
                done[number] = True
                yield number
            elif number not in done:
                done[number] = False
                pending += [(number, True), *((arg, False) for arg in reversed(operands(number)))]
            elif not done[number]:
                raise CycleError

    def operands(self, number: int) -> list[int]:
        return [self.resolve(arg) for arg in self.node(number).args]

    def built(self) -> tuple[Graph, dict[int, int]]:
        """The graph, in the order that the user wrote, and where each node went."""
        source, builder, places = self.graph, GraphBuilder(), dict[int, int]()
        operands = cache(self.operands)
        live = set(self.postorder([self.resolve(root) for root in source.roots], operands))
        written = [number for number in map(self.resolve, range(len(source.nodes))) if number in live]
        for number in self.postorder(written, operands):
            op, _, attrs, type, origin = self.node(number)
            args = tuple([places[arg] for arg in operands(number)])
            places[number] = builder.add(Node(op, args, attrs, type, origin))
        results, effects = (tuple(places[self.resolve(r)] for r in own) for own in (source.results, source.effects))
        return Graph(tuple(builder.nodes), results, source.scopes, effects), places


def apply_patches(graph: Graph, patches: Iterable[Patch]) -> Graph:
    return Overlay(graph, patches).built()[0]
