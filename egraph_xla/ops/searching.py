"""The search of a table by bisection."""

from typing import Any

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Array, Literal, TensorType
from egraph_xla.ops.gathers import indexed_axis
from egraph_xla.ops.record import OPS, Op, Trait, define, require
from egraph_xla.ops.services import At, Choices, Coder, Draw, Elements, Emitter, Site, Unmodelled, Use, Value
from egraph_xla.ops.sorting import sort_key, write_comparison
from egraph_xla.ops.values import widened
from egraph_xla.ops.work import Work


@define
class SearchSorted(Op):
    """The s32 place in `table` of each query, by bisection in the order of `Sort`, so also if the table is not sorted.
    `spec` is that of a `Gather`. `direction` is LE for the place before equal elements, and LT for that after."""

    signature, traits, frequency = "table queries : spec direction", Trait.KERNEL | Trait.LIBRARY, 0.1

    def type(self, table: TensorType, queries: TensorType, spec: str, direction: str) -> TensorType:
        places = TensorType("s32", queries.shape)
        require(OPS["Gather"].type(table, places, spec) == queries, "the queries do not fit")
        require(einsum.parse(spec)[1] == einsum.parse(spec)[2] and direction in ("LE", "LT"), "no such search")
        require(DTYPES[table.dtype].kind != "complex", "complex numbers have no order")
        return places

    def value(self, table: Array, queries: Array, spec: str, direction: str) -> Array:
        count, keys = table.shape[indexed_axis(spec)], widened(queries)
        low, high = np.zeros(keys.shape, int), np.full(keys.shape, count)
        for _ in range(count.bit_length()):
            middle = (low + high) // 2
            met = widened(np.asarray(OPS["Gather"].value(table, middle, spec)))
            is_before = (met != met) | (keys <= met) if direction == "LE" else (keys == keys) & ~(met <= keys)
            low, high = np.where(is_before, low, middle), np.where(is_before, middle, high)
        return high

    def compute(
        self, code: Coder, out: Elements, table: Elements, queries: Elements, spec: str, direction: str
    ) -> None:
        count, (operand, labels, _) = table.shape[indexed_axis(spec)], einsum.parse(spec)

        def search(at: At) -> None:
            key, place = sort_key(queries[at]), dict(zip(labels, at, strict=True))
            low, high = (code.variable(code.constant(own, "s32")) for own in (0, count))
            for _ in code.steps(0, count.bit_length(), is_unrolled=False):
                middle = low.get() + (high.get() - low.get() >> 1)
                met = table[[place.get(label, code.position(middle, count - 1)) for label in operand]]
                is_before = key.compare(direction, sort_key(met))
                low.set(is_before.select(low.get(), middle))
                high.set(is_before.select(middle, high.get()))
            out[at] = high.get()

        code.each(queries.shape, search, is_closed=True)

    def work(self, result: TensorType, table: TensorType, queries: TensorType, spec: str, direction: str) -> Work:
        steps = table.shape[indexed_axis(spec)].bit_length()
        return {"launch": 4 * steps, "looked_up": 2 * steps * result.size, "memory_bytes": 3 * steps * result.nbytes}

    def read(self, site: Site) -> int:
        raise Unmodelled  # it is a loop, which `readers/bisection.py` recognises

    def write(self, out: Emitter, table: Value, queries: Value, spec: str, direction: str) -> Value:
        count, places = out.type_of(table).shape[indexed_axis(spec)], TensorType("u32", out.type.shape)

        def splat(value: int) -> Value:
            return out.emit("Constant", [], Literal.splat(value, places))

        def halve(_: Value, low: Value, high: Value) -> list[Value]:
            middle = out.emit("Add", [low, out.emit("Divide", [out.emit("Subtract", [high, low]), splat(2)])])
            is_before = write_comparison(out, queries, out.emit("Gather", [table, middle], spec), direction)
            return [out.emit("Select", [is_before, low, middle]), out.emit("Select", [is_before, middle, high])]

        _, high = out.loop(out.scalar(count.bit_length(), "s32"), [splat(0), splat(count)], halve)
        return out.emit("Convert", [high], "s32")

    def example(self, draw: Draw, x: Any) -> Any:
        table, own = draw.operand(x.type.with_shape([draw.size()])), range(x.type.rank)
        return draw.make(self.name, table, x, einsum.spec_of([-1], own, own), draw.random.choice(["LE", "LT"]))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        dtype, own, sizes = draw.element_type(list(DTYPES)), range(result.rank), (*result.shape, draw.size())
        labels = (*draw.arrangement(own), result.rank)
        labels = draw.arrangement(labels, len(labels))
        table, queries = TensorType(dtype, tuple(sizes[at] for at in labels)), TensorType(dtype, result.shape)
        return [table, queries], (einsum.spec_of(labels, own, own), draw.choice(["LE", "LT"]))
