"""Which values of a kernel are stored, which of those share a loop nest, and in what order all that runs."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from egraph_xla.ir.graph import CAPTURE, OPAQUE, PARAMETER, RESULT, ROOT, WHILE, Graph, Node, behind
from egraph_xla.ir.types import Shape
from egraph_xla.lowering.native.epilogues import products_by_reader
from egraph_xla.lowering.native.tiling import IN_ORDER
from egraph_xla.ops import OPS, Trait, ops_with
from egraph_xla.ops.kernels import cheap_ops
from egraph_xla.ops.movement import merges_axes

_SAME = (CAPTURE, "AtRunTime")
ALIASES = (*_SAME, "Reshape")  # the same elements in the same order
OUTPUTS = (RESULT, "Part")
_VIEWS = ops_with(Trait.VIEW) | {*_SAME, "DynamicSlice", "Constant", "Iota"}  # free to compute again
# Each element comes from the same place of the operands.
_ALIGNED = ops_with(Trait.ELEMENTWISE) | {*_SAME, "Materialize"}
_READ_ONCE = ops_with(Trait.FUSES_OPERANDS | Trait.IN_PLACE | Trait.BRANCHING) | {
    "ScatterAdd",
    "Scatter",
    "ScatterBlocks",
}
_FREE = {"BroadcastInDim", "Constant", "Iota", "Reshape"}
_CHEAP = cheap_ops()
_LARGE_ARRAY, _LONG_CHAIN = 4096, 3  # elements; and how much longer a body may be that spares such arrays a pass
_BEYOND_THE_CACHE, _MOST_RECOMPUTED, _FEWEST_REUSES = 1 << 16, 4, 8
_SEAMED = ops_with(Trait.BRANCHING)
_MOST_STREAMS, _LONG_ARRAY = 8, 128  # that one loop writes, unless each follows from the last; and their elements


class _Size(NamedTuple):
    depth: int
    ops: int
    seams: int  # each cuts a loop in two, and so copies its body


_LARGEST = _Size(depth=24, ops=128, seams=8)  # of one loop's body


@dataclass(eq=False)
class Step:
    """One op, or several that share a loop nest."""

    nodes: list[int]
    shape: Shape | None = None  # of that nest
    over: Shape = ()  # its reduced axes
    ops: int = 0
    is_alone: bool = False  # it has its loops to itself
    aligned: set[int] = field(default_factory=set)  # the stored values that it reads only at the place that it writes
    moved: set[int] = field(default_factory=set)  # and the others

    @property
    def reads(self) -> set[int]:
        return self.aligned | self.moved

    def take(self, other: "Step") -> None:
        self.nodes += other.nodes
        self.over, self.ops = self.over or other.over, self.ops + other.ops
        self.is_alone |= other.is_alone
        self.aligned |= other.aligned
        self.moved |= other.moved


def regions_of(node: Node) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The scope of each region of an opaque op, and what it yields."""
    at = node.attrs[1].operands
    for scope, count in node.attrs[1].regions:
        yield scope, node.args[at : at + count]
        at += count


def is_a_view(node: Node) -> bool:
    """Whether it would be read from other values' memory, or from none."""
    return node.op in _VIEWS


def _is_lazy(node: Node) -> bool:
    """Whether an element can be computed where it is read."""
    return node.op in _VIEWS or (node.op in OPS and OPS[node.op].has_element)


class Schedule:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes
        self.scopes = [max(ROOT, scope) for scope in graph.node_scopes()]
        self.outputs: dict[int, dict[int, int]] = defaultdict(dict)  # of an op with several, by position
        for index, node in enumerate(self._nodes):
            if node.op in OUTPUTS:
                self.outputs[node.args[0]][node.attrs[-1]] = index
        self.is_stored = self._stored()
        self._sizes = self._store_where_too_large()
        self.products = products_by_reader(graph, self.is_stored, self.scopes)
        for product in self.products.values():
            self.is_stored[product] = False
        self._sources: list[Step] = []  # for each node, a step of that node alone
        self.steps: dict[int, list[Step]] = defaultdict(list)
        self._pending: dict[int, list[Step]] = defaultdict(list)
        for index, node in enumerate(self._nodes):
            self._sources.append(self._step_of(index, node))
            if self.is_stored[index] and node.op not in (PARAMETER, *OUTPUTS):
                self._pending[self.scopes[index]].append(self._sources[index])
        for scope, steps in self._pending.items():
            self.steps[scope] = list(self._ordered(steps))

    def owner(self, index: int) -> int:
        """The node whose memory this one is, if it is in memory."""
        while self._nodes[index].op in ALIASES and not self.is_stored[index]:
            index = self._nodes[index].args[0]
        return index

    def reads(self, values: Iterable[int]) -> set[int]:
        """The stored nodes behind them."""
        return set[int]().union(*({own} if self.is_stored[own] else self._sources[own].reads for own in values))

    def reads_within(self, node: Node) -> set[int]:
        """What the regions of an opaque op read from outside."""
        found = set[int]()
        for scope, yields in regions_of(node):
            found.update(self.reads(yields), *(step.reads for step in self._pending[scope]))
        return {own for own in found if self.scopes[own] <= node.attrs[0]}

    def form(self, step: Step) -> tuple[Hashable, list[int]]:
        """What is equal for steps that can share their code, and the stored nodes that this one reads, in its order."""
        numbers, described, read = dict[int, int](), list[Hashable](), list[int]()

        def number(index: int) -> int:
            if index not in numbers:
                node = self._nodes[index]
                if is_read := self.is_stored[index] and index not in step.nodes:
                    read.append(index)
                described.append(node.type if is_read else (node.op, node.attrs, node.type, *map(number, node.args)))
                numbers[index] = len(described) - 1
            return numbers[index]

        return (tuple(map(number, step.nodes)), *described), read

    def predecessor(self, index: int) -> int | None:
        """The node that this one would best overwrite."""
        node = self._nodes[index]
        if node.op != RESULT:
            return self.owner(node.args[0]) if node.op in OPS and OPS[node.op].overwrites else None
        op, position = self._nodes[node.args[0]], node.attrs[1]
        if op.attrs[1].name == WHILE or not op.attrs[1].regions:
            return self.owner(op.args[position]) if op.args else None
        firsts = (self.holders(yields[position], scope)[-1] for scope, yields in regions_of(op))
        return next((own for own in firsts if self.scopes[own] <= op.attrs[0] and self.is_stored[own]), None)

    def holders(self, index: int, scope: int) -> list[int]:
        """The nodes that would best hold one buffer in turn, from `index` backwards to the first outside the scope."""
        found = [self.owner(index)]
        while self.scopes[found[-1]] == scope and (earlier := self.predecessor(found[-1])) is not None:
            found.append(earlier)
        return found

    def _overwritten(self, node: Node) -> tuple[int, ...]:
        if node.op == OPAQUE:
            return node.args[: node.attrs[1].operands] if node.attrs[1].name == WHILE else ()
        return node.args[:1] if node.op in OPS and OPS[node.op].overwrites else ()

    def _stored(self) -> list[bool]:
        """A value is computed where it is read if that computes each element once."""
        nodes, scopes = self._nodes, self.scopes
        stored = [not _is_lazy(node) or node.op == "Materialize" for node in nodes]
        readers, is_wanted = [set[int]() for _ in nodes], [False] * len(nodes)  # through views; and in memory
        overwriters, behind_them = self._overwriters()
        is_shared = [False] * len(nodes)  # stored only because it has several readers
        too_late = [0] * len(nodes)  # the overwriters that must have run when each is read
        for result in self._graph.results:
            is_wanted[result], too_late[result] = True, -1
        for index in reversed(range(len(nodes))):
            node = nodes[index]
            if node.op not in _VIEWS:
                stored[index] |= is_wanted[index] or node.type.size <= 1
                is_shared[index] = len(readers[index]) > 1 and not stored[index]
                stored[index] |= is_shared[index]
            if node.args and node.type.size < nodes[node.args[0]].type.size:  # a part is cheaper to copy than the whole
                stored[index] |= bool(overwriters[behind(nodes, node.args[0], ALIASES)] & too_late[index])
            is_view = node.op in _VIEWS and not stored[index]
            for position, arg in enumerate(node.args):
                is_inner = scopes[arg] < scopes[index] and node.op != CAPTURE
                readers[arg] |= readers[index] if is_view else {index}
                is_wanted[arg] |= (is_view and is_wanted[index]) or scopes[arg] != scopes[index]
                is_wanted[arg] |= self._repeats(node, position)
                too_late[arg] |= behind_them[index] if stored[index] else too_late[index]
                stored[arg] |= is_inner and nodes[arg].op == "Transpose"  # once, for all trips
            if node.op == "Reshape" and merges_axes(nodes[node.args[0]].type.shape, node.type.shape):
                source = behind(nodes, node.args[0], _SAME)
                stored[source] |= nodes[source].op != "Constant"
        return self._recomputing(stored, is_shared)

    def _recomputing(self, stored: list[bool], is_shared: list[bool]) -> list[bool]:
        """A large value is not stored for its readers if a few cheap ops give it from one other."""
        cones: list[set[int]] = []  # each node's ops, and as `~index` the large stored values that those read
        for index, node in enumerate(self._nodes):
            large = (arg for arg in node.args if self._nodes[arg].type.size * _FEWEST_REUSES > node.type.size)
            cone = {index}.union(*({~arg} if stored[arg] else cones[arg] for arg in large))
            cones.append(cone if len(cone) <= _LARGEST.ops else {~index, ~index - 1})
            if is_shared[index] and node.type.nbytes >= _BEYOND_THE_CACHE:
                ops = [self._nodes[own].op for own in cone if own >= 0 and self._nodes[own].op not in _FREE]
                read = [self._nodes[~own].type.nbytes for own in cone if own < 0]
                is_cheap = len(ops) <= _MOST_RECOMPUTED and _CHEAP.issuperset(ops)
                stored[index] = not (is_cheap and sum(read) <= node.type.nbytes)
        return stored

    def _overwriters(self) -> tuple[dict[int, int], list[int]]:
        """As sets of bits: the ops that may overwrite each node, and those of them that each node needs or is."""
        of_node, needed, bit = defaultdict[int, int](int), list[int](), 1
        for node in self._nodes:
            needed.append(reduce(operator.or_, (needed[arg] for arg in node.args), 0))
            for target in (targets := self._overwritten(node)):
                of_node[behind(self._nodes, target, ALIASES)] |= bit
            if targets:
                needed[-1], bit = needed[-1] | bit, bit << 1
        return of_node, needed

    def _repeats(self, node: Node, position: int) -> bool:
        """Whether it may read an element of that operand more than once."""
        if node.op == "Reduce":  # it does not, but a short one would keep the operand's own work out of vectors
            return not self._is_fused(node)
        if not _is_lazy(node):
            return node.op not in _READ_ONCE or (position == 0 and OPS[node.op].overwrites)
        return node.op not in _READ_ONCE and self._nodes[node.args[position]].type.size < node.type.size

    def _is_fused(self, reduction: Node) -> bool:
        terms = self._nodes[reduction.args[0]].type.size // max(1, reduction.type.size)
        return terms > IN_ORDER or (terms > 1 and reduction.type.size > IN_ORDER)

    def _store_where_too_large(self) -> list[_Size]:
        """Returns the size of the expression behind each node."""
        joined = {arg for node in self._nodes if node.op == "Concatenate" for arg in node.args}
        sizes: list[_Size] = []
        for index, node in enumerate(self._nodes):
            below = [sizes[arg] for arg in set(node.args) if not self.is_stored[arg]]
            depths, ops, seams = zip(_Size(0, 0, 0), *below, strict=True)
            sizes.append(size := _Size(1 + max(depths), 1 + sum(ops), sum(seams) + (node.op in _SEAMED)))
            is_seamed = size.seams > _LARGEST.seams and not (node.op == "Concatenate" and index in joined)
            self.is_stored[index] |= size.depth > _LARGEST.depth or size.ops > _LARGEST.ops or is_seamed
        return sizes

    def _step_of(self, index: int, node: Node) -> Step:
        step, operands = Step([index], ops=self._sizes[index].ops), node.args
        if node.op == OPAQUE:
            operands, step.moved = node.args[: node.attrs[1].operands], self.reads_within(node)
        elif node.op == "Reduce" and self._is_fused(node):
            step.shape, step.over = self._nodes[node.args[0]].type.shape, node.attrs[1]
        elif _is_lazy(node):
            step.shape = node.type.shape
        for arg in operands:
            source = Step([], aligned={arg}) if self.is_stored[arg] else self._sources[arg]
            (step.aligned if node.op in _ALIGNED or node.op == "Reduce" else step.moved).update(source.aligned)
            step.moved |= source.moved
        step.is_alone = self._sizes[index].seams > 0 or index in self.products
        return step

    def _ordered(self, steps: list[Step]) -> Iterator[Step]:
        """A nest takes in what it can. An op that may overwrite an array waits for the array's other readers."""
        maker = {own: step for step in steps for own in (*step.nodes, *self.outputs[step.nodes[0]].values())}
        waits = {step: {maker[own] for own in step.reads if own in maker} for step in steps}
        followers, unread = defaultdict(list), Counter(own for step in steps for own in step.reads)
        for step, earlier in waits.items():
            for own in earlier:
                followers[own].append(step)

        def urgency(step: Step) -> tuple[int, int]:
            node = self._nodes[step.nodes[0]]
            targets = step.reads if node.op == OPAQUE else map(self.owner, self._overwritten(node))
            return max((unread[own] > 1 and self._nodes[own].type.nbytes for own in targets), default=0), step.nodes[0]

        ready, nest = [step for step in steps if not waits[step]], None
        while ready:
            if nest and (joining := next((own for own in ready if self._can_join(nest, own)), None)):
                nest.take(step := joining)
            else:
                yield from [nest] if nest else ()
                step = min(ready, key=urgency)
                nest = Step([], step.shape)
                nest.take(step)
            ready.remove(step)
            unread.subtract(step.reads)
            for follower in followers[step]:
                waits[follower].remove(step)
                ready += () if waits[follower] else [follower]
        yield from [nest] if nest else ()

    def _can_join(self, nest: Step, step: Step) -> bool:
        if step.shape is None or step.shape != nest.shape:
            return False
        is_long, is_a_sequel = math.prod(step.shape) > _LONG_ARRAY, nest.nodes[-1] in step.aligned
        most = _LARGEST.ops * (_LONG_CHAIN if is_a_sequel and math.prod(step.shape) > _LARGE_ARRAY else 1)
        if nest.ops + step.ops > most or step.is_alone or nest.is_alone:
            return False
        if is_long and len(nest.nodes) >= _MOST_STREAMS and not is_a_sequel:
            return False
        if math.prod(step.shape) > _LARGE_ARRAY and step.reads.isdisjoint({*nest.nodes, *nest.reads}):
            return False  # it would only be computed, and kept, sooner
        reductions = {own for own in nest.nodes if self._nodes[own].op == "Reduce"}
        is_ready = step.moved.isdisjoint(nest.nodes) and step.aligned.isdisjoint(reductions)
        return is_ready and (not (nest.over and step.over) or nest.over == step.over)
