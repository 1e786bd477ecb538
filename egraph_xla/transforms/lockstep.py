"""In a mapped `while`, each lane has its own counter, but the lanes that still run agree on it.

One shared counter then turns a gather for each lane into one slice, and a scatter into one update.
"""

from typing import NamedTuple

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import integer_range, is_inexact, is_integer
from egraph_xla.ir.graph import STRUCTURAL, Node
from egraph_xla.ops import OPS
from egraph_xla.ops.gathers import indexed_axis
from egraph_xla.options import TARGETS
from egraph_xla.transforms.batching import unbatch
from egraph_xla.transforms.loops import Loop, Replacement, with_loops_changed
from egraph_xla.transforms.transform import RARELY_LOSES, Transform

_MOST_NODES = 300  # in the body, which bounds the depth of the recursion


class _Masked(NamedTuple):
    """A value that is `otherwise` in the lanes that do not run."""

    running: int  # a pred for each lane
    axis: int  # of the lanes
    otherwise: int


SHARED_COUNTERS = Transform(
    "share-counters",
    "Index by one counter for all the lanes of a mapped `while`, with slices rather than gathers and scatters.",
    lambda graph, context: with_loops_changed(graph, context.sites, lambda loop: _Lockstep(loop).shared()),
    RARELY_LOSES,
    least_saving=-0.05,  # The model overprices its scalar ops. A larger loss is work that is now done twice.
    targets=TARGETS,
)


class _Lockstep:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._editor, self._nodes = loop, loop.editor, loop.editor.nodes
        self._masks = {at: mask for at, update in enumerate(loop.updates) if (mask := self._masked(update))}
        self._scalars: dict[int, int | None] = {}  # what all running lanes of a vector hold
        self._running_forms: dict[tuple[int, int], int] = {}

    def _masked(self, index: int) -> _Masked | None:
        node = self._nodes[index]
        if node.op == "Select":
            choice = self._nodes[node.args[0]]
            if choice.type.rank == 1:
                return _Masked(node.args[0], 0, node.args[2])
            if choice.op == "BroadcastInDim" and len(choice.attrs[0]) == 1:
                return _Masked(choice.args[0], choice.attrs[0][0], node.args[2])
        if node.op == "ScatterEach" and (choice := self._nodes[node.args[1]]).op == "Select" and choice.type.rank == 1:
            dropped, (labels, (lane,), _) = self._nodes[choice.args[2]], einsum.parse(node.attrs[0])
            if dropped.op == "Constant" and (dropped.attrs[0].array < 0).all():
                return _Masked(choice.args[0], labels.index(lane), node.args[0])
        return None

    def shared(self) -> Replacement | None:
        old = loop = self._loop
        counters = [at for at in self._masks if self._is_counter(at)]
        running = self._masks[counters[0]].running if counters else None
        if running is None or len(old.inside()) > _MOST_NODES or not self._stays_false(running):
            return None
        for at in counters:
            if self._masks[at].running == running and (start := self._scalar(old.starts[at])) is not None:
                longer, known = loop.with_carry(start, lambda own: own), dict(self._scalars)
                self._scalars[old.carry(at)] = longer.carry(len(loop.starts))
                if (update := self._scalar(self._nodes[old.updates[at]].args[1])) is None:
                    self._scalars = known
                else:
                    loop = longer.with_updates((*loop.updates, update))
        masks = {at: mask for at, mask in self._masks.items() if mask.running == running}
        updates = [self._update(own, masks[at]) if at in masks else own for at, own in enumerate(loop.updates)]
        return None if tuple(updates) == loop.updates else loop.with_updates(updates).closed(old.used)

    def _is_counter(self, position: int) -> bool:
        update = self._nodes[self._loop.updates[position]]
        is_own = self._masks[position].otherwise == self._loop.carry(position)
        return is_own and update.op == "Select" and update.type.rank == 1 and is_integer(update.type.dtype)

    def _operand_axes(self, node: Node, axis: int) -> tuple[int | None, ...] | None:
        found = unbatch(node, [self._editor.type_of(arg) for arg in node.args], axis)
        return found.axes if found else None

    def _stays_false(self, running: int) -> bool:
        """Whether a lane that has stopped stays so, since its test reads only its own state, which then stands."""
        loop, pending, seen = self._loop, list[tuple[int, int | None]]([(running, 0)]), set[tuple[int, int | None]]()
        while pending:
            index, axis = place = pending.pop()
            if place in seen or not loop.is_inside(index):
                continue
            seen.add(place)
            if axis is None:
                return False
            if (position := loop.position_of(index)) is not None:
                if self._masks.get(position) != _Masked(running, axis, index):
                    return False
            elif (axes := self._operand_axes(self._nodes[index], axis)) is None:
                return False
            else:
                pending += zip(self._nodes[index].args, axes, strict=True)
        return True

    def _scalar(self, index: int) -> int | None:
        if index not in self._scalars:
            self._scalars[index] = self._new_scalar(self._nodes[index])
        return self._scalars[index]

    def _new_scalar(self, node: Node) -> int | None:
        is_vector = node.type.size > 0 and node.type.size in node.type.shape
        if node.op in STRUCTURAL or not is_vector or is_inexact(node.type.dtype):
            return None
        if node.op == "Constant":
            return self._editor.splat(node.attrs[0].first, node.type.with_shape(())) if node.attrs[0].is_splat else None
        if node.op == "BroadcastInDim" and not node.attrs[0]:
            return node.args[0]
        if node.op in ("BroadcastInDim", "Reshape") and self._editor.type_of(node.args[0]).size == node.type.size:
            return self._scalar(node.args[0])
        if not OPS[node.op].elementwise:
            return None
        args = [own for own in map(self._scalar, node.args) if own is not None]
        return self._editor.copy(node, args) if len(args) == len(node.args) else None

    def _update(self, index: int, mask: _Masked) -> int:
        node = self._nodes[index]
        if node.op == "Select":
            return self._editor.copy(node, [node.args[0], self._when_running(node.args[1], mask.axis), node.args[2]])
        _, (lane,), row_labels = einsum.parse(node.attrs[0])
        rows = self._when_running(node.args[2], row_labels.index(lane))
        start = self._scalar(self._nodes[node.args[1]].args[1])
        if start is None or not node.type.size:
            return self._editor.copy(node, [*node.args[:2], rows])
        return self._written(node, rows, start, mask)

    def _written(self, node: Node, rows: int, start: int, mask: _Masked) -> int:
        """The scatter `node` as one update."""
        editor, (labels, _, row_labels) = self._editor, einsum.parse(node.attrs[0])
        axis, type, editor.origin = indexed_axis(node.attrs[0]), editor.type_of(start), node.origin
        # A scatter drops what is out of range, where an update would clamp it.
        last = min(node.type.shape[axis] - 1, integer_range(type.dtype)[1])
        bounds = [editor.make("Compare", [start, editor.splat(n, type)], how) for n, how in ((0, "GE"), (last, "LE"))]
        in_range = editor.broadcast(editor.make("And", bounds), (), editor.type_of(mask.running).shape)
        kept = editor.make("DynamicSlice", [node.args[0], start], axis, 1)
        shape = editor.type_of(kept).shape
        written = editor.broadcast(editor.make("And", [mask.running, in_range]), [mask.axis], shape)
        order = einsum.positions(einsum.among(labels, row_labels), row_labels)
        new = editor.reshape(editor.make("Transpose", [rows], order), shape)
        part = editor.make("Select", [written, new, kept])
        return editor.make("DynamicUpdateSlice", [node.args[0], part, start], axis)

    def _when_running(self, index: int, axis: int | None) -> int:
        """A value that agrees with it in the lanes that run, which lie along `axis`."""
        if axis is None or not self._loop.is_inside(index):
            return index
        if (index, axis) not in self._running_forms:
            node, form = self._nodes[index], index
            if axes := self._operand_axes(node, axis):
                args = list(map(self._when_running, node.args, axes))
                is_by_lane = node.op == "Gather" and axes[1] == 0 and self._editor.type_of(node.args[1]).rank == 1
                start = self._scalar(node.args[1]) if is_by_lane else None
                form = self._editor.copy(node, args) if start is None else self._sliced(node, args[0], start)
            self._running_forms[index, axis] = form
        return self._running_forms[index, axis]

    def _sliced(self, gather: Node, table: int, start: int) -> int:
        editor, (labels, _, result) = self._editor, einsum.parse(gather.attrs[0])
        axis, editor.origin = indexed_axis(gather.attrs[0]), gather.origin
        row = editor.index(editor.make("DynamicSlice", [table, start], axis, 1), axis, 0)
        have, want = einsum.among(labels, result), einsum.among(result, labels)
        ordered = editor.make("Transpose", [row], einsum.positions(want, have))
        return editor.broadcast(ordered, einsum.positions(want, result), gather.type.shape)
