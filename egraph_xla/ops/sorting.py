"""Sorts, and the selection of the largest few."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, integer_range, is_float
from egraph_xla.ir.types import Array, Literal, Shape, TensorType
from egraph_xla.ops.accumulators import summing_in_lanes
from egraph_xla.ops.movement import replaced
from egraph_xla.ops.record import OPS, Op, Trait, define, require, require_axes
from egraph_xla.ops.scatters import in_turn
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
    counts_along,
    need,
)
from egraph_xla.ops.special import in_total_order
from egraph_xla.ops.values import widened
from egraph_xla.ops.work import ONE_BY_ONE, Work

_LONGEST_RANKED = 256  # a kernel compares every pair
_FEW = 8  # a top-k of no more, or of no more than one in so many, is kept sorted as it is found
_PER_VALUE = 0.2  # what each array that moves with the keys adds to a sort
_OF_INTEGERS, _OF_INTEGERS_ALONE = 0.6, 0.15  # against floats; alone, they need no comparator


def _require_order(x: TensorType, axis: int) -> None:
    require_axes([axis], x.rank)
    require(DTYPES[x.dtype].kind != "complex", "complex numbers have no order")


def _sorting_work(x: TensorType, axis: int, weight: float = 1) -> Work:
    return {"sort_step": weight * x.size * math.log2(max(2, x.shape[axis]))}


def _in_total_order(out: Emitter, x: Value) -> Value:
    """Integers that are ordered as these floats are in IEEE total order."""
    whole = TensorType(f"s{DTYPES[out.type_of(x).dtype].bits}", out.type_of(x).shape)
    zero, top = (out.emit("Constant", [], Literal.splat(n, whole)) for n in (0, integer_range(whole.dtype)[1]))
    bits = out.emit("BitcastConvert", [x], whole.dtype)
    return out.emit("Select", [out.emit("Compare", [bits, zero], "LT"), out.emit("Xor", [bits, top]), bits])


def write_comparison(out: Emitter, a: Value, b: Value, direction: str) -> Value:
    """In the order of `Sort`, as JAX writes it."""
    type = out.type_of(a)
    if not is_float(type.dtype):
        return out.emit("Compare", [a, b], direction)

    def key(x: Value) -> Value:
        zero, nan = (out.emit("Constant", [], Literal.splat(value, type)) for value in (0, math.nan))
        unsigned = out.emit("Select", [out.emit("Compare", [x, zero], "EQ"), zero, x])
        return out.emit("Select", [out.emit("Compare", [x, x], "NE"), nan, unsigned])

    return out.emit("CompareTotally", [key(a), key(b)], direction)


def _comparator(dtypes: Sequence[str], first: int = 0) -> str:
    """JAX's formula for keys of these types."""
    is_total, key = is_float(dtypes[0]), "select(compare NE(${0},${0}),nan,select(compare EQ(${0},0),0,${0}))"
    pair = ",".join((key if is_total else "${0}").format(at) for at in (first, first + 1))
    less, same = (f"compare {own}{' TOTALORDER' * is_total}({pair})" for own in ("LT", "EQ"))
    return f"or({less},and({same},{_comparator(dtypes[1:], first + 2)}))" if dtypes[1:] else less


def _write_comparator(out: Emitter, pairs: Sequence[Value]) -> Value:
    less = write_comparison(out, pairs[0], pairs[1], "LT")
    if not pairs[2:]:
        return less
    tied = out.emit("And", [write_comparison(out, pairs[0], pairs[1], "EQ"), _write_comparator(out, pairs[2:])])
    return out.emit("Or", [less, tied])


def sort_key(x: Lanes) -> Lanes:
    """An integer in the order of `Sort`."""
    if x.kind != "float":
        return x
    x = x.widened()
    return in_total_order(x.is_nan().select(math.nan, x.equals(0).select(0, x)))


def _sort_by_ranks(
    code: Coder, key: Callable[[At], Lanes], shape: Shape, axis: int, moves: Sequence[tuple[Elements, Elements | None]]
) -> None:
    """Each element goes to the place that counts those before it, which takes no branch.

    A move is a result with its source, or with None for the positions. A short result keeps the first places.
    """
    keys, ranks = code.array(TensorType(key([0] * len(shape)).dtype, shape)), code.array(TensorType("s32", shape))
    code.fill(keys, code.computed(keys.type, key), is_closed=True)
    keys.finished()

    def precedes(at: At) -> Lanes:
        own, other = keys[at[:-1]], keys[replaced(at[:-1], axis, at[-1])]
        is_earlier = code.number(at[-1], "s32") < code.number(at[axis], "s32")
        return ((other < own) | other.equals(own) & is_earlier).convert("s32")

    def move(at: At) -> None:
        place = replaced(at, axis, code.position(ranks[at], last))
        for out, source in moves:
            out[place] = code.number(at[axis], "s32") if source is None else source[at]

    code.fold(ranks, (*shape, shape[axis]), (len(shape),), precedes, summing_in_lanes(code, "s32"), is_closed=True)
    ranks.finished()
    last = moves[0][0].shape[axis] - 1
    for at in in_turn(code, shape):
        code.when(code.is_within(ranks[at], last), partial(move, at))


def _effort_of_ranks(length: int) -> float:
    return 4 * length + 2 * ONE_BY_ONE


def _insert_the_least(
    code: Coder, key: Callable[[At], Lanes], shape: Shape, moves: Sequence[tuple[Elements, Elements | None]]
) -> None:
    """`_sort_by_ranks` along the last axis, for results that are so short that few elements ever enter them."""
    count, dtype = moves[0][0].shape[-1], key([0] * len(shape)).dtype
    for row in in_turn(code, shape[:-1]):
        places = [code.variable(code.constant(-1, "s32")) for _ in range(count)]  # -1 where none has come yet
        keys = [code.variable(code.constant(0, dtype)) for _ in range(count)]
        for at in code.steps(0, shape[-1], is_unrolled=False):
            new = key((*row, at)), code.number(at, "s32")
            code.when((new[0] < keys[-1].get()) | (places[-1].get() < 0), partial(_insert, code, keys, places, new))
        for rank, place in enumerate(places):
            for out, source in moves:
                taken = (*row, code.position(place.get(), shape[-1] - 1))
                out[(*row, rank)] = place.get() if source is None else source[taken]


def _insert(code: Coder, keys: Sequence[Any], places: Sequence[Any], new: Sequence[Lanes]) -> None:
    is_due = code.constant(0, "pred")
    for variables in zip(keys, places, strict=True):
        old = [own.get() for own in variables]
        is_due |= (new[0] < old[0]) | (old[1] < 0)
        for variable, *pair in zip(variables, new, old, strict=True):
            variable.set(is_due.select(*pair))
        new = [is_due.select(*pair) for pair in zip(old, new, strict=True)]


class _Sorting(Op):
    """What the forms of `stablehlo.sort` share: the order of NumPy, by the first operand."""

    signature, traits = "x : axis", Trait.KERNEL | Trait.LIBRARY
    mlir, reads, frequency = "stablehlo.sort", "dimension is_stable", 0.5

    def is_native(self, x: TensorType, *rest: Any) -> bool:
        return bool(x.shape[rest[self.is_variadic]] <= _LONGEST_RANKED)

    def effort(self, x: TensorType, *rest: Any) -> float:
        return _effort_of_ranks(x.shape[rest[self.is_variadic]])

    def work(self, result: TensorType, x: TensorType, *rest: Any) -> Work:
        weight = 1 if is_float(x.dtype) else _OF_INTEGERS if self.name == "ArgSort" else _OF_INTEGERS_ALONE
        return _sorting_work(x, rest[0], weight)

    def example(self, draw: Draw, x: Any) -> Any:
        return OPS["Slice"].example(draw, draw.make(self.name, x, draw.axis(x)))

    @staticmethod
    def positions(x: Array, axis: int) -> Array:
        return np.argsort(widened(x), axis, kind="stable")

    @staticmethod
    def read_order(site: Site, keys: int = 1) -> tuple[int, bool]:
        """The axis, and whether the sort is stable."""
        need(site.formula(0) == _comparator([site.type_of(arg).dtype for arg in site.args[:keys]]))
        return site.integer("dimension", -1) % site.type.rank, bool(site.integer("is_stable", 0))

    @staticmethod
    def write_sort(
        out: Emitter, operands: Sequence[Value], axis: int, stable: bool = True, keys: int = 1
    ) -> tuple[Value, ...]:
        types = [out.type_of(operand) for operand in operands]
        dtypes = [type.dtype for type in types for _ in range(2)]
        regions = [Region(dtypes, lambda *pairs: [_write_comparator(out, pairs[: 2 * keys])])]
        return tuple(
            out.create(
                "stablehlo.sort", operands, TensorType.of_parts(*types), regions, dimension=axis, is_stable=stable
            )
        )


@define
class Sort(_Sorting):
    """Stable and ascending, as in NumPy: zeros of both signs tie and NaN is last."""

    def type(self, x: TensorType, axis: int) -> TensorType:
        _require_order(x, axis)
        return x

    def value(self, x: Array, axis: int) -> Array:
        return np.take_along_axis(x, self.positions(x, axis), axis)

    def compute(self, code: Coder, out: Elements, x: Elements, axis: int) -> None:
        _sort_by_ranks(code, lambda at: sort_key(x[at]), x.shape, axis, [(out, x)])

    def read(self, site: Site) -> int:
        need(len(site.args) == 1)
        axis, stable = self.read_order(site)
        need(stable)
        return site.add(self.name, site.args, axis)

    def write(self, out: Emitter, x: Value, axis: int) -> Value:
        return self.write_sort(out, [x], axis)[0]

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [result], (draw.choice(range(result.rank)),)


@define
class ArgSort(_Sorting):
    """The s32 positions that `Sort` takes its elements from."""

    def type(self, x: TensorType, axis: int) -> TensorType:
        _require_order(x, axis)
        return TensorType("s32", x.shape)

    def value(self, x: Array, axis: int) -> Array:
        return self.positions(x, axis)

    def compute(self, code: Coder, out: Elements, x: Elements, axis: int) -> None:
        _sort_by_ranks(code, lambda at: sort_key(x[at]), x.shape, axis, [(out, None)])

    def read(self, site: Site) -> int:
        need(len(site.args) == 2 and not site.is_used(0))
        axis, stable = self.read_order(site)
        need(stable and counts_along(site, site.args[1], axis))
        return site.add(self.name, site.args[:1], axis)

    def write(self, out: Emitter, x: Value, axis: int) -> Value:
        return self.write_sort(out, [x, out.emit("Iota", [], "s32", out.type.shape, axis)], axis)[1]

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [TensorType(draw.element_type(list(DTYPES)), result.shape)], (draw.choice(range(result.rank)),)


@define
class SortBy(_Sorting):
    """Several results: `keys` as by `Sort`, and each of `values` in that order. Unless `stable`, ties are free."""

    signature, frequency = "keys values... : axis stable", 0.3

    def type(self, keys: TensorType, values: Sequence[TensorType], axis: int, stable: bool) -> TensorType:
        _require_order(keys, axis)
        require(all(other.shape == keys.shape for other in values), "operand shapes differ")
        require(stable in (False, True), "`stable` is true or false")
        return TensorType.of_parts(keys, *values)

    def value(self, keys: Array, values: Sequence[Array], axis: int, stable: bool) -> tuple[Array, ...]:
        return tuple(np.take_along_axis(x, self.positions(keys, axis), axis) for x in (keys, *values))

    def compute(self, code: Coder, outs: Sequence[Elements], keys: Elements, values: Any, axis: int, _: bool) -> None:
        moves = list(zip(outs, (keys, *values), strict=True))
        _sort_by_ranks(code, lambda at: sort_key(keys[at]), keys.shape, axis, moves)

    def work(self, result: TensorType, x: TensorType, *rest: Any) -> Work:
        values, axis, _ = rest
        return _sorting_work(x, axis, 1 + _PER_VALUE * len(values))

    def read(self, site: Site) -> int:
        return site.add(self.name, site.args, *self.read_order(site))

    def write(self, out: Emitter, keys: Value, values: Sequence[Value], axis: int, stable: bool) -> Value:
        return self.write_sort(out, [keys, *values], axis, bool(stable))

    def example(self, draw: Draw, x: Any) -> Any:
        axis = draw.axis(x)
        choices = [draw.make("Iota", "s64", x.type.shape, axis), draw.operand(x.type), draw.input(x.type)]
        values = draw.shuffled(choices)[: draw.random.randrange(4)]
        return draw.make("Part", draw.make(self.name, x, values, axis, True), draw.random.randint(0, len(values)))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.parts, "it has several results")
        return result.parts, (draw.choice(range(result.rank)), draw.choice([True, False]))


@define
class SortByKeys(_Sorting):
    """`SortBy` whose first `count` arrays, two or more, are keys. A later one decides where the earlier ones tie."""

    signature, frequency = "arrays... : count axis stable", 0.1

    def type(self, arrays: Sequence[TensorType], count: int, axis: int, stable: bool) -> TensorType:
        require(2 <= count <= len(arrays), "it takes two keys or more")
        for key in arrays[:count]:
            _require_order(key, axis)
        return OPS["SortBy"].type(arrays[0], arrays[1:], axis, stable)

    def value(self, arrays: Sequence[Array], count: int, axis: int, stable: bool) -> tuple[Array, ...]:
        order = np.lexsort([widened(key) for key in reversed(arrays[:count])], axis)
        return tuple(np.take_along_axis(x, order, axis) for x in arrays)

    def is_native(self, *_: Any) -> bool:  # type: ignore[override]
        return False

    def work(self, result: TensorType, arrays: Sequence[TensorType], count: int, axis: int, _: bool) -> Work:  # type: ignore[override]
        return _sorting_work(arrays[0], axis, 1 + _PER_VALUE * (len(arrays) + count))

    def read(self, site: Site) -> int:
        count = site.formula(0).count("or(") + 1
        return site.add(self.name, site.args, count, *self.read_order(site, count))

    def write(self, out: Emitter, arrays: Sequence[Value], count: int, axis: int, stable: bool) -> Value:
        return self.write_sort(out, arrays, axis, bool(stable), count)

    def example(self, draw: Draw, x: Any) -> Any:
        arrays = (draw.make("Convert", x, draw.dtype("signed", "pred")), x, draw.input(x.type))
        sorted_ = draw.make(self.name, arrays, draw.random.choice([2, 3]), draw.axis(x), True)
        return draw.make("Part", sorted_, draw.random.randrange(3))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(len(result.parts) > 1, "it has several results")
        return result.parts, (draw.integer(2, len(result.parts)), draw.choice(range(result.rank)), True)


@define
class TopK(Op):
    """Two results: the `k` largest along the last axis in IEEE total order, and their s32 positions. The first wins a
    tie."""

    signature, traits, frequency = "x : k", Trait.KERNEL | Trait.LIBRARY, 0.2
    mlir, reads = "chlo.top_k mhlo.topk", "k largest is_stable"

    def type(self, x: TensorType, k: int) -> TensorType:
        _require_order(x, x.rank - 1)
        require(k <= x.shape[-1], "k exceeds the last axis")
        return TensorType.of_parts(*(TensorType(dtype, (*x.shape[:-1], k)) for dtype in (x.dtype, "s32")))

    def value(self, x: Array, k: int) -> Any:
        keys = widened(x)
        if keys.dtype.kind == "f":
            bits = keys.view(f"i{keys.itemsize}")
            keys = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
        positions = np.argsort(~keys, -1, kind="stable")[..., :k]
        return np.take_along_axis(x, positions, -1), positions

    def is_native(self, x: TensorType, k: int) -> bool:
        return x.shape[-1] <= _LONGEST_RANKED or k <= _FEW

    def effort(self, x: TensorType, k: int) -> float:
        return _effort_of_ranks(x.shape[-1]) if _FEW * k > x.shape[-1] else ONE_BY_ONE

    def compute(self, code: Coder, out: Any, x: Elements, k: int) -> None:
        def key(at: At) -> Lanes:
            return ~(in_total_order(x[at]) if is_float(x.dtype) else x[at])

        moves = [(out[0], x), (out[1], None)] if isinstance(out, list) else [(out, None)]
        if _FEW * k > x.shape[-1]:
            _sort_by_ranks(code, key, x.shape, len(x.shape) - 1, moves)
        else:
            _insert_the_least(code, key, x.shape, moves)

    def work(self, result: TensorType, x: TensorType, k: int) -> Work:
        if x.dtype != "f32":
            return _sorting_work(x, -1)
        steps = result.size * math.log2(2 + k) * math.log2(2 * x.shape[-1] / max(1, k) + 1)
        return {"top_k_element": x.size, "top_k_step": steps}

    def read(self, site: Site) -> int:
        need(site.integer("largest", 1) and site.integer("is_stable", 1))
        return site.add(self.name, site.args, site.integer("k"))

    def write(self, out: Emitter, x: Value, k: int) -> Value:
        return out.create("chlo.top_k", [x], k=k)

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make("Part", draw.make(self.name, x, draw.random.randint(1, 2)), draw.random.randrange(2))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.rank, "needs an axis")
        dtype = result.parts[0].dtype if result.parts else draw.element_type(list(DTYPES))
        return [TensorType(dtype, (*result.shape[:-1], result.shape[-1] + draw.integer(0)))], (result.shape[-1],)


@define
class ArgTopK(TopK):
    """The positions of `TopK` alone."""

    frequency = 0  # only rules make it

    def type(self, x: TensorType, k: int) -> TensorType:
        return super().type(x, k).parts[1]

    def value(self, x: Array, k: int) -> Any:
        return super().value(x, k)[1]

    def read(self, site: Site) -> int:
        raise Unmodelled

    def write(self, out: Emitter, x: Value, k: int) -> Value:
        dtype = out.type_of(x).dtype
        if out.target == "gpu" and is_float(dtype):  # whose kernel for floats misplaces NaN
            x = _in_total_order(out, x if DTYPES[dtype].bits >= 32 else out.emit("Convert", [x], "f32"))
        return out.emit("TopK", [x], k)[1]

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, x, draw.random.randint(1, 2))
