"""Reductions, over axes and over sliding windows."""

import itertools
import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, float_info, integer_range, is_float, special_values
from egraph_xla.ir.types import Array, Literal, Number, Shape, TensorType, type_of
from egraph_xla.ops.movement import pad, padded_shape
from egraph_xla.ops.table import OPS, accumulator, define, evaluate, require, require_axes, widened

COMBINERS = ("Add", "Multiply", "Maximum", "Minimum", "And", "Or")


def identity(combiner: str, dtype: str) -> Number:
    """The value that a reduction starts from."""
    if combiner in ("Add", "Or", "Multiply"):
        return int(combiner == "Multiply")
    if is_float(dtype):
        top = math.inf if "inf" in special_values(dtype) else float(float_info(dtype).max)
        return -top if combiner == "Maximum" else top
    low, high = integer_range(dtype)
    return {"Maximum": low, "Minimum": high, "And": -1 if low else high}[combiner]


def initial_value(combiner: str, x: Array) -> Array:
    dtype = type_of(x).dtype
    return Literal.splat(identity(combiner, dtype), TensorType(dtype, ())).array


def _require_combiner(combiner: str, x: TensorType) -> None:
    require(combiner in COMBINERS, "not a combiner")
    OPS[combiner].infer(x, x)


def _infer_reduce(x: TensorType, combiner: str, axes: Shape) -> TensorType:
    _require_combiner(combiner, x)
    require_axes(axes, x.rank)
    return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in axes)


def _reduce(x: Array, combiner: str, axes: Shape) -> Array:
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    rows = np.moveaxis(widened(x), axes, range(len(axes))).reshape(math.prod(x.shape[a] for a in axes), *kept)
    if combiner == "Add" and x.dtype != bool:
        return np.asarray(accumulator(rows).sum(0) if len(rows) != 1 else rows[0])
    start = np.broadcast_to(widened(initial_value(combiner, x)), (1, *kept))
    while len(rows) != 1:
        rows = np.concatenate([rows, start]) if len(rows) % 2 or not len(rows) else rows
        rows = evaluate(combiner, (rows[::2], rows[1::2]), ()) if len(rows) > 1 else rows
    return np.asarray(rows[0])


def window_counts(shape: Shape, sizes: Shape, strides: Shape) -> Shape:
    require(min((*sizes, *strides), default=1) > 0, "window sizes and strides must be positive")
    return tuple(max(0, (n - size) // step + 1) for n, size, step in zip(shape, sizes, strides, strict=True))


def window_taps(shape: Shape, sizes: Shape, strides: Shape) -> Iterator[tuple[slice, ...]]:
    """For each position within the window, the slice that holds it for every window."""
    counts = window_counts(shape, sizes, strides)
    for offsets in itertools.product(*map(range, sizes)):
        yield tuple(slice(o, o + n * step, step) for o, n, step in zip(offsets, counts, strides, strict=True))


def _infer_window(x: TensorType, combiner: str, sizes: Shape, strides: Shape, low: Shape, high: Shape) -> TensorType:
    _require_combiner(combiner, x)
    require(min((*low, *high), default=0) >= 0, "negative padding")
    return x.with_shape(window_counts(padded_shape(x.shape, low, high, (0,) * x.rank), sizes, strides))


def _reduce_window(x: Array, combiner: str, sizes: Shape, strides: Shape, low: Shape, high: Shape) -> Array:
    padded = widened(pad(x, initial_value(combiner, x), low, high, (0,) * x.ndim))
    taps = (np.asarray(padded[tap]) for tap in window_taps(padded.shape, sizes, strides))
    return reduce(lambda a, b: evaluate(combiner, (a, b), ()), taps)


def _infer_select_and_scatter(x: TensorType, source: TensorType, keep: str, sizes: Shape, strides: Shape) -> TensorType:
    require(keep in ("GE", "LE", "GT", "LT") and DTYPES[x.dtype].kind not in ("complex", "pred"), "bad comparison")
    require(source == x.with_shape(window_counts(x.shape, sizes, strides)), "one source element for each window")
    return x


def _select_and_scatter(x: Array, source: Array, keep: str, sizes: Shape, strides: Shape) -> Array:
    taps = list(window_taps(x.shape, sizes, strides))
    best, winner = np.asarray(x[taps[0]]), np.zeros(source.shape, int)
    for number, tap in enumerate(taps[1:], 1):
        stays = evaluate("Compare", (best, x[tap]), (keep,))
        best, winner = np.where(stays, best, x[tap]), np.where(stays, winner, number)
    result = widened(np.zeros_like(x))
    for number, tap in enumerate(taps):
        result[tap] += np.where(winner == number, widened(source), 0)
    return result


define(
    "Reduce x : combiner axes",
    f"`combiner` is one of {', '.join(COMBINERS)}, started from its identity.",
    _infer_reduce,
    _reduce,
    rounds="sum",
)
define(
    "ReduceWindow x : combiner sizes strides low high",
    "Reduces each window of `x` padded with the identity.",
    _infer_window,
    _reduce_window,
    rounds="sum",
)
define(
    "SelectAndScatter x source : keep sizes strides",
    "A pooling gradient: adds each `source` element where its window's winner is. `keep` is GE for a maximum.",
    _infer_select_and_scatter,
    _select_and_scatter,
    rounds="sum",
)
