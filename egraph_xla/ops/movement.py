"""Ops that move elements without arithmetic."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.types import Array, Shape, TensorType
from egraph_xla.ops.batching import (
    AXES,
    AXIS,
    LENGTHS,
    Attrs,
    Batching,
    ByRoles,
    NewAxis,
    Unbatched,
    dropped,
    lowered,
)
from egraph_xla.ops.record import Op, Trait, define, require, require_axes
from egraph_xla.ops.services import At, Choices, Coder, Draw, Elements, Emitter, Lanes, Site, Use, Value
from egraph_xla.ops.work import VECTOR, Work, indexed, moved

_VIEW = Trait.VIEW | Trait.PICKS


def broadcast(x: Array, axes: Shape, shape: Shape) -> Array:
    placed = [x.shape[axes.index(axis)] if axis in axes else 1 for axis in range(len(shape))]
    return np.broadcast_to(x.transpose(np.argsort(axes)).reshape(placed), shape)


def replaced(shape: Sequence[Any], axis: int, size: Any) -> tuple[Any, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def padded_shape(shape: Shape, low: Shape, high: Shape, interior: Shape) -> Shape:
    require(all(gap >= 0 for gap in interior), "negative interior padding")
    return tuple(a + b + n + max(n - 1, 0) * gap for n, a, b, gap in zip(shape, low, high, interior, strict=True))


def pad(x: Array, fill: Array, low: Shape, high: Shape, interior: Shape) -> Array:
    result = np.full(padded_shape(x.shape, low, high, interior), fill, x.dtype)
    places = [start + np.arange(size) * (gap + 1) for size, start, gap in zip(x.shape, low, interior, strict=True)]
    kept = [(place >= 0) & (place < size) for place, size in zip(places, result.shape, strict=True)]
    result[np.ix_(*(place[keep] for place, keep in zip(places, kept, strict=True)))] = x[np.ix_(*kept)]
    return result


def padded_element(code: Coder, at: At, x: Elements, fill: Lanes, low: Shape, interior: Shape, axis: int = 0) -> Lanes:
    """The axes before `axis` are those of `x` already."""
    if axis == len(at):
        return x[at]
    step, size = interior[axis] + 1, x.shape[axis]

    def inside(own: At) -> Lanes:
        if step == 1:
            return padded_element(code, own, x, fill, low, interior, axis + 1)
        spread = code.number(own[axis], "u32")
        nearest = replaced(own, axis, code.position(spread / step, size - 1))
        return (spread % step).equals(0).select(padded_element(code, nearest, x, fill, low, interior, axis + 1), fill)

    def from_the_start(own: At) -> Lanes:
        return code.split(own, axis, max(0, (size - 1) * step + 1), inside, lambda _: fill)

    return code.split(replaced(at, axis, at[axis] - low[axis]), axis, 0, lambda _: fill, from_the_start)


class _OfBroadcast(Batching):
    def unbatch(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> Unbatched | None:
        source = attrs[0].index(axis) if axis in attrs[0] else None
        is_stretched = source is not None and operands[0][source] != result[axis]
        return None if is_stretched else Unbatched((source,), (lowered(attrs[0], axis), dropped(result, axis)))

    def batch(self, new: NewAxis, varies: Sequence[bool], attrs: Attrs) -> Attrs:
        return new.with_axes(attrs[0], len(attrs[1])), new.added(attrs[1], new.length)


@define
class BroadcastInDim(Op):
    """Axis `i` of `x` becomes axis `axes[i]`."""

    batching = _OfBroadcast()
    signature, arrays = "x : axes shape", "broadcast_dimensions"
    traits = _VIEW | Trait.STRIDING | Trait.GENERATOR | Trait.LOCAL

    def type(self, x: TensorType, axes: Shape, shape: Shape) -> TensorType:
        require_axes(axes, len(shape))
        require(all(size in (1, shape[axis]) for size, axis in zip(x.shape, axes, strict=True)), "sizes differ")
        return x.with_shape(shape)

    def value(self, x: Array, axes: Shape, shape: Shape) -> Array:
        return broadcast(x, axes, shape)

    def element(self, code: Coder, at: At, x: Elements, axes: Shape, shape: Shape) -> Lanes:
        return x[[at[axis] for axis in axes]]

    def work(self, result: TensorType, x: TensorType, *_: Any) -> Work:
        return {} if result.size == x.size else indexed(result) if x.size > 1 else {"indexed": result.size}

    def example(self, draw: Draw, x: Any) -> Any:
        order = draw.shuffled(range(x.type.rank + 1)) if draw.one_in(3) else tuple(range(x.type.rank + 1))
        axes = einsum.without(order, [draw.random.randrange(len(order))])
        shape = tuple(x.type.shape[axes.index(axis)] if axis in axes else draw.size() for axis in range(len(order)))
        return draw.make(self.name, x, axes, shape)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        axes = draw.arrangement(range(result.rank))
        return [result.with_shape(draw.choice([result.shape[axis], 1]) for axis in axes)], (axes, result.shape)


def _reshaped_runs(before: Shape, after: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of each shape that hold the same elements. Axes of size 1 are left out."""
    old, new = (iter([axis for axis, size in enumerate(shape) if size > 1]) for shape in (before, after))
    for first in old if math.prod(before) else ():
        runs: tuple[list[int], list[int]] = [first], []
        while excess := math.prod(before[axis] for axis in runs[0]) - math.prod(after[axis] for axis in runs[1]):
            runs[excess > 0].append(next(new if excess > 0 else old))
        yield runs


def merges_axes(before: Shape, after: Shape) -> bool:
    return any(len(old) > 1 for old, _ in _reshaped_runs(before, after))


def place_before_reshape(at: At, before: Shape, after: Shape) -> At:
    place = [0] * len(before)
    for old, new in _reshaped_runs(before, after):
        place[old[-1]] = sum(at[axis] * math.prod(after[axis + 1 : new[-1] + 1]) for axis in new)
    return place


class _OfReshape(Batching):
    def unbatch(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> Unbatched | None:
        (x,), before = operands, math.prod(result[:axis])
        same = (at for at, size in enumerate(x) if size == result[axis] and math.prod(x[:at]) == before)
        return next((Unbatched((source,), (dropped(result, axis),)) for source in same), None)

    def batch(self, new: NewAxis, varies: Sequence[bool], attrs: Attrs) -> Attrs:
        return (new.added(attrs[0], new.length),)


@define
class Reshape(Op):
    """The same elements in row-major order."""

    batching = _OfReshape()
    signature, traits = "x : shape", _VIEW | Trait.LAYOUT | Trait.ALIAS | Trait.CHEAP

    def type(self, x: TensorType, shape: Shape) -> TensorType:
        require(math.prod(shape) == x.size, "the number of elements differs")
        return x.with_shape(shape)

    def value(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def element(self, code: Coder, at: At, x: Elements, shape: Shape) -> Lanes:
        """Where axes merge, `x` is in memory, and so its last one can count on past its end."""
        return x[place_before_reshape(at, x.shape, shape)]

    def work(self, *_: Any) -> Work:
        return {}

    def example(self, draw: Draw, x: Any) -> Any:
        axis, shape = draw.axis(x), x.type.shape
        pair = shape[axis : axis + 2]
        middle = draw.random.choice([(math.prod(pair),), (1, *pair), pair[::-1]])
        return draw.make(self.name, x, (*shape[:axis], *middle, *shape[axis + 2 :]))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [result.with_shape(draw.factors(result.size))], (result.shape,)


class _OfTranspose(Batching):
    def unbatch(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> Unbatched:
        return Unbatched((attrs[0][axis],), (lowered(attrs[0], attrs[0][axis]),))

    def batch(self, new: NewAxis, varies: Sequence[bool], attrs: Attrs) -> Attrs:
        return (new.with_axes(attrs[0], len(attrs[0])),)


@define
class Transpose(Op):
    """Axis `i` is axis `order[i]` of `x`."""

    batching = _OfTranspose()
    signature, arrays = "x : order", "permutation"
    traits = _VIEW | Trait.LAYOUT | Trait.STRIDING | Trait.LOCAL

    def type(self, x: TensorType, order: Shape) -> TensorType:
        require(sorted(order) == list(range(x.rank)), "not a permutation")
        return x.with_shape(x.shape[axis] for axis in order)

    def value(self, x: Array, order: Shape) -> Array:
        return x.transpose(order)

    def element(self, code: Coder, at: At, x: Elements, order: Shape) -> Lanes:
        return x[[at[order.index(axis)] for axis in range(len(order))]]

    def work(self, result: TensorType, x: TensorType, order: Shape) -> Work:
        return moved(x, order)

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, x, draw.shuffled(range(x.type.rank)))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        order = draw.arrangement(range(result.rank), result.rank)
        return [result.with_shape(result.shape[order.index(axis)] for axis in range(result.rank))], (order,)


@define
class Slice(Op):
    """A static slice."""

    batching = ByRoles(0, LENGTHS, 1)
    signature, arrays = "x : starts limits strides", "start_indices limit_indices strides"
    traits, frequency = _VIEW | Trait.STRIDING, 2

    def type(self, x: TensorType, starts: Shape, limits: Shape, strides: Shape) -> TensorType:
        bounds = list(zip(x.shape, starts, limits, strides, strict=True))
        require(all(0 <= start <= limit <= size and step > 0 for size, start, limit, step in bounds), "out of bounds")
        return x.with_shape((limit - start + step - 1) // step for _, start, limit, step in bounds)

    def value(self, x: Array, starts: Shape, limits: Shape, strides: Shape) -> Array:
        return x[tuple(map(slice, starts, limits, strides))]

    def element(self, code: Coder, at: At, x: Elements, starts: Shape, limits: Shape, strides: Shape) -> Lanes:
        return x[[index * step + start for index, start, step in zip(at, starts, strides, strict=True)]]

    def work(self, result: TensorType, x: TensorType, starts: Shape, limits: Shape, strides: Shape) -> Work:
        last = max((axis for axis, size in enumerate(x.shape) if size != 1), default=None)
        if last is not None and (strides[last] > 1 or result.shape[last] == 1):
            return {"strided": result.size}
        return indexed(result)

    def example(self, draw: Draw, x: Any) -> Any:
        starts, limits, strides = [0] * x.type.rank, list(x.type.shape), [1] * x.type.rank
        for axis in draw.axes(x.type.rank, 1) if x.type.size else ():
            starts[axis] = draw.random.randrange(limits[axis])
            limits[axis] = draw.random.randint(starts[axis] + 1, limits[axis])
            strides[axis] += draw.one_in(3)
        return draw.make(self.name, x, tuple(starts), tuple(limits), tuple(strides))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        starts, strides = (tuple(draw.integer(least) for _ in result.shape) for least in (0, 1))
        bounds = zip(starts, result.shape, strides, strict=True)
        limits = tuple(start + (size - 1) * step + draw.integer(1, step) for start, size, step in bounds)
        return [result.with_shape(limit + draw.integer(0) for limit in limits)], (starts, limits, strides)


@define
class Reverse(Op):
    """Flips `axes`."""

    batching = ByRoles(AXES)
    signature, arrays, traits = "x : axes", "dimensions", _VIEW | Trait.STRIDING

    def type(self, x: TensorType, axes: Shape) -> TensorType:
        require_axes(axes, x.rank)
        return x

    def value(self, x: Array, axes: Shape) -> Array:
        return np.flip(x, axes)

    def element(self, code: Coder, at: At, x: Elements, axes: Shape) -> Lanes:
        return x[[x.shape[axis] - 1 - index if axis in axes else index for axis, index in enumerate(at)]]

    def work(self, result: TensorType, *_: Any) -> Work:
        return {"strided": result.size}

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, x, draw.axes(x.type.rank))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [result], (draw.arrangement(range(result.rank)),)


@define
class Concatenate(Op):
    """Longer lists of operands are nested."""

    batching = ByRoles(AXIS)
    signature, traits, reads = "x y : axis", Trait.STRIDING | Trait.BRANCHING, "dimension"

    def type(self, x: TensorType, y: TensorType, axis: int) -> TensorType:
        require_axes([axis], x.rank)
        require(x.with_shape(replaced(x.shape, axis, y.shape[axis])) == y, "operand types differ")
        return x.with_shape(replaced(x.shape, axis, x.shape[axis] + y.shape[axis]))

    def value(self, x: Array, y: Array, axis: int) -> Array:
        return np.concatenate([x, y], axis)

    def element(self, code: Coder, at: At, x: Elements, y: Elements, axis: int) -> Lanes:
        seam = x.shape[axis]
        return code.split(at, axis, seam, x.__getitem__, lambda own: y[replaced(own, axis, own[axis] - seam)])

    def work(self, result: TensorType, x: TensorType, y: TensorType, axis: int) -> Work:
        if math.prod(result.shape[axis + 1 :]) >= VECTOR or math.prod(result.shape[:axis]) == 1:
            return {"joined": result.size}
        return {"interleaved": result.size}

    def read(self, site: Site) -> int:
        def nest(parts: Any) -> int:
            half = len(parts) // 2
            return site.add(self.name, [nest(parts[:half]), nest(parts[half:])], axis) if half else int(parts[0])

        axis = site.integer("dimension")
        return nest(site.args)

    def write(self, out: Emitter, *parts_and_axis: Any) -> Value:
        return out.create("stablehlo.concatenate", parts_and_axis[:-1], dimension=parts_and_axis[-1])

    def example(self, draw: Draw, x: Any) -> Any:
        axis = draw.axis(x)
        other = draw.operand(x.type.with_shape(replaced(x.type.shape, axis, draw.size())))
        return draw.make(self.name, *draw.shuffled([x, other]), axis)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        axis = draw.choice(range(result.rank))
        seam = draw.integer(1, result.shape[axis] - 1)
        return [result.with_shape(replaced(result.shape, axis, n)) for n in (seam, result.shape[axis] - seam)], (axis,)


@define
class Pad(Op):
    """`fill` is a scalar. Negative padding crops."""

    batching = ByRoles(0, 0, 0, scalar=1)
    signature, arrays = "x fill : low high interior", "edge_padding_low edge_padding_high interior_padding"
    traits = Trait.STRIDING | Trait.BRANCHING

    def type(self, x: TensorType, fill: TensorType, low: Shape, high: Shape, interior: Shape) -> TensorType:
        require(fill == x.with_shape(()), "the fill must be a scalar of the operand's type")
        return x.with_shape(padded_shape(x.shape, low, high, interior))

    def value(self, x: Array, fill: Array, low: Shape, high: Shape, interior: Shape) -> Array:
        return pad(x, fill, low, high, interior)

    def element(
        self, code: Coder, at: At, x: Elements, fill: Elements, low: Shape, high: Shape, interior: Shape
    ) -> Lanes:
        return padded_element(code, at, x, fill[()], low, interior)

    def work(self, result: TensorType, x: Any, fill: Any, low: Shape, high: Shape, interior: Shape) -> Work:
        kind = "spread" if any(interior) else "padded_last_axis" if any(low[-1:] + high[-1:]) else "padded"
        return {kind: result.size}

    def write(self, out: Emitter, x: Value, fill: Value, low: Shape, high: Shape, interior: Shape) -> Value:
        if min((*low, *high), default=0) >= 0:
            return super().write(out, x, fill, low, high, interior)
        # XLA would merge a crop into the padding of a window that follows (openxla/xla 48715), so it is a slice.
        before, after = (tuple(max(0, amount) for amount in amounts) for amounts in (low, high))
        starts = tuple(max(0, -amount) for amount in low)
        limits = tuple(start + size for start, size in zip(starts, out.type.shape, strict=True))
        padded = out.emit(self.name, [x, fill], before, after, interior)
        return out.emit("Slice", [padded], starts, limits, (1,) * len(low))

    def example(self, draw: Draw, x: Any) -> Any:
        low, high = (draw.amounts(x.type.rank, 0, 0, 1, 2, -1) for _ in range(2))
        fill = draw.operand(x.type.with_shape(()))
        return draw.make(self.name, x, fill, low, high, draw.amounts(x.type.rank, 0, 0, 0, 1))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        shape = tuple(size - draw.integer(None) for size in result.shape)
        require(all(size > 0 for size in shape), "empty")
        low, interior = (tuple(draw.integer(least) for _ in shape) for least in (None, 0))
        reached = padded_shape(shape, low, (0,) * len(shape), interior)
        high = tuple(size - own for size, own in zip(result.shape, reached, strict=True))
        return [result.with_shape(shape), result.with_shape(())], (low, high, interior)
