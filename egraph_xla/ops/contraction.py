"""Dots and convolutions."""

import itertools
import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.types import Array, Shape, TensorType
from egraph_xla.ops.movement import pad, padded_shape
from egraph_xla.ops.reduction import window_counts
from egraph_xla.ops.table import accumulator, define, require

PRECISIONS = ("DEFAULT", "HIGH", "HIGHEST")
HARMLESS_CHAIN = 64  # terms; even if all are equal, their sum errs less than ten times as much as in a tree
_HARMLESS_DEPTH = 256  # for a product of matrices, which shorter blocks would slow down too much
_XLA_BLOCK = 512  # terms that a product of matrices adds in a row
_LANES = 8  # a product with the rows of a matrix keeps a sum in each lane of a vector
_NARROWEST_BLOCKED = 8  # rows or columns; a smaller product of matrices is a plain loop


def label_sizes(spec: str, left: Shape, right: Shape) -> dict[str, int]:
    sizes: dict[str, int] = {}
    require(all(len(set(labels)) == len(labels) for labels in einsum.parse(spec)), "a label repeats")
    for labels, shape in zip(einsum.parse(spec), (left, right), strict=False):
        for label, size in zip(labels, shape, strict=True):
            require(sizes.setdefault(label, size) == size, f"sizes of {label} differ")
    return sizes


class Matrices(NamedTuple):
    """A dot as a batch of matrix products."""

    batch: int
    rows: int
    depth: int
    columns: int
    along_rows: bool  # whether the last axis of the larger operand is summed


@lru_cache(maxsize=1 << 14)
def as_matrices(spec: str, x: Shape, y: Shape) -> Matrices:
    plan, sizes = einsum.plan_dot(spec), label_sizes(spec, x, y)
    groups = plan.batch, einsum.without(plan.left, plan.right), plan.contracted, einsum.without(plan.right, plan.left)
    batch, rows, depth, columns = [math.prod(sizes[label] for label in group) for group in groups]
    larger = [label for label in (plan.left if rows > columns else plan.right) if sizes[label] != 1]
    return Matrices(batch, rows, depth, columns, bool(einsum.among(larger[-1:], plan.contracted)))


class Summing(NamedTuple):
    """How XLA adds up a dot's terms on a CPU, in the worse of the versions seen."""

    kernel: str
    chain: float  # the drift of its sums, as that of so many terms added one after another
    block: int = HARMLESS_CHAIN  # the most terms to give this kernel at once


def summing(product: Matrices, is_precise: bool = False) -> Summing:
    narrow, wide = sorted((product.rows, product.columns))
    in_blocks = min(product.depth, _XLA_BLOCK) * HARMLESS_CHAIN / _HARMLESS_DEPTH
    if wide == 1:
        return Summing("reduction", 0)
    if narrow > 1:
        is_blocked = wide >= _NARROWEST_BLOCKED
        return Summing("matrices", in_blocks, _HARMLESS_DEPTH) if is_blocked else Summing("loop", product.depth)
    batched = "batched " * (product.batch > 1)
    if is_precise:
        return Summing(f"{batched}precise", product.depth)
    if not product.along_rows:
        return Summing(f"{batched}columns", product.depth)
    if product.rows > 1:
        return Summing(f"{batched}rows", product.depth / _LANES)
    # With the vector first, some versions add in blocks instead. That is only better for a long sum.
    kernel = "rows" if product.depth <= _LANES * _XLA_BLOCK else "vector first"
    return Summing(batched + kernel, max(product.depth / _LANES, in_blocks))


def _require_operands(x: TensorType, y: TensorType, precision: str) -> None:
    require(x.dtype == y.dtype != "pred", "needs numbers of one type")
    require(precision in PRECISIONS, "unknown precision")


def _infer_dot(x: TensorType, y: TensorType, spec: str, precision: str) -> TensorType:
    _require_operands(x, y, precision)
    sizes = label_sizes(spec, x.shape, y.shape)
    require(1 not in Counter(itertools.chain(*einsum.parse(spec))).values(), "a label is used once")
    return x.with_shape(sizes[label] for label in einsum.parse(spec)[2])


def _infer_convolution(
    x: TensorType, w: TensorType, layout: str, window: tuple[Shape, ...], groups: Shape, precision: str
) -> TensorType:
    _require_operands(x, w, precision)
    strides, low, high, spread, gaps = window
    feature_groups, batch_groups = groups
    spatial = [str(axis) for axis in range(x.rank - 2)]
    x_labels, w_labels, result_labels = einsum.parse(layout)
    require(sorted(x_labels) == sorted(result_labels) == [*spatial, "b", "f"], "bad layout")
    require(sorted(w_labels) == [*spatial, "i", "o"], "bad kernel layout")
    xs, ws = dict(zip(x_labels, x.shape, strict=True)), dict(zip(w_labels, w.shape, strict=True))
    require(min(groups) == 1 and xs["f"] == ws["i"] * feature_groups, "features do not fit the groups")
    require(xs["b"] % batch_groups == 0 and ws["o"] % max(groups) == 0, "sizes do not divide into the groups")
    require(min(gaps, default=1) > 0, "dilations must be positive")
    extent = padded_shape(tuple(xs[s] for s in spatial), low, high, tuple(n - 1 for n in spread))
    require(min(extent, default=0) >= 0, "cropped to less than nothing")
    reach = tuple((ws[s] - 1) * gap + 1 for s, gap in zip(spatial, gaps, strict=True))
    sizes = dict(zip(spatial, window_counts(extent, reach, strides), strict=True))
    sizes.update(b=xs["b"] // batch_groups, f=ws["o"])
    return x.with_shape(sizes[label] for label in result_labels)


def _convolution(x: Array, w: Array, layout: str, window: tuple[Shape, ...], groups: Shape, precision: str) -> Array:
    strides, low, high, spread, gaps = window
    x_labels, w_labels, result_labels = einsum.parse(layout)
    spatial = [str(axis) for axis in range(x.ndim - 2)]
    x = accumulator(x).transpose(einsum.positions(["b", "f", *spatial], x_labels))
    w = accumulator(w).transpose(einsum.positions(["o", "i", *spatial], w_labels))
    x = pad(x, np.zeros((), x.dtype), (0, 0, *low), (0, 0, *high), (0, 0, *(n - 1 for n in spread)))
    reach = tuple((n - 1) * gap + 1 for n, gap in zip(w.shape[2:], gaps, strict=True))
    counts = window_counts(x.shape[2:], reach, strides)
    parts = []
    for x_part, w_part in zip(np.split(x, max(groups), int(groups[0] > 1)), np.split(w, max(groups)), strict=True):
        total = np.zeros((len(x_part), len(w_part), *counts), x.dtype)
        for tap in np.ndindex(w.shape[2:]):
            starts = np.multiply(tap, gaps).astype(int)
            view = [slice(o, o + n * step, step) for o, n, step in zip(starts, counts, strides, strict=True)]
            total += np.einsum("bi...,oi->bo...", x_part[:, :, *view], w_part[:, :, *tap])
        parts.append(total)
    return np.concatenate(parts, 1).transpose(einsum.positions(result_labels, ["b", "f", *spatial]))


define(
    "DotGeneral x y : spec precision",
    'A contraction such as "ab,bc->ac", in any result order. `precision` is DEFAULT, HIGH or HIGHEST.',
    _infer_dot,
    lambda x, y, spec, precision: np.einsum(spec, accumulator(x), accumulator(y)),
    rounds="sum",
    mirror=lambda attrs: (einsum.swapped(attrs[0]), attrs[1]),
)
define(
    "Convolution x w : layout window groups precision",
    '`layout` is like "b01f,01io->b01f", `window` is [strides low high x-dilation w-dilation], '
    "`groups` is [feature-groups batch-groups].",
    _infer_convolution,
    _convolution,
    rounds="sum",
)
