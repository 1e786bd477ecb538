"""Scatters along one axis, by labels."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.ops.batching import OfUpdates
from egraph_xla.ops.dots import write_reordered
from egraph_xla.ops.gathers import (
    coordinates,
    index_numbers,
    indexed_axis,
    natural_order,
    read_by_labels,
    with_index_vector,
    without_the_row,
)
from egraph_xla.ops.record import OPS, Op, Summing, Trait, define, evaluate, require
from egraph_xla.ops.reduction import COMBINERS, combiner_region, read_combiner, require_combiner
from egraph_xla.ops.services import (
    At,
    Choices,
    Coder,
    Draw,
    Elements,
    Emitter,
    Index,
    Lanes,
    Region,
    Site,
    Use,
    Value,
    need,
)
from egraph_xla.ops.values import accumulator, widened
from egraph_xla.ops.work import ONE_BY_ONE, Work, store

SET = "Set"  # the combiner that keeps the last update
_MOST_UNROLLED = 8  # updates of a kernel's scatter
_FEWEST_SEGMENTS = 4  # among which a short scatter is taken to divide its rows


def scattered(x: Array, places: Sequence[Array], updates: Array, combiner: str) -> Array:
    """`x` with each of a vector of updates combined in turn at its place."""
    if combiner == "Add" and x.dtype != bool:
        result = accumulator(x)
        np.add.at(result, tuple(places), widened(updates))
        return result
    result, flat = x.flatten(), np.ravel_multi_index(tuple(places), x.shape)
    if combiner == SET:
        result[flat] = updates
    while combiner != SET and flat.size:
        at, first = np.unique(flat, return_index=True)
        result[at] = evaluate(combiner, [result[at], updates[first]], ())
        flat, updates = np.delete(flat, first), np.delete(updates, first)
    return result.reshape(x.shape)


def scattered_along(x: Array, indices: Array, updates: Array, spec: str, combiner: str) -> Array:
    order = einsum.positions(natural_order(spec), einsum.parse(spec)[2])
    places = [own.transpose(order) for own in coordinates(x.shape, widened(indices).astype(np.int64), spec)]
    inside = np.all([(own >= 0) & (own < size) for own, size in zip(places, x.shape, strict=True)], 0)
    return scattered(x, [own[inside] for own in places], updates.transpose(order)[inside], combiner)


def in_turn(code: Coder, shape: Sequence[int]) -> Iterator[At]:
    """Every place, in row-major order."""
    if not shape:
        yield ()
    for index in code.steps(0, shape[0], math.prod(shape) <= _MOST_UNROLLED) if shape else ():
        yield from ((index, *rest) for rest in in_turn(code, shape[1:]))


def scatter_block(
    code: Coder,
    out: Elements,
    starts: dict[int, tuple[Lanes, int]],
    window: Sequence[int],
    locate: Callable[[At], tuple[Sequence[Index], Lanes]],
    combiner: str,
) -> None:
    """Unless it is out of range. `starts` has, by axis, a start and the last that fits. `locate` gives each element of
    the window its place relative to those, and its update."""

    def write(at: At) -> None:
        place, update = locate(at)
        place = [index + first.get(axis, 0) for axis, index in enumerate(place)]
        out[place] = update if combiner == SET else OPS[combiner].on_lanes(code, out[place], update)  # type: ignore[attr-defined]

    first = {axis: code.position(*own) for axis, own in starts.items()}
    fits = reduce(operator.and_, (code.is_within(*own) for own in starts.values()), code.constant(1, "pred"))
    code.when(fits, lambda: code.each(tuple(window), write))


def _scatter_rows(code: Coder, out: Elements, indices: Elements, updates: Elements, spec: str, combiner: str) -> None:
    (operand, index_labels, rows), axis = einsum.parse(spec), indexed_axis(spec)
    within = einsum.without(rows, index_labels)

    def locate(outer: At, inner: At) -> tuple[At, Lanes]:
        place = dict(zip(index_labels + within, (*outer, *inner), strict=True))
        return [place.get(label, 0) for label in operand], updates[[place[label] for label in rows]]

    window = [updates.shape[rows.index(label)] for label in within]
    for outer in in_turn(code, indices.shape):
        scatter_block(
            code, out, {axis: (indices[outer], out.shape[axis] - 1)}, window, partial(locate, outer), combiner
        )


def scattering_effort(x: TensorType, indices: TensorType, updates: TensorType, *_: Any) -> float:
    """A row is updated in vectors if it lies along the last axis."""
    is_in_rows = x.shape[-1:] == updates.shape[-1:] and updates.size > indices.size
    return 3 + ONE_BY_ONE * (indices.size / max(1, updates.size) if is_in_rows else 1)


def scattering_work(x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> Work:
    # On a GPU, the updates of one element wait for each other.
    work = {
        "scattered": updates.size,
        "scattered_row": indices.size,
        "scattered_in_turn": updates.size / max(1, x.size),
    }
    own, index_labels, _ = einsum.parse(spec)
    if einsum.without(own[: indexed_axis(spec)], index_labels):  # XLA moves the indexed axis first, and back
        work["transposed"] = x.size + updates.size
    return work


def require_scatter(x: TensorType, combiner: str, *promises: bool) -> None:
    if combiner != SET:
        require_combiner(combiner, x)
    require(set(promises) <= {False, True}, "a promise is true or false")


def read_scatter(site: Site) -> tuple[str, bool, bool]:
    """Its combiner, and whether its indices are promised to be sorted and to be unique."""
    need(len(site.args) == 3)
    combiner = SET if site.formula(0) == "$1" else read_combiner(site, 0)
    return combiner, bool(site.integer("indices_are_sorted", 0)), bool(site.integer("unique_indices", 0))


def write_scatter(
    out: Emitter, operands: Sequence[Value], numbers: Sequence[Any], combiner: str, is_sorted: bool, is_unique: bool
) -> Value:
    region = Region([out.type.dtype] * 2, lambda _, new: [new]) if combiner == SET else combiner_region(out, combiner)
    return out.create(
        "stablehlo.scatter",
        operands,
        regions=[region],
        scatter_dimension_numbers=out.numbers("ScatterDimensionNumbers", *numbers),
        indices_are_sorted=bool(is_sorted),
        unique_indices=bool(is_unique),
    )


def _read_operands(site: Site) -> tuple[list[int], str]:
    numbers = site.numbers("ScatterDimensionNumbers", "scatter_dimension_numbers")
    indexed, window, updates = numbers.scattered_dims_to_operand_dims, numbers.update_window_dims, site.args[2]
    need(len(indexed) == 1 and numbers.inserted_window_dims in (indexed, []))
    if not numbers.inserted_window_dims:
        shape, window = without_the_row(window, indexed[0], numbers.input_batching_dims, site.type_of(updates))
        updates = site.add("Reshape", [updates], shape)
    paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims, strict=True))
    indices, spec = read_by_labels(site, site.args[1], indexed, paired, window, numbers.index_vector_dim)
    return [site.args[0], indices, updates], spec


@define
class ScatterAdd(Op):
    """Adds where `Gather` reads, but drops indices that are out of range."""

    signature, traits = "x indices updates : spec", Trait.ACCUMULATES | Trait.KERNEL
    mlir, reads = "stablehlo.scatter", "scatter_dimension_numbers indices_are_sorted unique_indices"
    overwrites, effort, splitting = True, staticmethod(scattering_effort), OfUpdates()

    def type(self, x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> TensorType:
        require(updates == OPS["Gather"].type(x, indices, spec) and x.dtype != "pred", "the updates do not fit")
        return x

    def value(self, x: Array, indices: Array, updates: Array, spec: str) -> Array:
        return scattered_along(x, indices, updates, spec, "Add")

    def compute(self, code: Coder, out: Elements, x: Elements, indices: Elements, updates: Elements, spec: str) -> None:
        _scatter_rows(code, out, indices, updates, spec, "Add")

    def work(self, result: TensorType, x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> Work:
        return scattering_work(x, indices, updates, spec)

    def summing(self, x: TensorType, indices: TensorType, updates: TensorType, spec: str, is_precise: bool) -> Summing:
        table, labels, _ = einsum.parse(spec)
        rows = math.prod(size for label, size in zip(labels, indices.shape, strict=True) if label not in table)
        return Summing("scatter", rows / _FEWEST_SEGMENTS)

    def read(self, site: Site) -> int:
        # A GPU makes use of a promise about the indices, and `Scatter` keeps that.
        need(read_scatter(site) == ("Add", False, False))
        return site.add(self.name, *_read_operands(site))

    def write(self, out: Emitter, x: Value, indices: Value, updates: Value, spec: str) -> Value:
        return out.emit("Scatter", [x, indices, updates], spec, "Add", False, False)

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
    overwrites, effort, splitting = True, staticmethod(scattering_effort), OfUpdates()

    def type(self, x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> TensorType:
        operand, index_labels, _ = einsum.parse(spec)
        require(updates == OPS["Gather"].type(x, indices, spec), "the updates do not fit")
        require(index_labels and set(index_labels) <= set(operand), "every axis of the indices must be one of `x`")
        return x

    def value(self, x: Array, indices: Array, updates: Array, spec: str) -> Array:
        return scattered_along(x, indices, updates, spec, SET)

    def compute(self, code: Coder, out: Elements, x: Elements, indices: Elements, updates: Elements, spec: str) -> None:
        _scatter_rows(code, out, indices, updates, spec, SET)

    def work(self, result: TensorType, x: TensorType, indices: TensorType, updates: TensorType, spec: str) -> Work:
        return store(updates) | {"scattered": updates.size, "scattered_row": indices.size}

    def read(self, site: Site) -> int:
        need(read_scatter(site)[0] == SET)
        return site.add(self.name, *_read_operands(site))

    def write(self, out: Emitter, x: Value, indices: Value, updates: Value, spec: str) -> Value:
        return out.emit("Scatter", [x, indices, updates], spec, SET, False, True)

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


@define
class Scatter(Op):
    """`ScatterAdd` with any `combiner` of `Reduce`, or with Set, under which the last update wins. `sorted` and
    `unique` are the program's promises about the indices."""

    signature, traits = "x indices updates : spec combiner sorted unique", ScatterAdd.traits
    mlir, reads, frequency = ScatterAdd.mlir, ScatterAdd.reads, 0.4
    overwrites, effort, splitting = True, staticmethod(scattering_effort), OfUpdates()

    def type(self, x: TensorType, indices: TensorType, updates: TensorType, spec: str, *how: Any) -> TensorType:
        require(updates == OPS["Gather"].type(x, indices, spec), "the updates do not fit")
        require_scatter(x, *how)
        return x

    def value(self, x: Array, indices: Array, updates: Array, spec: str, combiner: str, *_: bool) -> Array:
        return scattered_along(x, indices, updates, spec, combiner)

    def compute(
        self, code: Coder, out: Elements, x: Elements, indices: Elements, updates: Elements, spec: str, *how: Any
    ) -> None:
        _scatter_rows(code, out, indices, updates, spec, how[0])

    def work(self, result: TensorType, x: TensorType, indices: TensorType, updates: TensorType, *rest: Any) -> Work:
        return scattering_work(x, indices, updates, rest[0])

    def summing(self, *use: Any, is_precise: bool) -> Summing | None:
        *as_a_sum, combiner, _, is_unique = use
        return OPS["ScatterAdd"].summing(*as_a_sum, is_precise) if combiner == "Add" and not is_unique else None

    def read(self, site: Site) -> int:
        how = read_scatter(site)
        return site.add(self.name, *_read_operands(site), *how)

    def write(self, out: Emitter, x: Value, indices: Value, updates: Value, spec: str, *how: Any) -> Value:
        ordered = write_reordered(out, updates, einsum.parse(spec)[2], natural_order(spec))
        return write_scatter(out, [x, with_index_vector(out, indices), ordered], index_numbers(spec), *how)

    def example(self, draw: Draw, x: Any) -> Any:
        total = OPS["ScatterAdd"].example(draw, x)
        combiner = draw.random.choice([SET, SET, "Maximum", "Minimum", "Multiply"])
        return draw.make(self.name, *total.args, *total.attrs, combiner, False, False)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        operands, (spec,) = OPS["ScatterAdd"].operands_for(draw, result)
        return operands, (spec, draw.choice([SET, *COMBINERS]), *(draw.choice([False, True]) for _ in range(2)))
