"""Slices and updates whose start is computed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import is_integer
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.ops.batching import (
    AXIS,
    ByRoles,
)
from egraph_xla.ops.movement import replaced
from egraph_xla.ops.record import OPS, Op, Trait, define, require, require_axes
from egraph_xla.ops.services import At, Choices, Coder, Draw, Elements, Emitter, Lanes, Site, Use, Value, need
from egraph_xla.ops.values import clamped
from egraph_xla.ops.work import Work, store


def _partial_axes(whole: TensorType, part: TensorType) -> list[int]:
    need(whole.rank)
    return [axis for axis, (n, m) in enumerate(zip(whole.shape, part.shape, strict=True)) if n != m] or [0]


def _starts(out: Emitter, start: Value, axis: int) -> list[Value]:
    zero = out.scalar(0, out.type_of(start).dtype)
    return [start if at == axis else zero for at in range(out.type.rank)]


def _update(code: Coder, out: Elements, update: Elements, starts: dict[int, Elements]) -> None:
    def write(at: At) -> None:
        first = {axis: code.position(own[()], out.shape[axis] - update.shape[axis]) for axis, own in starts.items()}
        out[[index + first.get(axis, 0) for axis, index in enumerate(at)]] = update[at]

    code.each(update.shape, write, is_closed=True)


@define
class DynamicSlice(Op):
    """A slice of one axis from a computed, clamped `start`."""

    batching = ByRoles(AXIS, None, scalar=1)
    signature, traits = "x start : axis size", Trait.PICKS | Trait.STRIDING
    reads, frequency = "slice_sizes", 0.7

    def type(self, x: TensorType, start: TensorType, axis: int, size: int) -> TensorType:
        require_axes([axis], x.rank)
        require(is_integer(start.dtype) and not start.shape, "the start must be an integer scalar")
        require(size <= x.shape[axis], "the slice is larger than the operand")
        return x.with_shape(replaced(x.shape, axis, size))

    def value(self, x: Array, start: Array, axis: int, size: int) -> Array:
        return np.take(x, clamped(start, x.shape[axis] - size) + np.arange(size), axis)

    def element(self, code: Coder, at: At, x: Elements, start: Elements, axis: int, size: int) -> Lanes:
        return x[replaced(at, axis, at[axis] + code.position(start[()], x.shape[axis] - size))]

    def work(self, result: TensorType, *_: Any) -> Work:
        return {"indexed": result.size}

    def read(self, site: Site) -> int:
        x, *starts = site.args
        for axis in _partial_axes(site.type_of(x), site.type):  # XLA merges them again
            x = site.add(self.name, [x, starts[axis]], axis, site.type.shape[axis])
        return x

    def write(self, out: Emitter, x: Value, start: Value, axis: int, size: int) -> Value:
        return out.create("stablehlo.dynamic_slice", [x, *_starts(out, start, axis)], slice_sizes=out.type.shape)

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, x, draw.operand(TensorType("s32", ())), draw.axis(x), draw.random.randint(1, 2))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        axis = draw.choice(range(result.rank))
        x = result.with_shape(replaced(result.shape, axis, result.shape[axis] + draw.integer(0)))
        return [x, TensorType(draw.index_dtype(), ())], (axis, result.shape[axis])


@define
class DynamicUpdateSlice(Op):
    """Writes where `DynamicSlice` reads."""

    batching = ByRoles(AXIS, scalar=2)
    signature, frequency, overwrites = "x update start : axis", 0.3, True
    traits = Trait.KERNEL | Trait.FUSES_OPERANDS | Trait.IN_PLACE

    def type(self, x: TensorType, update: TensorType, start: TensorType, axis: int) -> TensorType:
        require(update == OPS["DynamicSlice"].type(x, start, axis, update.shape[axis]), "the update does not fit")
        return x

    def value(self, x: Array, update: Array, start: Array, axis: int) -> Array:
        result, size = x.copy(), update.shape[axis]
        result[(slice(None),) * axis + (clamped(start, x.shape[axis] - size) + np.arange(size),)] = update
        return result

    def compute(self, code: Coder, out: Elements, x: Elements, update: Elements, start: Elements, axis: int) -> None:
        _update(code, out, update, {axis: start})

    def work(self, result: TensorType, x: TensorType, update: TensorType, *_: Any) -> Work:
        return store(update)

    def read(self, site: Site) -> int:
        x, update, *starts = site.args
        axis, *others = _partial_axes(site.type, site.type_of(update))
        need(not others)
        return site.add(self.name, [x, update, starts[axis]], axis)

    def write(self, out: Emitter, x: Value, update: Value, start: Value, axis: int) -> Value:
        return out.create("stablehlo.dynamic_update_slice", [x, update, *_starts(out, start, axis)])

    def example(self, draw: Draw, x: Any) -> Any:
        part = OPS["DynamicSlice"].example(draw, x)
        update = part if draw.one_in(3) else draw.operand(part.type)
        return draw.make(self.name, x, update, draw.operand(TensorType("s32", ())), part.attrs[0])

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        axis = draw.choice(range(result.rank))
        update = result.with_shape(replaced(result.shape, axis, draw.integer(1, result.shape[axis])))
        return [result, update, TensorType(draw.index_dtype(), ())], (axis,)


@define
class DynamicUpdateBlock(Op):
    """`DynamicUpdateSlice` with a start for each axis."""

    signature, traits, frequency = "x update starts...", DynamicUpdateSlice.traits, 0.1
    mlir, overwrites = "stablehlo.dynamic_update_slice", True

    def type(self, x: TensorType, update: TensorType, starts: Sequence[TensorType]) -> TensorType:
        require(len(starts) == x.rank and len(set(starts)) == 1, "one start of one type for each axis")
        block = x
        for axis, start in enumerate(starts):
            block = OPS["DynamicSlice"].type(block, start, axis, update.shape[axis])
        require(update == block, "the update does not fit")
        return x

    def value(self, x: Array, update: Array, starts: Sequence[Array]) -> Array:
        result, bounds = x.copy(), zip(starts, x.shape, update.shape, strict=True)
        result[np.ix_(*(clamped(start, whole - size) + np.arange(size) for start, whole, size in bounds))] = update
        return result

    def compute(self, code: Coder, out: Elements, x: Elements, update: Elements, starts: Sequence[Elements]) -> None:
        _update(code, out, update, dict(enumerate(starts)))

    def work(self, result: TensorType, x: TensorType, update: TensorType, *_: Any) -> Work:
        return store(update)

    def write(self, out: Emitter, x: Value, update: Value, starts: Sequence[Value]) -> Value:
        return out.create(self.mlir, [x, update, *starts])

    def example(self, draw: Draw, x: Any) -> Any:
        update = draw.operand(x.type.with_shape(max(1, size - 1) for size in x.type.shape))
        return draw.make(self.name, x, update, tuple(draw.operand(TensorType("s32", ())) for _ in x.type.shape))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        update = result.with_shape(draw.integer(1, size) for size in result.shape)
        return [result, update, *[TensorType(draw.index_dtype(), ())] * result.rank], ()
