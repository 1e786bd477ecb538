"""Runs a mapped loop a few lanes at a time: in threads, with its state in the cache and its lanes in vectors.

The results ask for the values that they need, each along one axis or whole. What is asked for whole is computed again
for each block, so that is right in any case, and it pays if there is little of that.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from egraph_xla.ir.graph import CAPTURE, OPAQUE, PARAMETER, RESULT, ROOT, STRUCTURAL, WHILE, Graph, Node, behind
from egraph_xla.ir.types import TensorType
from egraph_xla.lowering.native.machine import Processor
from egraph_xla.lowering.native.schedule import regions_of
from egraph_xla.ops import OPS
from egraph_xla.ops.batching import LAST, Unbatched, dropped
from egraph_xla.ops.kernels import size_of_work
from egraph_xla.transforms.batching import Batcher, unbatch
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import INDEX, is_plain_loop, loop_of
from egraph_xla.transforms.outlining import with_kernels

_LEAST_WORK = 200_000  # elements, which repay waking the threads
_MOST_REPEATED = 0.3  # of the work
_STATE_BYTES, _MOST_VECTORS = 8 << 10, 8  # of a block's largest value in one trip, and along its lanes
_SHARED_BYTES = 256 << 10  # of a value that each block reads whole
_LEAST_WORK_OF_AN_OP = 8
_COPYING = 4  # ops, that it takes to move an element of a block to its result
_SPREADING = ("BroadcastInDim", "Reshape")

Axis = int | None
Demand = tuple[int, Axis]  # a node, along one axis or whole
_Place = tuple[int, int]  # an opaque op, and the position of a carry or a result


class Mapping(NamedTuple):
    """In place of a `Kernel`'s forms. Its body gives one block, and has a last parameter: the block's first lane."""

    axes: tuple[Axis, ...]  # of the lanes, in each result
    blocks: int
    lanes: int


def with_mapped_loops(graph: Graph, processor: Processor) -> Graph:
    """The whole graph is tried first, and then each outermost loop."""
    nodes, scopes = graph.nodes, graph.node_scopes()
    is_copied = [node.op in ("Constant", "Iota", "BroadcastInDim") for node in nodes]
    loops = [at for at, node in enumerate(nodes) if is_plain_loop(graph, node) and scopes[at] == ROOT]
    everything = [
        at for at, node in enumerate(nodes) if not is_copied[at] and (node.op, scopes[at]) != (PARAMETER, ROOT)
    ]
    for groups in ([everything], [_members(graph, at, is_copied) for at in loops]) if loops else ():
        bodies = (_outlined_body(with_kernels(graph, [own], is_copied)) for own in groups)
        mapped = {
            body: (own, found) for own, body in zip(groups, bodies, strict=True) if (found := _mapped(body, processor))
        }
        if mapped:
            outlined = with_kernels(graph, [own for own, _ in mapped.values()], is_copied)
            replaced = (
                node._replace(attrs=mapped[node.attrs[0]][1]) if node.op == "Kernel" else node
                for node in outlined.nodes
            )
            return Graph(tuple(replaced), outlined.results, outlined.scopes)
    return graph


def _members(graph: Graph, loop: int, is_copied: Sequence[bool]) -> list[int]:
    inner = {scope for scope, _ in regions_of(graph.nodes[loop])}
    for number, scope in enumerate(graph.scopes):
        inner |= {number} if scope.parent in inner else set()
    placed = enumerate(zip(graph.nodes, graph.node_scopes(), strict=True))
    return [
        at for at, (node, scope) in placed if (scope in inner and not is_copied[at]) or loop in (at, *node.args[:1])
    ]


def _outlined_body(graph: Graph) -> Graph:
    return next((node.attrs[0] for node in graph.nodes if node.op == "Kernel"), Graph((), ()))


def _mapped(graph: Graph, processor: Processor) -> tuple[Graph, Mapping] | None:
    plan = _Plan(graph)
    types = (graph.nodes[own].type for own in graph.results)
    largest = max(types, key=lambda own: own.size, default=INDEX)
    width = processor.vector_bytes // max(4, largest.nbytes // max(1, largest.size))
    copying = _COPYING * sum(graph.nodes[own].type.size for own in graph.results)
    for length in sorted({own for own in largest.shape if own >= 2 * width}, reverse=True):
        if plan.total >= _LEAST_WORK and (axes := plan.axes_for(length)):
            lanes = _lanes_of_a_block(length, plan.bytes_for_each_lane(length), width)
            added = copying + plan.repeated_work(plan.demands) * (length // lanes)
            if lanes < length and added <= _MOST_REPEATED * plan.total and plan.shares_little():
                return _Block(plan, lanes).graph(axes), Mapping(axes, length // lanes, lanes)
    return None


def _lanes_of_a_block(length: int, bytes_each: int, width: int) -> int:
    """At least two vectors if it can, since the steps of one wait for each other."""
    most = min(length // 2, width * max(2, min(_MOST_VECTORS, _STATE_BYTES // (bytes_each * width))))
    sizes = (own for own in range(width // 2, most + 1) if not length % own)
    return max(sizes, key=lambda own: (not own % width, own), default=length)


def _tests_of_any_lane(graph: Graph) -> set[int]:
    """Those of the loops in which a lane that is done keeps all its carries. A block may stop when its own are."""
    editor, found = Editor(graph.scopes, graph), set[int]()
    for node in (own for own in graph.nodes if is_plain_loop(graph, own)):
        loop = loop_of(editor, node, node.args, ())
        test, carries = graph.nodes[loop.test], [loop.carry(at) for at in range(len(loop.starts))]
        if test.op == "Reduce" and test.attrs == ("Or", (0,)):
            in_the_body = {loop.carry(at, loop.test_scope): own for at, own in enumerate(carries)}
            goes_on = editor.substituted(loop.inside(test.args), in_the_body).get(test.args[0])
            changed = (
                (graph.nodes[own], carry) for own, carry in zip(loop.updates, carries, strict=True) if own != carry
            )
            if all(
                own.op == "Select" and own.args[2] == carry and behind(graph.nodes, own.args[0], _SPREADING) == goes_on
                for own, carry in changed
            ):
                found.add(loop.test)
    return found


class _Plan:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._nodes = graph, graph.nodes
        weights, self._scopes = graph.scope_weights(), graph.node_scopes()
        self._work = [
            weights[scope] * self._work_of(node) for node, scope in zip(self._nodes, self._scopes, strict=True)
        ]
        self.total = sum(self._work)
        self._owners = {
            own: at for at, node in enumerate(graph.nodes) if node.op == OPAQUE for own, _ in regions_of(node)
        }
        self._tests, self._length = _tests_of_any_lane(graph), 0
        self.demands: set[Demand] = set()
        self.places: dict[_Place, Axis] = {}

    def _work_of(self, node: Node) -> float:
        size = node.op in OPS and size_of_work(node, [self._nodes[arg].type for arg in node.args])
        return size and max(size, _LEAST_WORK_OF_AN_OP)

    def axes_for(self, length: int) -> tuple[Axis, ...] | None:
        """For each result, the axis that asks for the least work whole."""
        self.demands, self.places, self._length, axes = set(), {}, length, dict[int, Axis]()
        for result in sorted(self.graph.results, key=lambda own: -self._nodes[own].type.size):
            fitting: list[Axis] = [axis for axis, size in enumerate(self._nodes[result].type.shape) if size == length]
            options = {axis: found for axis in fitting or [None] if (found := self._with((result, axis)))}
            if not options:
                return None
            axes[result] = min(options, key=lambda axis: self.repeated_work(options[axis][0]))
            self.demands, self.places = options[axes[result]]
        return tuple(axes[own] for own in self.graph.results)

    def _with(self, demand: Demand) -> tuple[set[Demand], dict[_Place, Axis]] | None:
        """None if a carry would be needed in two ways."""
        demands, places, pending = set(self.demands), dict(self.places), [demand]
        while pending:
            if (own := pending.pop()) in demands:
                continue
            demands.add(own)
            index, axis = own
            if not (place := self.place_of(index)):
                found = self.unbatched(index, axis)
                pending += zip(self._nodes[index].args, found.axes, strict=True) if found else [(index, None)]
            elif places.setdefault(place, axis) != axis:
                return None
            else:
                pending += self._sources(place, axis)
        return demands, places

    def place_of(self, index: int) -> _Place | None:
        node = self._nodes[index]
        if node.op == PARAMETER and node.attrs[0] != ROOT:
            return self._owners[node.attrs[0]], node.attrs[1]
        return (node.args[0], node.attrs[1]) if node.op == RESULT else None

    def _sources(self, place: _Place, axis: Axis) -> Iterator[Demand]:
        node = self._nodes[place[0]]
        for arg, position in zip(node.args, _positions_of(node), strict=False):
            if position in (place[1], None):
                yield arg, None if position is None else axis

    def unbatched(self, index: int, axis: Axis) -> Unbatched | None:
        node = self._nodes[index]
        operands = [self._nodes[arg].type for arg in node.args]
        if index in self._tests and operands[0].size == self._length:
            return Unbatched((0,), node.attrs)
        if axis is None or node.op == CAPTURE:
            return Unbatched((axis,) * len(operands), node.attrs)
        whole = self._nodes[node.args[0]] if node.op == "Part" else node
        if whole.op in OPS and (splitting := OPS[whole.op].splitting):
            shapes = [self._nodes[arg].type.shape for arg in whole.args]
            axes = splitting.axes(node.type.shape, shapes, whole.attrs, axis)
            return Unbatched(axes if whole is node else (axis,), node.attrs) if axes else None
        return None if node.op == "Part" or node.type.parts else unbatch(node, operands, axis)

    def repeated_work(self, demands: set[Demand]) -> float:
        return sum(self._work[index] for index, axis in demands if axis is None and index not in self._tests)

    def bytes_for_each_lane(self, length: int) -> int:
        """Of the largest value that a trip computes."""
        inside = (self._nodes[at] for at, axis in self.demands if axis is not None and self._scopes[at] > ROOT)
        computed = (node for node in inside if self._work_of(node) and not OPS[node.op].overwrites)
        return max([1, *(node.type.nbytes // length for node in computed)])

    def shares_little(self) -> bool:
        """As the weights of a product, which a few lanes would not repay fetching."""
        products = (at for at, axis in self.demands if axis is not None and self._nodes[at].op == "DotGeneral")
        shared = (arg for at in products for arg in self._nodes[at].args if (arg, None) in self.demands)
        return sum(self._nodes[own].type.nbytes for own in set(shared)) <= _SHARED_BYTES


def _positions_of(node: Node) -> list[int | None]:
    """For each argument of an opaque op, the position of the result that it feeds, or None if it steers them all."""
    name, _, count, regions = node.attrs[1]
    if name == WHILE:
        return [*range(count), None, *range(count)]
    return [None, *(at for _, yields in regions for at in range(yields))] if regions else [*range(count)]


class _Block:
    """The graph for one block, with the lanes last."""

    def __init__(self, plan: _Plan, lanes: int) -> None:
        self._plan, self._nodes, self._lanes = plan, plan.graph.nodes, lanes
        self._editor, self._made = Editor(plan.graph.scopes), dict[Demand, int]()
        count = sum(node.op == PARAMETER and node.attrs[0] == ROOT for node in self._nodes)
        self._start = self._editor.add(Node(PARAMETER, (), (ROOT, count), INDEX))

    def graph(self, axes: Sequence[Axis]) -> Graph:
        editor, source, wanted = self._editor, self._plan.graph, defaultdict[int, list[Axis]](list)
        for index, axis in sorted(self._plan.demands, key=lambda own: -1 if own[1] is None else own[1]):
            wanted[index].append(axis)
        for index, node in enumerate(self._nodes):
            if node.op == OPAQUE and any(own == index for own, _ in self._plan.places):
                self._made[index, None] = self._opaque(index, node)
            for axis in wanted[index]:
                self._made[index, axis] = self._value(index, node, axis)
        results = tuple(self._in_place(self._made[own], own[1]) for own in zip(source.results, axes, strict=True))
        return Graph(tuple(editor.nodes), results, source.scopes).pruned()

    def _in_place(self, value: int, axis: Axis) -> int:
        return value if axis is None else self._editor.move_axis(value, LAST, axis)

    def _opaque(self, index: int, node: Node) -> int:
        def argument(arg: int, at: int | None) -> int:
            if at is None:
                return self._made[arg, None]
            if (index, at) not in self._plan.places:  # nothing asks for that result
                return self._editor.splat(0, INDEX)
            return self._made[arg, self._plan.places[index, at]]

        return self._editor.add(node._replace(args=tuple(map(argument, node.args, _positions_of(node)))))

    def _value(self, index: int, node: Node, axis: Axis) -> int:
        editor, made = self._editor, self._made
        if self._plan.place_of(index):
            return editor.add(
                node._replace(args=tuple(made[arg, None] for arg in node.args), type=self._type(node, axis))
            )
        if not (found := self._plan.unbatched(index, axis)):
            block = editor.make("DynamicSlice", [made[index, None], self._start], axis, self._lanes)
            return editor.move_axis(block, axis or 0, LAST)
        args = [made[own] for own in zip(node.args, found.axes, strict=True)]
        if axis is None or node.op in STRUCTURAL:
            return editor.add(node._replace(args=tuple(args), type=self._type(node, axis)))
        if node.op == "Part":
            value = editor.make(node.op, args, *node.attrs)
        elif splitting := OPS[node.op].splitting:
            args = list(map(self._in_place, args, found.axes))
            shapes = [editor.type_of(own).shape for own in args]
            value = editor.make(node.op, args, *splitting.fitted(shapes, node.attrs))
        else:
            varies = [own is not None for own in found.axes]
            return Batcher(editor, self._lanes, LAST).make(node.op, args, varies, found.attrs)
        return value if node.type.parts else editor.move_axis(value, axis, LAST)

    def _type(self, node: Node, axis: Axis) -> TensorType:
        if axis is None:
            return node.type
        rest = dropped(node.type.shape, axis)
        return node.type.with_shape((*rest, self._lanes))
