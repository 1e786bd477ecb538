"""Ops whose positions depend on data: dynamic slices, gathers, scatters and sorts."""

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES, is_integer
from egraph_xla.ir.types import Array, Shape, TensorType
from egraph_xla.ops.contraction import label_sizes
from egraph_xla.ops.movement import broadcast, replaced
from egraph_xla.ops.table import accumulator, define, require, require_axes, widened


def _clamped(indices: Array, last: int) -> Array:
    return np.asarray(np.clip(widened(indices).astype(np.float64), 0, last)).astype(np.int64)


def _infer_dynamic_slice(x: TensorType, start: TensorType, axis: int, size: int) -> TensorType:
    require_axes([axis], x.rank)
    require(is_integer(start.dtype) and not start.shape, "the start must be an integer scalar")
    require(size <= x.shape[axis], "the slice is larger than the operand")
    return x.with_shape(replaced(x.shape, axis, size))


def _dynamic_slice(x: Array, start: Array, axis: int, size: int) -> Array:
    return np.take(x, _clamped(start, x.shape[axis] - size) + np.arange(size), axis)


def _infer_update(x: TensorType, update: TensorType, start: TensorType, axis: int) -> TensorType:
    require(update == _infer_dynamic_slice(x, start, axis, update.shape[axis]), "the update does not fit")
    return x


def _update(x: Array, update: Array, start: Array, axis: int) -> Array:
    result, size = x.copy(), update.shape[axis]
    result[(slice(None),) * axis + (_clamped(start, x.shape[axis] - size) + np.arange(size),)] = update
    return result


def indexed_label(spec: str) -> str:
    """The one label of a gather's operand that its result lacks."""
    operand, indices, result = einsum.parse(spec)
    (label,) = einsum.without(operand, result)
    require(set(indices) <= set(result), "every axis of the indices must be in the result")
    return label


def _infer_gather(x: TensorType, indices: TensorType, spec: str) -> TensorType:
    sizes = label_sizes(spec, x.shape, indices.shape)
    require(is_integer(indices.dtype) and sizes[indexed_label(spec)], "needs integer indices into something")
    return x.with_shape(sizes[label] for label in einsum.parse(spec)[2])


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


def _gather(x: Array, indices: Array, spec: str) -> Array:
    length = x.shape[spec.index(indexed_label(spec))]
    return x[_coordinates(x.shape, _clamped(indices, length - 1), spec)]


def _infer_scatter(x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> TensorType:
    require(updates == _infer_gather(x, indices, spec) and x.dtype != "pred", "the updates do not fit")
    return x


def _scatter_add(x: Array, indices: Array, updates: Array, spec: str) -> Array:
    axis = spec.index(indexed_label(spec))
    places = _coordinates(x.shape, widened(indices).astype(np.int64), spec)
    inside = (places[axis] >= 0) & (places[axis] < x.shape[axis])
    result = accumulator(x)
    np.add.at(result, tuple(place[inside] for place in places), widened(updates)[inside])
    return result


def _infer_points(x: TensorType, points: TensorType) -> TensorType:
    require(is_integer(points.dtype) and points.shape[-1:] == (x.rank,) and x.size, "one index for each axis")
    return x.with_shape(points.shape[:-1])


def _infer_sort(x: TensorType, axis: int) -> TensorType:
    require_axes([axis], x.rank)
    require(DTYPES[x.dtype].kind != "complex", "complex numbers have no order")
    return x


def _arg_sort(x: Array, axis: int) -> Array:
    return np.argsort(widened(x), axis, kind="stable")


def _infer_top_k(x: TensorType, k: int) -> TensorType:
    require(k <= _infer_sort(x, x.rank - 1).shape[-1], "k exceeds the last axis")
    return TensorType("s32", (*x.shape[:-1], k))


def _top_k(x: Array, k: int) -> Array:
    keys = widened(x)
    if keys.dtype.kind == "f":
        bits = keys.view(f"i{keys.itemsize}")
        keys = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    return np.argsort(~keys, -1, kind="stable")[..., :k]


define(
    "DynamicSlice x start : axis size",
    "A slice of one axis from a computed, clamped `start`.",
    _infer_dynamic_slice,
    _dynamic_slice,
)
define("DynamicUpdateSlice x update start : axis", "Writes where `DynamicSlice` reads.", _infer_update, _update)
define(
    "Gather x indices : spec",
    'With "vd,n->nd", row `indices[n]` of `x`, clamped. The label that the result lacks is the indexed one.',
    _infer_gather,
    _gather,
)
define(
    "GatherPoints x points",
    "Single elements; the last axis of `points` holds one clamped index for each axis of `x`.",
    _infer_points,
    lambda x, points: x[tuple(_clamped(points[..., axis], size - 1) for axis, size in enumerate(x.shape))],
)
define(
    "ScatterAdd x indices updates : spec",
    "Adds where `Gather` reads, but drops indices that are out of range.",
    _infer_scatter,
    _scatter_add,
    rounds="sum",
)
define(
    "Sort x : axis",
    "Stable and ascending, as in NumPy: zeros of both signs tie and NaN is last.",
    _infer_sort,
    lambda x, axis: np.take_along_axis(x, _arg_sort(x, axis), axis),
)
define(
    "ArgSort x : axis",
    "The s32 positions that `Sort` takes its elements from.",
    lambda x, axis: TensorType("s32", _infer_sort(x, axis).shape),
    _arg_sort,
)
define(
    "ArgTopK x : k",
    "The s32 positions of the `k` largest along the last axis, in IEEE total order; the first wins a tie.",
    _infer_top_k,
    _top_k,
)
