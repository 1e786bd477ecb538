"""The values of a counted loop's body for all steps at once, with a row for each step."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from egraph_xla.costs.loops import Form, Prices
from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.ir.graph import PARAMETER, ROOT, Node
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.ops import Trait, evaluate, ops_with
from egraph_xla.ops.batching import FIRST
from egraph_xla.transforms.batching import Batcher, can_batch
from egraph_xla.transforms.cuts import STAYS
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import Loop

MOST_TRIPS = 1 << 22  # each step's indices are computed
_ELEMENTWISE, _VIEWS = ops_with(Trait.ELEMENTWISE), ops_with(Trait.VIEW)


class Stack(NamedTuple):
    """A carry that only collects one value of each step."""

    value: int
    axis: int
    falls: bool


@lru_cache(maxsize=4096)
def _batched_forms(form: Form, varies: tuple[bool, ...], trips: int) -> list[Form]:
    (op, operands, attrs), editor = form, Editor(())
    types = [x.with_shape((trips, *x.shape)) if own else x for x, own in zip(operands, varies, strict=True)]
    args = [editor.add(Node(PARAMETER, (), (ROOT, at), type)) for at, type in enumerate(types)]
    Batcher(editor, trips, FIRST).make(op, args, varies, attrs)
    return [(node.op, tuple(map(editor.type_of, node.args)), node.attrs) for node in editor.nodes if node.args]


class Steps:
    """The rows are in the order in which the loop indexes most of its arrays, so a reverse scan reverses nothing."""

    def __init__(self, loop: Loop, trips: int) -> None:
        self.loop, self.trips, self.editor = loop, trips, loop.editor
        self.body = [index for index in loop.inside() if self.editor.scope_of[index] == loop.body_scope]
        self.users: dict[int, list[Hashable]] = defaultdict(list)
        for index in loop.inside():
            for arg in self.editor.nodes[index].args:
                self.users[arg].append(index)
        for root in (loop.test, *loop.updates, *loop.effects):
            self.users[root].append(STAYS)
        self._counters = {loop.carry(at): own for at in range(len(loop.starts)) if (own := loop.counter(at))}
        self._indices = self._indices_by_step()
        nodes, rows = self.editor.nodes, np.arange(trips)
        starts = [nodes[at].args[-1] for at in self.body if nodes[at].op in ("DynamicSlice", "DynamicUpdateSlice")]
        known = [self._indices[start] for start in starts if start in self._indices]
        self.is_reversed = sum(np.array_equal(own, rows[::-1]) - np.array_equal(own, rows) for own in known) > 0
        self.batcher = Batcher(self.editor, trips, FIRST)
        # These cost nothing on either side: counters, what they index, and views of those.
        self.free = {*self._counters, *self._indices}
        for index in self.body:
            node = nodes[index]
            is_row = node.op == "DynamicSlice" and node.attrs[1] == 1 and not loop.is_inside(node.args[0])
            if (is_row and self.first_row(node.args[1], self._length(index))) or (
                node.op in _VIEWS and node.args[0] in self.free and self.can_batch(index)
            ):
                self.free.add(index)

    def _indices_by_step(self) -> dict[int, Array]:
        """The integers that are computed from counters alone."""
        nodes, found = self.editor.nodes, dict[int, Array]()
        for index in self.body:
            node = nodes[index]
            if node.type.shape or node.op not in (*_ELEMENTWISE, "Parameter") or node.type.dtype == "opaque":
                continue
            if index in self._counters:
                start, step = (np.array(number % 2**64, np.uint64) for number in self._counters[index])
                counts = start + step * np.arange(self.trips, dtype=np.uint64)
                found[index] = evaluate("Convert", [counts], (node.type.dtype,))
            elif node.args and all(arg in found or nodes[arg].op == "Constant" for arg in node.args):
                operands = [found[arg] if arg in found else nodes[arg].attrs[0].array for arg in node.args]
                if not any(is_inexact(nodes[own].type.dtype) for own in (index, *node.args)):
                    found[index] = evaluate(node.op, np.broadcast_arrays(*operands), node.attrs)
        return found

    def _length(self, index: int) -> int:
        node = self.editor.nodes[index]
        return int(self.editor.type_of(node.args[0]).shape[node.attrs[0]])

    def first_row(self, start: int, length: int) -> tuple[int, bool] | None:
        """If the index `start` runs through neighbouring places below `length`: the lowest, and whether it falls."""
        if start not in self._indices:
            return None
        places = self._indices[start][:: -1 if self.is_reversed else 1].astype(np.int64)
        lowest = int(places.min())
        for falls in (False, True) if 0 <= lowest <= length - self.trips else ():
            if np.array_equal(places[:: -1 if falls else 1], lowest + np.arange(self.trips)):
                return lowest, falls
        return None

    def is_only_updated(self, position: int) -> bool:
        loop = self.loop
        is_read = len(self.users[loop.carry(position)]) != 1 or self.users[loop.carry(position, loop.test_scope)]
        return position in loop.used and not is_read and self.users[loop.updates[position]] == [STAYS]

    def collected(self) -> dict[int, Stack]:
        """The carries that are stacks, by position."""
        outputs = filter(self.is_only_updated, range(len(self.loop.starts)))
        return {at: stack for at in outputs if (stack := self._as_stack(at))}

    def _as_stack(self, position: int) -> Stack | None:
        node = self.editor.nodes[self.loop.updates[position]]
        if node.op != "DynamicUpdateSlice" or node.args[0] != self.loop.carry(position):
            return None
        (axis,), (_, value, start) = node.attrs, node.args
        lengths = node.type.shape[axis], self.editor.type_of(value).shape[axis]
        rows = self.first_row(start, lengths[0]) if lengths == (self.trips, 1) else None
        return Stack(value, axis, rows[1]) if rows else None

    def as_collected(self, stack: Stack, rows: int) -> int:
        """The carry's final value, from the `rows` of what it collects."""
        (value, axis, falls), editor = stack, self.editor
        shape = editor.type_of(value).shape
        rows = editor.reshape(rows, (self.trips, *shape[:axis], *shape[axis + 1 :]))
        return editor.move_axis(editor.make("Reverse", [rows], (0,)) if falls else rows, FIRST, axis)

    def varies(self, index: int) -> list[bool]:
        return [self.loop.is_inside(arg) for arg in self.editor.nodes[index].args]

    def can_batch(self, index: int) -> bool:
        node = self.editor.nodes[index]
        return can_batch(node, [self.editor.type_of(arg) for arg in node.args], self.varies(index))

    def form(self, index: int) -> Form:
        node = self.editor.nodes[index]
        return node.op, tuple(map(self.editor.type_of, node.args)), node.attrs

    def batched_time(self, index: int, prices: Prices) -> float:
        """Of a node for all steps at once. It is infinite if that cannot be done, or would be less accurate."""
        if not self.can_batch(index):
            return math.inf
        return prices.batched(form := self.form(index), _batched_forms(form, tuple(self.varies(index)), self.trips))

    def with_row(self) -> tuple[Loop, int]:
        """The loop, with a new counter if it needs one, and the row of the current step."""
        wide = (index for index in self._indices if self.editor.type_of(index).dtype in ("s32", "s64"))
        if found := next((index for index in wide if self.first_row(index, self.trips) == (0, False)), None):
            return self.loop, found
        editor, type = self.editor, TensorType("s32", ())
        start, step = (editor.splat(n, type) for n in ((self.trips - 1, -1) if self.is_reversed else (0, 1)))
        loop = self.loop.with_carry(start, lambda row: editor.make("Add", [row, step]))
        return loop, loop.carry(len(self.loop.starts))

    def stacks(self, wanted: list[int], given: Mapping[int, int]) -> dict[int, int]:
        """Computes `wanted` outside the loop, from the stacks that are `given`."""
        found = dict(given)
        for index in self.editor.cone(wanted, lambda index: self.loop.is_inside(index) and index not in given):
            self.editor.origin = self.editor.nodes[index].origin
            found[index] = self._stack(index, found)
        return found | {index: self.batcher.spread(index) for index in wanted if not self.loop.is_inside(index)}

    def _stack(self, index: int, found: Mapping[int, int]) -> int:
        editor, node = self.editor, self.editor.nodes[index]
        type = node.type.with_shape((self.trips, *node.type.shape))
        if index in self._counters:
            start, step = self._counters[index]
            start, step = (start + step * (self.trips - 1), -step) if self.is_reversed else (start, step)
            rows = editor.make("Convert", [editor.make("Iota", (), "s32", type.shape, 0)], type.dtype)
            first, stride = (editor.splat(number % 2**64, type) for number in (start, step))
            return editor.make("Add", [first, editor.make("Multiply", [rows, stride])])
        if node.op == "DynamicSlice" and index in self.free:
            lowest, falls = self.first_row(node.args[1], self._length(index)) or (0, False)
            rows = editor.move_axis(node.args[0], node.attrs[0], FIRST)
            rest = editor.type_of(rows).shape[1:]
            bounds = (lowest, *(0 for _ in rest)), (lowest + self.trips, *rest), (1,) * node.type.rank
            rows = editor.make("Slice", [rows], *bounds)
            return editor.reshape(editor.make("Reverse", [rows], (0,)) if falls else rows, type.shape)
        args = [found[arg] if self.loop.is_inside(arg) else arg for arg in node.args]
        return self.batcher.make(node.op, args, self.varies(index), node.attrs)
