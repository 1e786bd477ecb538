"""Reductions over whole axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, float_info, integer_range, is_float, is_integer, special_values
from egraph_xla.ir.types import Array, Literal, Number, Shape, TensorType, type_of
from egraph_xla.ops.accumulators import Accumulator, Best, summing_in_lanes
from egraph_xla.ops.batching import (
    AXES,
    AXIS,
    ByRoles,
)
from egraph_xla.ops.record import OPS, Op, Trait, define, evaluate, require, require_axes
from egraph_xla.ops.services import (
    At,
    Choices,
    Coder,
    Draw,
    Elements,
    Emitter,
    Region,
    Site,
    Use,
    Value,
    counts_along,
    need,
)
from egraph_xla.ops.values import accumulator, widened
from egraph_xla.ops.work import VECTOR, Work, lanes

COMBINERS = ("Add", "Multiply", "Maximum", "Minimum", "And", "Or")
_SMALLEST_LIBRARY_REDUCE = 1024  # elements; a smaller reduction is a plain loop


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


def require_combiner(combiner: str, x: TensorType) -> None:
    require(combiner in COMBINERS, "not a combiner")
    OPS[combiner].type(x, x)


def read_combiner(site: Site, region: int, start: int | None = None) -> str:
    """The op that a region applies. With `start`, that node must be its identity."""
    formula = site.formula(region)
    name = next((name for name in COMBINERS if formula in (f"{name.lower()}($0,$1)", f"{name.lower()}($1,$0)")), "")
    need(name and (start is None or site.is_scalar(start, identity(name, site.type.dtype))))
    return name


def combiner_region(out: Emitter, combiner: str) -> Region:
    return Region([out.type.dtype] * 2, lambda *pair: [out.emit(combiner, pair)])


def combining_in_lanes(code: Coder, combiner: str, dtype: str) -> Callable[[int], Accumulator]:
    if combiner == "Add":
        return summing_in_lanes(code, dtype)
    combine = partial(OPS[combiner].native, code)  # type: ignore[attr-defined]
    return lambda _: Accumulator(code.constant(identity(combiner, dtype), dtype), combine)


@define
class Reduce(Op):
    """`combiner` is one of Add, Multiply, Maximum, Minimum, And, Or, started from its identity."""

    batching = ByRoles(None, AXES, reduces=True)
    signature, reads = "x : combiner axes", "dimensions"
    traits, frequency = Trait.ACCUMULATES | Trait.KERNEL | Trait.FUSES_OPERANDS, 2

    def type(self, x: TensorType, combiner: str, axes: Shape) -> TensorType:
        require_combiner(combiner, x)
        require_axes(axes, x.rank)
        return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in axes)

    def value(self, x: Array, combiner: str, axes: Shape) -> Array:
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        rows = np.moveaxis(widened(x), axes, range(len(axes))).reshape(math.prod(x.shape[a] for a in axes), *kept)
        if combiner == "Add" and x.dtype != bool:
            return np.asarray(accumulator(rows).sum(0) if len(rows) != 1 else rows[0])
        start = np.broadcast_to(widened(initial_value(combiner, x)), (1, *kept))
        while len(rows) != 1:
            rows = np.concatenate([rows, start]) if len(rows) % 2 or not len(rows) else rows
            rows = evaluate(combiner, (rows[::2], rows[1::2]), ()) if len(rows) > 1 else rows
        return np.asarray(rows[0])

    def compute(self, code: Coder, out: Elements, x: Elements, combiner: str, axes: Shape) -> None:
        code.fold(out, x.shape, axes, x.__getitem__, combining_in_lanes(code, combiner, x.dtype), is_closed=True)

    def work(self, result: TensorType, x: TensorType, combiner: str, axes: Shape) -> Work:
        reduced = [axis for axis in axes if x.shape[axis] != 1]
        if not reduced:
            return {}
        inner = math.prod(x.shape[max(reduced) + 1 :])
        work: Work = {"reduce_launch": int(x.size >= _SMALLEST_LIBRARY_REDUCE), "reduced": lanes(x)}
        if inner == 1:
            work["reduced_row"] = x.size / max(1, x.shape[max(reduced)])
        elif inner < VECTOR:
            work["reduced_short_row"] = x.size / max(1, inner)
        elif inner > 1 << 13:
            work["reduced_very_wide" if inner > 1 << 15 else "reduced_wide"] = x.size
        if inner > 1 and 1 in x.shape[min(reduced) :]:
            work["reduced_across_unit_axis"] = x.size
        return work

    def strided_work(self, result: TensorType, x: TensorType, combiner: str, axes: Shape) -> Work:
        return self.work(result, x, combiner, axes) | {"reduced_strided": x.size}

    def flops(self, result: TensorType, x: TensorType, *_: Any) -> int:
        return x.size

    def read(self, site: Site) -> int:
        need(len(site.args) == 2)
        axes = tuple(sorted(site.integers("dimensions")))
        return site.add(self.name, site.args[:1], read_combiner(site, 0, site.args[1]), axes)

    def write(self, out: Emitter, x: Value, combiner: str, axes: Shape) -> Value:
        start = out.scalar(identity(combiner, out.type.dtype), out.type.dtype)
        return out.create("stablehlo.reduce", [x, start], regions=[combiner_region(out, combiner)], dimensions=axes)

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, x, draw.random.choice(["Add"] * 3 + [*COMBINERS]), draw.axes(x.type.rank, 1))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        rank = draw.choice(range(result.rank, draw.most_rank + 1))
        axes, kept = draw.arrangement(range(rank), rank - result.rank), iter(result.shape)
        shape = [draw.size() if axis in axes else next(kept) for axis in range(rank)]
        return [result.with_shape(shape)], (draw.choice(COMBINERS), axes)


class ArgExtremum(Op):
    batching = ByRoles(AXIS, None, reduces=True)
    signature, mlir, reads = "x : axis dtype", "stablehlo.reduce", "dimensions"
    traits, frequency = Trait.KERNEL | Trait.FUSES_OPERANDS, 0.2

    def __init__(self, name: str, combiner: str, beats: str, find: Any, word: str) -> None:
        super().__init__(name)
        self._combiner, self._beats, self._find = combiner, beats, find
        self.summary = f"The position of the first {word} element along `axis`, or of a NaN, as the integer `dtype`."

    def type(self, x: TensorType, axis: int, dtype: str) -> TensorType:
        require_axes([axis], x.rank)
        require(DTYPES[x.dtype].kind != "complex", "complex numbers have no order")
        require(is_integer(dtype) and 0 < x.shape[axis] <= integer_range(dtype)[1] + 1, "the axis cannot be counted")
        return TensorType(dtype, x.shape[:axis] + x.shape[axis + 1 :])

    def value(self, x: Array, axis: int, dtype: str) -> Any:
        return self._find(widened(x), axis)

    def compute(self, code: Coder, out: Elements, x: Elements, axis: int, dtype: str) -> None:
        def term(at: At) -> Any:
            return x[at], code.number(at[axis], dtype)

        worst, first = code.constant(identity(self._combiner, x.dtype), x.dtype), code.constant(0, dtype)
        code.fold(out, x.shape, (axis,), term, lambda _: Best(worst, first, self._beats), is_closed=True)

    def work(self, result: TensorType, x: TensorType, axis: int, dtype: str) -> Work:
        # A short axis is unrolled, and so runs in vectors across the rows.
        return {"scalar_selection": (1 if x.shape[axis] <= VECTOR else 5 if is_float(x.dtype) else 3) * x.size}

    def read(self, site: Site) -> int:
        need(len(site.args) == 4 and len(site.integers("dimensions")) == 1 and not site.is_used(0))
        (x, positions, worst, first), (axis,) = site.args, site.integers("dimensions")
        wins = f"or(compare {self._beats}($0,$2),compare NE($0,$0))"
        earlier = "and(compare EQ($0,$2),compare LT($1,$3))"
        need(site.formula(0) == f"select({wins},$0,$2),select(or({wins},{earlier}),$1,$3)")
        need(counts_along(site, positions, axis) and site.type_of(positions).dtype == site.type.dtype)
        need(DTYPES[site.type_of(x).dtype].kind != "complex")
        need(site.is_scalar(worst, identity(self._combiner, site.type_of(x).dtype)) and site.is_scalar(first, 0))
        return site.add(self.name, [x], axis, site.type.dtype)

    def write(self, out: Emitter, x: Value, axis: int, dtype: str) -> Value:
        def better(a: Value, i: Value, b: Value, j: Value) -> list[Value]:
            wins = out.emit("Or", [out.emit("Compare", [a, b], self._beats), out.emit("Compare", [a, a], "NE")])
            earlier = out.emit("And", [out.emit("Compare", [a, b], "EQ"), out.emit("Compare", [i, j], "LT")])
            return [out.emit("Select", [wins, a, b]), out.emit("Select", [out.emit("Or", [wins, earlier]), i, j])]

        own = out.type_of(x)
        starts = out.scalar(identity(self._combiner, own.dtype), own.dtype), out.scalar(0, dtype)
        operands = [x, out.emit("Iota", [], dtype, own.shape, axis), *starts]
        both = TensorType.of_parts(own.with_shape(out.type.shape), out.type)
        regions = [Region([own.dtype, dtype] * 2, better)]
        return out.create("stablehlo.reduce", operands, both, regions, dimensions=(axis,))[1]

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, x, draw.axis(x), draw.random.choice(["s32", "s64"]))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        axis = draw.choice(range(result.rank + 1))
        shape = (*result.shape[:axis], draw.size(), *result.shape[axis:])
        return [TensorType(draw.element_type(list(DTYPES)), shape)], (axis, result.dtype)


define(ArgExtremum("ArgMax", "Maximum", "GT", np.argmax, "largest"))
define(ArgExtremum("ArgMin", "Minimum", "LT", np.argmin, "smallest"))
