"""Dots, whose axes are named by an einsum spec."""

import itertools
import math
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES, preserves_values
from egraph_xla.ir.types import Array, Shape, TensorType
from egraph_xla.ops.accumulators import HARMLESS_CHAIN, summing_in_lanes
from egraph_xla.ops.batching import (
    ByLabels,
)
from egraph_xla.ops.record import Op, Summing, Trait, define, require
from egraph_xla.ops.services import At, Choices, Coder, Draw, Elements, Emitter, Site, Use, Value, need
from egraph_xla.ops.values import accumulator, widened
from egraph_xla.ops.work import VECTOR, Work, add, copied, rounded_up

PRECISIONS = ("DEFAULT", "HIGH", "HIGHEST")
XLA_BLOCK = 512  # terms that a product of matrices adds in a row; to cut one up would take too much memory
_LANES = 8  # a product with the rows of a matrix keeps a sum in each lane of a vector
_COMPLEX_PRODUCT = 4  # against a real one of half the width: four times the products, at half the speed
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


def summing(product: Matrices, is_precise: bool = False) -> Summing:
    narrow, wide = sorted((product.rows, product.columns))
    if wide == 1:
        return Summing("reduction", 0)
    if narrow > 1:
        is_blocked = wide >= _NARROWEST_BLOCKED
        return Summing("matrices", min(product.depth, HARMLESS_CHAIN)) if is_blocked else Summing("loop", product.depth)
    batched = "batched " * (product.batch > 1)
    if is_precise:
        return Summing(f"{batched}precise", product.depth)
    if not product.along_rows:
        return Summing(f"{batched}columns", product.depth)
    if product.rows > 1:
        return Summing(f"{batched}rows", product.depth / _LANES)
    # With the vector first, some versions add in blocks instead. That is only better for a long sum.
    kernel = "rows" if product.depth <= _LANES * XLA_BLOCK else "vector first"
    return Summing(batched + kernel, max(product.depth / _LANES, min(product.depth, XLA_BLOCK) / 4))


def require_operands(x: TensorType, y: TensorType, precision: str) -> None:
    require(x.dtype == y.dtype != "pred", "needs numbers of one type")
    require(precision in PRECISIONS, "unknown precision")


def read_precision(site: Site) -> str:
    precisions = set(site.words("precision_config")) or {"DEFAULT"}
    need(len(precisions) == 1)
    return precisions.pop()


def precision_config(precision: str) -> str:
    return f"[#stablehlo<precision {precision}>, #stablehlo<precision {precision}>]"


def _read_across(left: TensorType, right: TensorType, plan: einsum.DotPlan) -> Work:
    """A CPU's kernel wants the left matrix summed along its rows, and the right one with long rows."""
    is_narrow = right.shape[-1] < VECTOR <= right.shape[0] // VECTOR
    return {"transposed": left.size / 2 * (plan.left[-1:] != plan.contracted), "strided": right.size * is_narrow}


def _matrix_product(batch: int, rows: int, depth: int, columns: int, dtype: str) -> Work:
    width = DTYPES[dtype].bits / 32
    operands = batch * depth * (rows + columns) * width
    if min(rows, columns) == 1:
        kind = "vector_product" if batch == 1 else "batched_vector_product"
        return {kind: operands, "product_batch": batch, "product_row": batch * max(rows, columns)}
    # Kernels work on whole tiles, and a last row or column of tiles costs as much as a full one.
    tiled = batch * rounded_up(rows, 4) * depth * rounded_up(columns, VECTOR)
    kind = "multiply_add" if DTYPES[dtype].kind in ("float", "complex") else "integer_multiply_add"
    return {
        "product_launch": 1,
        kind: tiled * (max(1, width) if DTYPES[dtype].kind != "complex" else _COMPLEX_PRODUCT * width),
        "product_operand": operands,
        "product_result": batch * rows * rounded_up(columns, VECTOR),
        "product_batch": batch,
        "product_short_row": batch * rows * (columns < VECTOR),
    }


@define
class DotGeneral(Op):
    """A contraction such as "ab,bc->ac", in any result order. `precision` is DEFAULT, HIGH or HIGHEST."""

    batching = ByLabels()
    signature, frequency = "x y : spec precision", 2.0
    traits = Trait.SYMMETRIC | Trait.CONTRACTION | Trait.ACCUMULATES | Trait.KERNEL | Trait.LIBRARY
    mlir, reads = "stablehlo.dot_general stablehlo.dot", "dot_dimension_numbers precision_config"

    def type(self, x: TensorType, y: TensorType, spec: str, *rest: str) -> TensorType:
        require_operands(x, y, *rest)
        sizes = label_sizes(spec, x.shape, y.shape)
        require(1 not in Counter(itertools.chain(*einsum.parse(spec))).values(), "a label is used once")
        return x.with_shape(sizes[label] for label in einsum.parse(spec)[2])

    def value(self, x: Array, y: Array, spec: str, *rest: str) -> Any:
        return np.einsum(spec, accumulator(x), accumulator(y))

    def compute(self, code: Coder, out: Elements, x: Elements, y: Elements, spec: str, *rest: str) -> None:
        (left, right, result), sizes = einsum.parse(spec), label_sizes(spec, x.shape, y.shape)
        labels, product = result + einsum.without(left, result), as_matrices(spec, x.shape, y.shape)

        def factors(at: At) -> Any:
            return tuple(own[[at[labels.index(label)] for label in side]] for own, side in ((x, left), (y, right)))

        if min(product.rows, product.columns) > 1:
            accumulator = summing_in_lanes(code, out.dtype, block=XLA_BLOCK)
        else:
            accumulator = summing_in_lanes(code, out.dtype, max(HARMLESS_CHAIN, summing(product).chain))
        code.fold(
            out,
            tuple(map(sizes.__getitem__, labels)),
            tuple(range(len(result), len(labels))),
            factors,
            accumulator,
            is_closed=True,
        )

    def mirror(self, attrs: tuple[Any, ...]) -> tuple[Any, ...]:
        return einsum.swapped(attrs[0]), *attrs[1:]

    def work(self, result: TensorType, x: TensorType, y: TensorType, spec: str, *rest: str) -> Work:
        plan, sizes = einsum.plan_dot(spec), label_sizes(spec, x.shape, y.shape)
        left_free, right_free = einsum.without(plan.left, plan.right), einsum.without(plan.right, plan.left)
        batch, rows, depth, columns, _ = as_matrices(spec, x.shape, y.shape)
        work = _matrix_product(batch, rows, depth, columns, x.dtype)
        if rest[-1] != "DEFAULT" and "multiply_add" in work:
            work["precise_multiply_add"] = work["multiply_add"]
        # XLA takes plain matrices either way round, and copies anything else into the usual order.
        if plan.batch or max(len(plan.left), len(plan.right)) > 2:
            left, right = (y, x) if plan.swap else (x, y)
            add(work, copied(left, plan.left, plan.batch + left_free + plan.contracted))
            if plan.batch and min(rows, columns) > 1 and plan.left == plan.batch + plan.contracted + left_free:
                work["transposed_product_batch"] = batch  # a CPU runs these one by one
            if (
                plan.right != plan.batch + right_free + plan.contracted
                or len(right_free) > 1
                or len(plan.contracted) > 1
            ):
                add(work, copied(right, plan.right, plan.batch + plan.contracted + right_free))
        elif min(rows, columns) > 1:
            add(work, _read_across(y if plan.swap else x, x if plan.swap else y, plan))
        produced = result.with_shape(sizes[label] for label in plan.produced)
        add(work, copied(produced, plan.produced, plan.result))
        return work

    def flops(self, result: TensorType, x: TensorType, y: TensorType, spec: str, *_: Any) -> int:
        return 2 * math.prod(label_sizes(spec, x.shape, y.shape).values())

    def summing(self, x: TensorType, y: TensorType, spec: str, *_: Any, is_precise: bool) -> Summing:
        return summing(as_matrices(spec, x.shape, y.shape), is_precise)

    def read(self, site: Site) -> int:
        need(site.type == site.type_of(site.args[0]).with_shape(site.type.shape))
        return site.add(self.name, site.args, _read_spec(site), read_precision(site))

    def write(self, out: Emitter, x: Value, y: Value, spec: str, *rest: str) -> Value:
        plan = einsum.plan_dot(spec)
        sides = plan.left, plan.right
        axes = (einsum.positions(labels, side) for labels in (plan.batch, plan.contracted) for side in sides)
        product = out.create(
            "stablehlo.dot_general",
            [y, x] if plan.swap else [x, y],
            out.type.with_shape(out.type.shape[axis] for axis in einsum.positions(plan.produced, plan.result)),
            dot_dimension_numbers=out.numbers("DotDimensionNumbers", *axes),
            precision_config=precision_config(rest[-1]),
        )
        return write_reordered(out, product, plan.produced, plan.result)

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, x, *_draw_other(draw, x), draw.random.choice(["DEFAULT", "HIGHEST"]))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        sizes = (*result.shape, *(draw.size() for _ in range(draw.choice([1, 1, 1, 2, 0]))))
        sides = [draw.choice(["x", "y", "xy"]) if at < result.rank else "xy" for at in range(len(sizes))]
        labels = ([at for at, side in enumerate(sides) if name in side] for name in "xy")
        xs, ys = (draw.arrangement(own, len(own)) for own in labels)
        attrs = einsum.spec_of(xs, ys, range(result.rank)), draw.choice(PRECISIONS)
        return [result.with_shape(sizes[at] for at in own) for own in (xs, ys)], attrs


@define
class WideDot(DotGeneral):
    """`DotGeneral` whose products and sums are taken in the wider type `dtype`."""

    signature, frequency = "x y : spec dtype precision", 0.2

    def type(self, x: TensorType, y: TensorType, spec: str, *rest: str) -> TensorType:
        dtype, precision = rest
        is_wider = DTYPES[dtype].bits > DTYPES[x.dtype].bits and preserves_values(x.dtype, dtype)
        require(is_wider and DTYPES[dtype].kind == DTYPES[x.dtype].kind, "not a wider type of the same kind")
        return TensorType(dtype, super().type(x, y, spec, precision).shape)

    def value(self, x: Array, y: Array, spec: str, *rest: str) -> Any:
        dtype, precision = rest
        wide = np.promote_types(widened(x).dtype, widened(np.empty(0, DTYPES[dtype].numpy)).dtype)
        return super().value(widened(x).astype(wide), widened(y).astype(wide), spec, precision)

    def work(self, result: TensorType, x: TensorType, y: TensorType, spec: str, *rest: str) -> Work:
        dtype, precision = rest
        product = as_matrices(spec, x.shape, y.shape)
        if (x.dtype, dtype) == ("s8", "s32") and min(product.rows, product.columns) > 1:  # it has a kernel of its own
            return {
                kind: amount / 2
                for kind, amount in super().work(result, x._replace(dtype="f32"), y, spec, precision).items()
            }
        return super().work(result, x._replace(dtype=dtype), y._replace(dtype=dtype), spec, precision)

    def read(self, site: Site) -> int:
        return site.add(self.name, site.args, _read_spec(site), site.type.dtype, read_precision(site))

    def example(self, draw: Draw, x: Any) -> Any:
        narrow, wide = draw.random.choice([("bf16", "f32"), ("f16", "f32"), ("s8", "s32"), ("f32", "f64")])
        x = draw.make("Convert", x, narrow)
        return draw.make(self.name, x, *_draw_other(draw, x), wide, "DEFAULT")

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        narrow = draw.element_type([name for name in DTYPES if preserves_values(name, result.dtype)])
        operands, (spec, precision) = super().operands_for(draw, TensorType(narrow, result.shape))
        return operands, (spec, result.dtype, precision)


def write_reordered(out: Emitter, value: Value, have: einsum.Labels, want: einsum.Labels) -> Value:
    return value if have == want else out.emit("Transpose", [value], einsum.positions(want, have))


def _read_spec(site: Site) -> str:
    ranks = [site.type_of(arg).rank for arg in site.args]
    if site.name == "stablehlo.dot":
        first, second = "ab"[2 - ranks[0] :], "bc"[: ranks[1]]
        return einsum.spec_of(first, second, first[:-1] + second[1:])
    numbers = site.numbers("DotDimensionNumbers", "dot_dimension_numbers")
    left, right = list(range(ranks[0])), list(range(ranks[0], sum(ranks)))
    for mine, theirs in zip(
        numbers.lhs_batching_dimensions + numbers.lhs_contracting_dimensions,
        numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions,
        strict=True,
    ):
        right[theirs] = mine
    result = (*numbers.lhs_batching_dimensions, *einsum.without(left, right), *einsum.without(right, left))
    return einsum.spec_of(left, right, result)


def _draw_other(draw: Draw, x: Any) -> tuple[Any, str]:
    """A second operand for `x`, and a spec."""
    own, shared = tuple(range(x.type.rank)), draw.axes(x.type.rank, 1)
    summed = einsum.without(shared, draw.axes(x.type.rank)[1:])
    sizes = dict(enumerate(x.type.shape)) | {-1: draw.size()}
    other = draw.shuffled(shared if draw.one_in(3) else (*shared, -1))
    result = (*einsum.without(own, summed), *einsum.without(other, own))
    return draw.operand(x.type.with_shape(sizes[label] for label in other)), einsum.spec_of(own, other, result)
