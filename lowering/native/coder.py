"""What an op's record is handed in order to write its native form."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from egraph_xla.ir.dtypes import DTYPES, integer_range, real_part
from egraph_xla.ir.types import Literal, Number, Shape, TensorType
from egraph_xla.lowering.native import functions
from egraph_xla.lowering.native.arrays import Computed, Stored, Table, Variable
from egraph_xla.lowering.native.builder import Builder
from egraph_xla.lowering.native.indices import At, Index
from egraph_xla.lowering.native.lanes import Lanes, Value, of_parts, packed
from egraph_xla.lowering.native.machine import Processor
from egraph_xla.lowering.native.nests import Body, Fold, Nest, Place
from egraph_xla.lowering.native.pairs import Pair
from egraph_xla.lowering.native.trials import COUNT
from egraph_xla.ops.accumulators import Accumulator
from egraph_xla.ops.kernels import Forms


class Coder:
    """See `ops.services.Coder` for what each method does."""

    def __init__(self, builder: Builder, processor: Processor, forms: Forms, has_team: bool = True) -> None:
        self._builder, self._processor, self._forms = builder, processor, forms
        self._width, self._tables = 1, dict[Literal, Table]()
        self._waiting: tuple[list[Body], list[Fold]] | None = None
        self._has_team = has_team

    def alone(self) -> "Coder":
        """For code that runs in a thread already."""
        return Coder(self._builder, self._processor, self._forms, has_team=False)

    def constant(self, value: Number, dtype: str) -> Value:
        if DTYPES[dtype].kind == "complex":
            return Pair(*(Lanes.constant(self._builder, own, real_part(dtype)) for own in (value.real, value.imag)))
        return Lanes.constant(self._builder, value, dtype)

    def table(self, literal: Literal) -> Table:
        if literal not in self._tables:
            self._tables[literal] = Table(self._builder, literal)
        return self._tables[literal]

    def computed(self, type: TensorType, element: Callable[[Place], Value]) -> Computed:
        return Computed(self._builder, type, element)

    def array(self, type: TensorType) -> Stored:
        return Stored(self._builder, type)

    def variable(self, start: Value, width: int = 0) -> Variable:
        return Variable(self._builder, start, max(start.width, width or self._width), self._builder.block)

    def function(self, op: str, *operands: Lanes) -> Lanes:
        return functions.apply(self, op, operands, self._forms)

    def number(self, index: Index | int, dtype: str) -> Lanes:
        index = Index.of(index)
        if trial := self._builder.trial:
            trial.note(COUNT, index)
        carrier = "s32" if index.bounds[1] < 1 << 31 and dtype not in ("s64", "u64") else "s64"
        if not index.terms and DTYPES[dtype].kind != "complex":
            return Lanes.constant(self._builder, index.offsets, dtype)
        found: Lanes = index.value(self._builder, carrier).convert(dtype)
        return found

    def position(self, value: Lanes, last: int) -> Index:
        last = min(last, integer_range(value.dtype)[1])
        if value.known is not None:
            return Index.between(Lanes.constant(self._builder, value.known.clip(0, last), "s64"), 0, last)
        return Index.between((value.maximum(0) if value.kind == "signed" else value).minimum(last), 0, last)

    def is_within(self, value: Lanes, last: int) -> Lanes:
        last = min(last, integer_range(value.dtype)[1])
        if value.known is not None:
            return Lanes.constant(self._builder, (value.known >= 0) & (value.known <= last), "pred")
        return value.bitcast(f"u{value.bits}") <= last

    def split(
        self, at: At, axis: int, seam: int, below: Callable[[Place], Value], above: Callable[[Place], Value]
    ) -> Any:
        place = tuple(map(Index.of, at))
        index, trial = place[axis], self._builder.trial
        (least, most), (low, high) = index.bounds, index.reach
        if trial:
            trial.note(COUNT, index)
        if most < seam or least >= seam:
            return (below if most < seam else above)(place)
        if trial and trial.cut(index, seam):
            below(place)
            return above(place)
        if all(offset + high < seam or offset + low >= seam for offset in index.offsets):
            return _by_lanes(place, [offset + high < seam for offset in index.offsets], below, above)
        number = self.number(index, "s32" if max(-least, most) < 1 << 31 else "s64")

        def clamped(value: Lanes, first: int, last: int) -> Place:
            own = Index.between(value - first, 0, last - first) + first
            return (*place[:axis], own, *place[axis + 1 :])

        sides = clamped(number.minimum(seam - 1), least, seam - 1), clamped(number.maximum(seam), seam, most)
        return (number < seam).select(below(sides[0]), above(sides[1]))

    def when(self, condition: Lanes, then: Callable[[], None]) -> None:
        if condition.known is None:
            self._builder.switch(condition.convert("s32").text, [lambda: None, then])
        elif condition.known[0]:
            then()

    def steps(self, start: Index | int, stop: Index | int, is_unrolled: bool) -> Iterator[Index | int]:
        first, last = Index.of(start), Index.of(stop) - 1
        if not (first.terms or last.terms) and (is_unrolled or last.offsets[0] <= first.offsets[0]):
            yield from range(first.offsets[0], last.offsets[0] + 1)
        elif first.bounds[0] <= last.bounds[1]:
            low, high = (own.value(self._builder).text for own in (first, last + 1))
            with self._builder.counted_loop(low, high, is_fenced=True) as counter:
                yield Index.between(Lanes(self._builder, counter, "s64", 1), first.bounds[0], last.bounds[1])

    def each(self, shape: Shape, body: Body, is_closed: bool = False) -> None:
        def with_width(at: Place) -> Callable[[], None] | None:
            self._width = max([index.width for index in at], default=1)
            return body(at)

        if self._waiting:
            self._waiting[0].append(with_width)
        else:
            self._write(Nest(self._builder, shape, (), [with_width], []), is_closed)

    def fill(self, out: Stored, source: Any, is_closed: bool = False) -> None:
        self.each(out.shape, lambda at: out.stage(at, source[at]), is_closed)

    def fold(
        self,
        out: Stored,
        shape: Shape,
        over: Shape,
        term: Callable[[Place], Any],
        accumulator: Callable[[int], Accumulator],
        is_closed: bool = False,
    ) -> None:
        if not math.prod(shape):
            empty = accumulator(0)
            self.each(out.shape, lambda at: out.__setitem__(at, empty.result(empty.start)))
        elif self._waiting:
            self._waiting[1].append(Fold(out, term, accumulator))
        else:
            self._write(Nest(self._builder, shape, over, [], [Fold(out, term, accumulator)]), is_closed)

    @contextlib.contextmanager
    def one_nest(self, shape: Shape, over: Shape) -> Iterator[None]:
        """The calls of `each` and `fold` within it, which all have this shape, share their loops."""
        waiting = self._waiting = [], []
        yield
        self._waiting = None
        self._write(Nest(self._builder, shape, over, *waiting), is_closed=True)

    def _write(self, nest: Nest, is_closed: bool) -> None:
        nest.write(self._processor, is_closed and self._has_team)
        self._width = 1


def _by_lanes(at: Place, is_below: Sequence[bool], *sides: Callable[[Place], Value]) -> Value:
    """Each side computes only its own lanes."""
    picks: dict[int, tuple[Value, int]] = {}
    for side, wanted in zip(sides, (True, False), strict=True):
        lanes = [lane for lane, own in enumerate(is_below) if own == wanted]
        value = side(tuple(index.restricted(lanes) for index in at))
        picks |= {lane: (value, place) for place, lane in enumerate(lanes)}
    ordered = [picks[lane] for lane in range(len(is_below))]
    return of_parts([packed([(own.parts[part], lane) for own, lane in ordered]) for part in range(len(value.parts))])
