"""Reductions over sliding windows, and their gradients."""

import itertools
import math
import operator
import re
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Array, Number, Shape, TensorType
from egraph_xla.ops.movement import pad, padded_element, padded_shape, replaced
from egraph_xla.ops.record import Op, Trait, define, evaluate, require
from egraph_xla.ops.reduction import (
    COMBINERS,
    combiner_region,
    combining_in_lanes,
    identity,
    initial_value,
    read_combiner,
    require_combiner,
)
from egraph_xla.ops.services import (
    At,
    Choices,
    Coder,
    Draw,
    Elements,
    Emitter,
    Lanes,
    Region,
    Site,
    Unmodelled,
    Use,
    Value,
    need,
)
from egraph_xla.ops.values import magnitude, widened
from egraph_xla.ops.work import Work

_MOST_UNROLLED = 16  # steps of a kernel's cumulative reduction


def window_counts(shape: Shape, sizes: Shape, strides: Shape) -> Shape:
    require(min((*sizes, *strides), default=1) > 0, "window sizes and strides must be positive")
    return tuple(max(0, (n - size) // step + 1) for n, size, step in zip(shape, sizes, strides, strict=True))


def _taps(shape: Shape, sizes: Shape, strides: Shape) -> Iterator[tuple[slice, ...]]:
    """For each position within the window, the slice that holds it for every window."""
    counts = window_counts(shape, sizes, strides)
    for offsets in itertools.product(*map(range, sizes)):
        yield tuple(slice(o, o + n * step, step) for o, n, step in zip(offsets, counts, strides, strict=True))


def _running_axis(shape: Shape, sizes: Shape, strides: Shape, low: Shape, high: Shape) -> tuple[int, bool] | None:
    """The axis of a cumulative reduction, and whether it runs backwards."""
    for axis, size in enumerate(shape):
        reach, none = replaced((0,) * len(shape), axis, size - 1), (0,) * len(shape)
        if sizes == tuple(n + 1 for n in reach) and max(strides) == 1 and {low, high} == {reach, none}:
            return axis, low == none
    return None


def _run(code: Coder, out: Elements, x: Elements, combiner: str, axis: int, is_backwards: bool) -> None:
    length = x.shape[axis]
    accumulator = combining_in_lanes(code, combiner, x.dtype)(length)

    def row(at: At) -> None:
        state = [code.variable(own) for own in accumulator.start]
        for step in code.steps(0, length, length <= _MOST_UNROLLED):
            place = replaced(at, axis, length - 1 - step if is_backwards else step)
            following = accumulator.add(tuple(own.get() for own in state), x[place])
            for variable, value in zip(state, following, strict=True):
                variable.set(value)
            out[place] = accumulator.result(following)

    code.each(replaced(x.shape, axis, 1), row, is_closed=True)


def padded_array(code: Coder, x: Elements, fill: Number, low: Shape, high: Shape, interior: Shape) -> Elements:
    """In memory, since windows overlap."""
    if not any((*low, *high, *interior)):
        return x
    type, filler = TensorType(x.dtype, padded_shape(x.shape, low, high, interior)), code.constant(fill, x.dtype)
    padded = code.array(type)
    code.fill(
        padded, code.computed(type, lambda at: padded_element(code, at, x, filler, low, interior)), is_closed=True
    )
    return padded.finished()


def _read_window(site: Site) -> list[Shape]:
    return [site.integers(name, (1,) * site.type.rank) for name in ("window_dimensions", "window_strides")]


@define
class ReduceWindow(Op):
    """Reduces each window of `x` padded with the identity."""

    signature, traits = "x : combiner sizes strides low high", Trait.ACCUMULATES | Trait.KERNEL
    reads, frequency = "window_dimensions window_strides padding base_dilations window_dilations", 0.75

    def type(self, x: TensorType, combiner: str, sizes: Shape, strides: Shape, low: Shape, high: Shape) -> TensorType:
        require_combiner(combiner, x)
        require(min((*low, *high), default=0) >= 0, "negative padding")
        return x.with_shape(window_counts(padded_shape(x.shape, low, high, (0,) * x.rank), sizes, strides))

    def value(self, x: Array, combiner: str, sizes: Shape, strides: Shape, low: Shape, high: Shape) -> Any:
        padded = widened(pad(x, initial_value(combiner, x), low, high, (0,) * x.ndim))
        taps = (np.asarray(padded[tap]) for tap in _taps(padded.shape, sizes, strides))
        return reduce(lambda a, b: evaluate(combiner, (a, b), ()), taps)

    def compute(self, code: Coder, out: Elements, x: Elements, combiner: str, *window: Shape) -> None:
        (sizes, strides, low, high), rank = window, len(x.shape)
        if running := _running_axis(x.shape, *window):
            return _run(code, out, x, combiner, *running)
        padded = padded_array(code, x, identity(combiner, x.dtype), low, high, (0,) * rank)

        def term(at: At) -> Lanes:
            return padded[[index * step + tap for index, step, tap in zip(at, strides, at[rank:], strict=False)]]

        over = tuple(range(rank, 2 * rank))
        return code.fold(
            out, out.shape + sizes, over, term, combining_in_lanes(code, combiner, x.dtype), is_closed=True
        )

    def work(self, result: TensorType, x: TensorType, _: str, sizes: Shape, strides: Shape, *padding: Shape) -> Work:
        widest = max(sizes, default=1)
        if widest > 32 and widest == math.prod(sizes) and widest - 1 in padding[0] + padding[1] and result == x:
            return {"scanned": x.size}  # XLA splits a cumulative reduction into blocks
        tiled = sizes == strides and sizes[-1:] == (1,) and not any(map(any, padding))
        return {"reduced" if tiled else "window_tap": result.size * math.prod(sizes)}

    def flops(self, result: TensorType, x: TensorType, combiner: str, sizes: Shape, *_: Shape) -> int:
        return result.size * math.prod(sizes)

    def read(self, site: Site) -> int:
        need(len(site.args) == 2 and {*site.integers("base_dilations"), *site.integers("window_dilations")} <= {1})
        combiner = read_combiner(site, 0, site.args[1])
        return site.add(self.name, site.args[:1], combiner, *_read_window(site), *site.padding(site.type.rank))

    def write(self, out: Emitter, x: Value, combiner: str, sizes: Shape, strides: Shape, *padding: Shape) -> Value:
        return out.create(
            "stablehlo.reduce_window",
            [x, out.scalar(identity(combiner, out.type.dtype), out.type.dtype)],
            regions=[combiner_region(out, combiner)],
            window_dimensions=sizes,
            window_strides=strides,
            padding=out.padding(*padding),
        )

    def example(self, draw: Draw, x: Any) -> Any:
        axis, rank, combiner = draw.axis(x), x.type.rank, draw.random.choice(["Add", "Maximum"])
        if draw.one_in(3) and x.type.shape[axis] < 64:  # a cumulative one
            sizes = replaced((1,) * rank, axis, x.type.shape[axis])
            return draw.make(self.name, x, combiner, sizes, (1,) * rank, tuple(n - 1 for n in sizes), (0,) * rank)
        window = (draw.amounts(rank, *choices) for choices in ((1, 2, 3), (1, 2), (0, 1), (0, 1)))
        return draw.make(self.name, x, combiner, *window)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        columns = []
        for count in result.shape:
            size, step, low, high = (draw.integer(least) for least in (1, 1, 0, 0))
            size, low = draw.choice([(size, low), (size, low), (count, count - 1)])  # the last is cumulative
            columns.append(((count - 1) * step + size - 1 + draw.integer(1, step) - low - high, size, step, low, high))
        require(columns, "needs an axis")
        shape, *window = zip(*columns, strict=True)
        return [result.with_shape(shape)], (draw.choice(COMBINERS), *window)


@define
class SelectAndScatter(Op):
    """A pooling gradient: adds each `source` element where its window's winner is. `keep` is GE for a maximum."""

    signature, traits = "x source : keep sizes strides", Trait.ACCUMULATES | Trait.KERNEL
    reads, frequency = "window_dimensions window_strides padding", 0.25

    def type(self, x: TensorType, source: TensorType, keep: str, sizes: Shape, strides: Shape) -> TensorType:
        require(keep in ("GE", "LE", "GT", "LT") and DTYPES[x.dtype].kind not in ("complex", "pred"), "bad comparison")
        require(source == x.with_shape(window_counts(x.shape, sizes, strides)), "one source element for each window")
        return x

    def value(self, x: Array, source: Array, keep: str, sizes: Shape, strides: Shape) -> Array:
        taps = list(_taps(x.shape, sizes, strides))
        best, winner = np.asarray(x[taps[0]]), np.zeros(source.shape, int)
        for number, tap in enumerate(taps[1:], 1):
            stays = evaluate("Compare", (best, x[tap]), (keep,))
            best, winner = np.where(stays, best, x[tap]), np.where(stays, winner, number)
        result = np.zeros(x.shape, widened(source).dtype)
        for number, tap in enumerate(taps):
            result[tap] += np.where(winner == number, widened(source), 0)
        return result

    def is_native(self, x: TensorType, source: TensorType, keep: str, sizes: Shape, strides: Shape) -> bool:
        """Where no two windows meet."""
        return math.prod(sizes) <= _MOST_UNROLLED and all(map(operator.le, sizes, strides))

    def compute(
        self, code: Coder, out: Elements, x: Elements, source: Elements, keep: str, sizes: Shape, strides: Shape
    ) -> None:
        zero = code.constant(0, x.dtype)

        def window(at: At) -> None:
            places = [[i * n + j for i, n, j in zip(at, strides, tap, strict=True)] for tap in np.ndindex(sizes)]
            best, stays = x[places[0]].widened(), []
            for place in places[1:]:
                stays.append(best.compare(keep, x[place].widened()))
                best = stays[-1].select(best, x[place].widened())
            left = (source[at].widened() + 0).convert(x.dtype)
            for place, own in reversed(list(zip(places[1:], stays, strict=True))):
                out[place], left = own.select(zero, left), own.select(left, zero)
            out[places[0]] = left

        if math.prod(source.shape) * math.prod(sizes) < math.prod(x.shape):
            code.fill(out, code.computed(TensorType(x.dtype, x.shape), lambda _: zero), is_closed=True)
        code.each(source.shape, window, is_closed=True)

    def size_of_terms(self, operands: Any, attrs: tuple[Any, ...]) -> Array:
        return self.value(operands[0], magnitude(operands[1]), *attrs)

    def work(self, result: TensorType, x: TensorType, source: TensorType, keep: str, sizes: Shape, _: Shape) -> Work:
        return {"pooling_gradient_tap": source.size * math.prod(sizes)}

    def read(self, site: Site) -> int:
        keep = re.fullmatch(r"compare (..)\(\$0,\$1\)", site.formula(0))
        if not keep or any(map(any, site.padding(site.type.rank))):
            raise Unmodelled
        need(read_combiner(site, 1, site.args[2]) == "Add")
        return site.add(self.name, site.args[:2], keep[1], *_read_window(site))

    def write(self, out: Emitter, x: Value, source: Value, keep: str, sizes: Shape, strides: Shape) -> Value:
        choosing = Region([out.type.dtype] * 2, lambda *pair: [out.emit("Compare", pair, keep)])
        return out.create(
            "stablehlo.select_and_scatter",
            [x, source, out.scalar(0, out.type.dtype)],
            regions=[choosing, combiner_region(out, "Add")],
            window_dimensions=sizes,
            window_strides=strides,
        )

    def example(self, draw: Draw, x: Any) -> Any:
        draw.axis(x)
        sizes = draw.amounts(x.type.rank, 1, 2, 3)
        strides = draw.random.choice([sizes, draw.amounts(x.type.rank, 1, 2)])
        source = draw.input(x.type.with_shape(window_counts(x.type.shape, sizes, strides)))
        return draw.make(self.name, x, source, "GE", sizes, strides)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        sizes = tuple(draw.integer(1, size) for size in result.shape)
        strides = draw.choice([sizes, tuple(draw.integer(1) for _ in sizes)])
        source = result.with_shape(window_counts(result.shape, sizes, strides))
        return [result, source], (draw.choice(["GE", "LE", "GT", "LT"]), sizes, strides)
