"""Ops whose positions depend on data: dynamic slices, gathers and scatters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import is_integer
from egraph_xla.ir.types import Array, Shape, TensorType
from egraph_xla.ops.dots import label_sizes, write_reordered
from egraph_xla.ops.movement import broadcast, replaced
from egraph_xla.ops.record import OPS, Op, Summing, Trait, define, require, require_axes
from egraph_xla.ops.reduction import combiner_region, read_combiner
from egraph_xla.ops.services import Choices, Draw, Emitter, Region, Site, Use, Value, need
from egraph_xla.ops.values import accumulator, widened
from egraph_xla.ops.work import Work, store

_FEWEST_SEGMENTS = 4  # among which a short scatter is taken to divide its rows


def _clamped(indices: Array, last: int) -> Array:
    return np.asarray(np.clip(widened(indices).astype(np.float64), 0, last)).astype(np.int64)


def _partial_axis(whole: TensorType, part: TensorType) -> int:
    axes = [axis for axis, (n, m) in enumerate(zip(whole.shape, part.shape, strict=True)) if n != m]
    need(len(axes) <= 1 <= whole.rank)
    return max(axes, default=0)


def _starts(out: Emitter, start: Value, axis: int) -> list[Value]:
    zero = out.scalar(0, out.type_of(start).dtype)
    return [start if at == axis else zero for at in range(out.type.rank)]


@define
class DynamicSlice(Op):
    """A slice of one axis from a computed, clamped `start`."""

    signature, traits = "x start : axis size", Trait.PICKS | Trait.STRIDING
    reads, frequency = "slice_sizes", 0.7

    def type(self, x: TensorType, start: TensorType, axis: int, size: int) -> TensorType:
        require_axes([axis], x.rank)
        require(is_integer(start.dtype) and not start.shape, "the start must be an integer scalar")
        require(size <= x.shape[axis], "the slice is larger than the operand")
        return x.with_shape(replaced(x.shape, axis, size))

    def value(self, x: Array, start: Array, axis: int, size: int) -> Array:
        return np.take(x, _clamped(start, x.shape[axis] - size) + np.arange(size), axis)

    def work(self, result: TensorType, *_: Any) -> Work:
        return {"indexed": result.size}

    def read(self, site: Site) -> int:
        x, *starts = site.args
        axis = _partial_axis(site.type_of(x), site.type)
        return site.add(self.name, [x, starts[axis]], axis, site.type.shape[axis])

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

    signature, frequency = "x update start : axis", 0.3
    traits = Trait.KERNEL | Trait.FUSES_OPERANDS | Trait.IN_PLACE

    def type(self, x: TensorType, update: TensorType, start: TensorType, axis: int) -> TensorType:
        require(update == OPS["DynamicSlice"].type(x, start, axis, update.shape[axis]), "the update does not fit")
        return x

    def value(self, x: Array, update: Array, start: Array, axis: int) -> Array:
        result, size = x.copy(), update.shape[axis]
        result[(slice(None),) * axis + (_clamped(start, x.shape[axis] - size) + np.arange(size),)] = update
        return result

    def work(self, result: TensorType, x: TensorType, update: TensorType, *_: Any) -> Work:
        return store(update)

    def read(self, site: Site) -> int:
        x, update, *starts = site.args
        axis = _partial_axis(site.type, site.type_of(update))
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


def _indexed_label(spec: str) -> str:
    """The one label of a gather's operand that its result lacks."""
    operand, indices, result = einsum.parse(spec)
    (label,) = einsum.without(operand, result)
    require(set(indices) <= set(result), "every axis of the indices must be in the result")
    return label


def indexed_axis(spec: str) -> int:
    return spec.index(_indexed_label(spec))


def _coordinates(shape: Shape, indices: Array, spec: str) -> tuple[Array, ...]:
    """For each element of a gather's result, where it lies in the operand."""
    operand, index_labels, result = einsum.parse(spec)
    sizes = label_sizes(spec, shape, indices.shape)
    full = tuple(sizes[label] for label in result)
    return tuple(
        broadcast(np.arange(sizes[label]), (result.index(label),), full)
        if label in result
        else broadcast(indices, einsum.positions(index_labels, result), full)
        for label in operand
    )


def _only_index_that_moves(site: Site, indexed: list[int], vector_axis: int) -> tuple[int, list[int]]:
    """A mapped dynamic slice has an index for each axis, but that of an axis taken whole is clamped to 0."""
    shape, sizes = site.type_of(site.args[0]).shape, site.integers("slice_sizes")
    moving = [at for at, axis in enumerate(indexed) if sizes[axis] < shape[axis]]
    need(len(moving) == 1)
    whole = site.type_of(site.args[1]).shape
    starts, limits = replaced((0,) * len(whole), vector_axis, moving[0]), replaced(whole, vector_axis, moving[0] + 1)
    return site.add("Slice", [site.args[1]], starts, limits, (1,) * len(whole)), [indexed[moving[0]]]


def _without_the_row(
    window: list[int], indexed: int, batching: list[int], rows: TensorType
) -> tuple[tuple[int, ...], list[int]]:
    """A mapped dynamic slice or update keeps the indexed axis, with size 1. The shape and the window without it."""
    at = window[indexed - sum(axis < indexed for axis in batching)]
    need(rows.shape[at] == 1)
    return rows.shape[:at] + rows.shape[at + 1 :], [axis - (axis > at) for axis in window if axis != at]


def _read_by_labels(
    site: Site,
    indices: int,
    indexed: Sequence[int],
    paired: dict[int, int],
    window_axes: Sequence[int],
    vector_axis: int,
) -> tuple[int, str]:
    """The indices of a gather or a scatter as scalars, and its spec. One that takes part of a row gets a wrong type."""
    need(len(indexed) == 1)
    rank, index_shape = site.type_of(site.args[0]).rank, site.type_of(indices).shape
    index_axes = einsum.without(range(len(index_shape)), [vector_axis])
    index_labels = [paired.get(axis, rank + axis) for axis in index_axes]
    whole, batch = iter(einsum.without(range(rank), [*indexed, *paired.values()])), iter(index_labels)
    rows = [next(whole if axis in window_axes else batch) for axis in range(len(window_axes) + len(index_labels))]
    scalars = site.add("Reshape", [indices], tuple(index_shape[axis] for axis in index_axes))
    return scalars, einsum.spec_of(range(rank), index_labels, rows)


def _index_numbers(spec: str) -> tuple[Any, ...]:
    """The dimension numbers of a gather or a scatter, which list the same things in the same order."""
    operand, indices, result = einsum.parse(spec)
    indexed, batch = [indexed_axis(spec)], einsum.among(operand, indices)
    offsets = sorted(einsum.positions(einsum.without(result, indices), result))
    return offsets, indexed, einsum.positions(batch, operand), einsum.positions(batch, indices), indexed, len(indices)


def _natural_order(spec: str) -> einsum.Labels:
    """The result's labels with those of each operand in that operand's order, as StableHLO needs them."""
    operand, indices, result = einsum.parse(spec)
    batch, offsets = iter(indices), iter(einsum.without(einsum.among(operand, result), indices))
    return tuple(next(batch if label in indices else offsets) for label in result)


def _with_index_vector(out: Emitter, indices: Value) -> Value:
    return out.emit("Reshape", [indices], (*out.type_of(indices).shape, 1))


@define
class Gather(Op):
    """With "vd,n->nd", row `indices[n]` of `x`, clamped. The label that the result lacks is the indexed one."""

    signature, traits = "x indices : spec", Trait.PICKS | Trait.DEAR
    reads = "dimension_numbers slice_sizes indices_are_sorted"

    def type(self, x: TensorType, indices: TensorType, spec: str) -> TensorType:
        sizes = label_sizes(spec, x.shape, indices.shape)
        require(is_integer(indices.dtype) and sizes[_indexed_label(spec)], "needs integer indices into something")
        return x.with_shape(sizes[label] for label in einsum.parse(spec)[2])

    def value(self, x: Array, indices: Array, spec: str) -> Array:
        length = x.shape[indexed_axis(spec)]
        return x[_coordinates(x.shape, _clamped(indices, length - 1), spec)]

    def work(self, result: TensorType, x: TensorType, indices: TensorType, spec: str) -> Work:
        operand, index_labels, labels = einsum.parse(spec)
        rows = operand[-1:] == labels[-1:] and operand[-1] not in index_labels
        work: Work = {"indexed": result.size, "looked_up": indices.size if rows else result.size}
        return work | {"transposed": result.size} if labels[-1:] and labels[-1] in operand[:-1] else work

    def read(self, site: Site) -> int:
        numbers = site.numbers("GatherDimensionNumbers", "dimension_numbers")
        indexed, window, collapsed = numbers.start_index_map, numbers.offset_dims, numbers.collapsed_slice_dims
        indices = site.args[1]
        if len(indexed) > 1 and not collapsed:
            indices, indexed = _only_index_that_moves(site, indexed, numbers.index_vector_dim)
        need(len(indexed) == 1 and collapsed in (indexed, []))
        if not collapsed:
            window = _without_the_row(window, indexed[0], numbers.operand_batching_dims, site.type)[1]
        paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
        indices, spec = _read_by_labels(site, indices, indexed, paired, window, numbers.index_vector_dim)
        rows = site.add(self.name, [site.args[0], indices], spec)
        return rows if collapsed else site.add("Reshape", [rows], site.type.shape)

    def write(self, out: Emitter, x: Value, indices: Value, spec: str) -> Value:
        (operand, index_labels, result), natural = einsum.parse(spec), _natural_order(spec)
        sizes = dict(zip(result, out.type.shape, strict=True))
        rows = out.create(
            "stablehlo.gather",
            [x, _with_index_vector(out, indices)],
            out.type.with_shape(sizes[label] for label in natural),
            dimension_numbers=out.numbers("GatherDimensionNumbers", *_index_numbers(spec)),
            slice_sizes=tuple(min(1, sizes[at]) if at in index_labels else sizes.get(at, 1) for at in operand),
        )
        return write_reordered(out, rows, natural, result)

    def example(self, draw: Draw, x: Any) -> Any:
        axis, own = draw.axis(x), tuple(range(x.type.rank))
        labels = (*einsum.without(draw.axes(x.type.rank), [axis]), -1)[: draw.random.randint(1, 2)]
        shape = tuple(x.type.shape[label] if label >= 0 else draw.size() for label in labels)
        indices = draw.make("Iota", "s32", shape, 0) if draw.one_in(3) else draw.operand(TensorType("s32", shape))
        result = (*labels, *einsum.without(own, (*labels, axis)))
        return draw.make(self.name, x, indices, einsum.spec_of(own, labels, result))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        sizes, out = (*result.shape, draw.size()), range(result.rank)
        indexed = draw.arrangement(out)
        own = (*einsum.without(out, indexed), *(at for at in indexed if draw.choice([False, True])), result.rank)
        own = draw.arrangement(own, len(own))
        indices = TensorType(draw.index_dtype(), tuple(sizes[at] for at in indexed))
        return [result.with_shape(sizes[at] for at in own), indices], (einsum.spec_of(own, indexed, out),)


@define
class GatherPoints(Op):
    """Single elements; the last axis of `points` holds one clamped index for each axis of `x`."""

    signature, traits, frequency = "x points", Trait.PICKS | Trait.DEAR, 0.1
    mlir, reads = "stablehlo.gather", Gather.reads

    def type(self, x: TensorType, points: TensorType) -> TensorType:
        require(is_integer(points.dtype) and points.shape[-1:] == (x.rank,) and x.size, "one index for each axis")
        return x.with_shape(points.shape[:-1])

    def value(self, x: Array, points: Array) -> Any:
        return x[tuple(_clamped(points[..., axis], size - 1) for axis, size in enumerate(x.shape))]

    def work(self, result: TensorType, *_: Any) -> Work:
        return {"indexed": result.size, "looked_up": result.size}

    def read(self, site: Site) -> int:
        numbers, (x, points) = site.numbers("GatherDimensionNumbers", "dimension_numbers"), map(site.type_of, site.args)
        need(numbers.start_index_map == numbers.collapsed_slice_dims == list(range(x.rank)))
        need(x.rank > 1 and numbers.index_vector_dim == points.rank - 1)
        return site.add(self.name, site.args)

    def write(self, out: Emitter, x: Value, points: Value) -> Value:
        axes = list(range(out.type_of(x).rank))
        numbers = out.numbers("GatherDimensionNumbers", [], axes, [], [], axes, out.type.rank)
        return out.create("stablehlo.gather", [x, points], dimension_numbers=numbers, slice_sizes=(1,) * len(axes))

    def example(self, draw: Draw, x: Any) -> Any:
        require(x.type.rank > 1, "one axis is for `Gather`")
        return draw.make(self.name, x, draw.operand(TensorType("s32", (draw.size(), x.type.rank))))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        x = result.with_shape(draw.size() for _ in range(draw.choice([2, 3])))
        return [x, TensorType(draw.index_dtype(), (*result.shape, x.rank))], ()


@define
class ScatterAdd(Op):
    """Adds where `Gather` reads, but drops indices that are out of range."""

    signature, traits = "x indices updates : spec", Trait.ACCUMULATES | Trait.KERNEL
    mlir, reads = "stablehlo.scatter", "scatter_dimension_numbers indices_are_sorted unique_indices"

    def type(self, x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> TensorType:
        require(updates == OPS["Gather"].type(x, indices, spec) and x.dtype != "pred", "the updates do not fit")
        return x

    def value(self, x: Array, indices: Array, updates: Array, spec: str) -> Array:
        axis = indexed_axis(spec)
        places = _coordinates(x.shape, widened(indices).astype(np.int64), spec)
        inside = (places[axis] >= 0) & (places[axis] < x.shape[axis])
        result = accumulator(x)
        np.add.at(result, tuple(place[inside] for place in places), widened(updates)[inside])
        return result

    def work(self, result: TensorType, x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> Work:
        # On a GPU, the additions to one element wait for each other.
        return {
            "scattered": updates.size,
            "scattered_row": indices.size,
            "scattered_in_turn": updates.size / max(1, x.size),
        }

    def summing(self, x: TensorType, indices: TensorType, updates: TensorType, spec: str, is_precise: bool) -> Summing:
        table, labels, _ = einsum.parse(spec)
        rows = math.prod(size for label, size in zip(labels, indices.shape, strict=True) if label not in table)
        return Summing("scatter", rows / _FEWEST_SEGMENTS)

    def read(self, site: Site) -> int:
        numbers = site.numbers("ScatterDimensionNumbers", "scatter_dimension_numbers")
        need(len(site.args) == 3 and numbers.scattered_dims_to_operand_dims == numbers.inserted_window_dims)
        # A scatter with a promise about its indices stays as it is, since a GPU makes use of the promise.
        need(not site.integer("indices_are_sorted", 0) and not site.integer("unique_indices", 0))
        need(read_combiner(site, 0) == "Add")
        paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims, strict=True))
        indices, spec = _read_by_labels(
            site,
            site.args[1],
            numbers.inserted_window_dims,
            paired,
            numbers.update_window_dims,
            numbers.index_vector_dim,
        )
        return site.add(self.name, [site.args[0], indices, site.args[2]], spec)

    def write(self, out: Emitter, x: Value, indices: Value, updates: Value, spec: str) -> Value:
        return out.create(
            "stablehlo.scatter",
            [
                x,
                _with_index_vector(out, indices),
                write_reordered(out, updates, einsum.parse(spec)[2], _natural_order(spec)),
            ],
            regions=[combiner_region(out, "Add")],
            scatter_dimension_numbers=out.numbers("ScatterDimensionNumbers", *_index_numbers(spec)),
        )

    def example(self, draw: Draw, x: Any) -> Any:
        axis, own = draw.axis(x), tuple(range(x.type.rank))
        rest = einsum.without(own, [axis])
        table = x.type.with_shape((draw.random.randint(1, 3), *(x.type.shape[at] for at in rest)))
        start = draw.operand(table) if draw.one_in(3) else draw.splat(0, table)
        indices = draw.operand(TensorType("s32", (x.type.shape[axis],)))
        return draw.make(self.name, start, indices, x, einsum.spec_of((-1, *rest), [axis], own))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        own = range(result.rank)
        rest = einsum.without(own, [draw.choice(own)])
        sizes = (*result.shape, *(draw.size() for _ in range(draw.choice([1, 0, 2]))))
        indexed = (*(at for at in rest if draw.choice([False, True])), *range(result.rank, len(sizes)))
        indexed, rows = draw.arrangement(indexed, len(indexed)), (*range(result.rank, len(sizes)), *rest)
        rows = draw.arrangement(rows, len(rows))
        indices = TensorType(draw.index_dtype(), tuple(sizes[at] for at in indexed))
        return [result, indices, result.with_shape(sizes[at] for at in rows)], (einsum.spec_of(own, indexed, rows),)


@define
class ScatterEach(Op):
    """Writes where `Gather` reads, for indices that each have a row of `x` to themselves. Drops those out of range."""

    signature, frequency = "x indices updates : spec", 0.2
    traits = Trait.KERNEL | Trait.IN_PLACE
    mlir, reads = ScatterAdd.mlir, ScatterAdd.reads

    def type(self, x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> TensorType:
        operand, index_labels, _ = einsum.parse(spec)
        require(updates == OPS["Gather"].type(x, indices, spec), "the updates do not fit")
        require(index_labels and set(index_labels) <= set(operand), "every axis of the indices must be one of `x`")
        return x

    def value(self, x: Array, indices: Array, updates: Array, spec: str) -> Array:
        axis, result = indexed_axis(spec), x.copy()
        places = _coordinates(x.shape, widened(indices).astype(np.int64), spec)
        inside = (places[axis] >= 0) & (places[axis] < x.shape[axis])
        result[tuple(place[inside] for place in places)] = updates[inside]
        return result

    def work(self, result: TensorType, x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> Work:
        return store(updates) | {"scattered": updates.size, "scattered_row": indices.size}

    def read(self, site: Site) -> int:
        numbers = site.numbers("ScatterDimensionNumbers", "scatter_dimension_numbers")
        need(len(site.args) == 3 and site.formula(0) == "$1")
        indexed, window, updates = numbers.scattered_dims_to_operand_dims, numbers.update_window_dims, site.args[2]
        need(len(indexed) == 1 and numbers.inserted_window_dims in (indexed, []))
        if not numbers.inserted_window_dims:
            shape, window = _without_the_row(window, indexed[0], numbers.input_batching_dims, site.type_of(updates))
            updates = site.add("Reshape", [updates], shape)
        paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims, strict=True))
        indices, spec = _read_by_labels(site, site.args[1], indexed, paired, window, numbers.index_vector_dim)
        return site.add(self.name, [site.args[0], indices, updates], spec)

    def write(self, out: Emitter, x: Value, indices: Value, updates: Value, spec: str) -> Value:
        ordered = write_reordered(out, updates, einsum.parse(spec)[2], _natural_order(spec))
        return out.create(
            "stablehlo.scatter",
            [x, _with_index_vector(out, indices), ordered],
            regions=[Region([out.type.dtype] * 2, lambda _, new: [new])],
            scatter_dimension_numbers=out.numbers("ScatterDimensionNumbers", *_index_numbers(spec)),
            unique_indices=True,
        )

    def example(self, draw: Draw, x: Any) -> Any:
        require(x.type.rank > 1, "one axis is for the rows")
        rest = einsum.without(range(x.type.rank), [draw.axis(x)])
        indices = draw.operand(TensorType("s32", (x.type.shape[rest[0]],)))
        updates = draw.operand(x.type.with_shape(x.type.shape[at] for at in rest))
        return draw.make(self.name, x, indices, updates, einsum.spec_of(range(x.type.rank), rest[:1], rest))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        own = range(result.rank)
        rest = einsum.without(own, [draw.choice(own)])
        indexed, rows = draw.arrangement(rest), draw.arrangement(rest, len(rest))
        indices = TensorType(draw.index_dtype(), tuple(result.shape[at] for at in indexed))
        return [result, indices, result.with_shape(result.shape[at] for at in rows)], (
            einsum.spec_of(own, indexed, rows),
        )
