"""Writes one loop nest, which may fill several arrays and take several reductions in the same pass."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from egraph_xla.ir.types import Shape
from egraph_xla.lowering.native.arrays import Variable
from egraph_xla.lowering.native.builder import Builder
from egraph_xla.lowering.native.indices import Index
from egraph_xla.lowering.native.lanes import Lanes, of_parts, packed
from egraph_xla.lowering.native.machine import Processor
from egraph_xla.lowering.native.partials import Partials
from egraph_xla.lowering.native.splitting import Split, choose_split, whole
from egraph_xla.lowering.native.tiling import Point, Tiling, choose_tiling, points
from egraph_xla.lowering.native.trials import Trial
from egraph_xla.ops.accumulators import Accumulator, State
from egraph_xla.ops.services import Elements

Place = tuple[Index, ...]
Body = Callable[[Place], Callable[[], None] | None]  # may return its stores, which then wait for the other bodies
_Tile = dict[int, tuple[Index, int]]  # for each axis, where it starts and its extent
_Results = tuple[Shape, ...]  # for each lane, which result of the tile it belongs to


class _Run(NamedTuple):
    """Of equal tiles along an axis."""

    start: int
    trips: int
    extent: int


class Fold(NamedTuple):
    out: Elements
    term: Callable[[Place], Any]
    accumulator: Callable[[int], Accumulator]  # given how many terms follow each other in one partial result


class Nest:
    """The reduced axes, `over`, are the inner loops, so a partial result never leaves its register."""

    def __init__(
        self, builder: Builder, shape: Shape, over: Shape, bodies: Sequence[Body], folds: Sequence[Fold]
    ) -> None:
        self._builder, self._shape, self._over, self._bodies, self._folds = builder, shape, over, bodies, folds
        self._kept = tuple(axis for axis in range(len(shape)) if axis not in over)
        self._tiling, self._seams = Tiling(shape, (), 1, shape, kept=self._kept), dict[int, set[int]]()
        self._block = min((fold.accumulator(1).block for fold in folds), default=0)
        terms = math.prod(shape[axis] for axis in over)
        self._accumulators = [fold.accumulator(min(terms, self._block or terms)) for fold in folds]
        self._split = Split({}, {}, {})
        self._pieces: dict[int, Lanes] = {}  # for each loop that the parts share, which piece this one has
        self._partials: list[Partials] = []

    def write(self, processor: Processor, is_closed: bool = False) -> None:
        """If it `is_closed`, it uses no register from before it, and so may run in other threads."""
        if not math.prod(self._shape):
            return
        if math.prod(self._shape) > 1:
            self._choose_tiling(processor)
        tiling, self._split = self._tiling, whole(self._tiling)
        in_lanes = math.prod(tiling.steps[axis] for axis in tiling.lanes if axis in self._over)
        chain = math.prod(tiling.sizes[axis] for axis in self._over) // (tiling.chains * min(tiling.width, in_lanes))
        if is_closed:
            unbroken = [own for own in self._reduced if own not in self._seams]
            self._split = choose_split(tiling, unbroken, chain, self._block)
        for axis, length in self._split.lengths.items() if self._block else ():
            chain = chain * length // tiling.sizes[axis]
        self._accumulators = [fold.accumulator(chain) for fold in self._folds]
        if self._split.lengths:
            self._run_in_blocks(chain, processor)
        else:
            self._run()

    def _run_in_blocks(self, chain: int, processor: Processor) -> None:
        builder, slots = self._builder, self._split.slots
        shape = (*slots, *(self._shape[axis] for axis in self._kept))
        in_turn = -(-self._split.blocks // math.prod(slots))
        self._partials = [Partials(builder, shape, fold.accumulator, chain, in_turn) for fold in self._folds]
        if in_turn > 1:
            Nest(builder, shape, (), [own.clear for own in self._partials], []).write(processor, is_closed=True)
        self._run()
        merges = [Fold(fold.out, own.state, own.merging) for fold, own in zip(self._folds, self._partials, strict=True)]
        Nest(builder, shape, tuple(range(len(slots))), [], merges).write(processor, is_closed=True)

    def _choose_tiling(self, processor: Processor) -> None:
        trial = Trial(self._builder, self._shape, self._try)
        held = sum(part.bits for own in self._accumulators for value in own.start for part in value.parts)
        processor = processor._replace(registers=processor.registers // max(1, held // 8 // trial.element_bytes))
        self._tiling, self._seams = choose_tiling(self._shape, self._over, trial, processor), trial.seams

    @property
    def _reduced(self) -> list[int]:
        """From the outermost loop inwards."""
        return sorted(self._over, key=self._tiling.lanes.__contains__)

    def _run(self) -> None:
        _, trips, shares = self._split
        if not shares:
            return self._walk(list(trips), {}, self._finish_tile)
        with self._builder.in_threads(math.prod(shares.values())) as register:
            part = Lanes(self._builder, register, "u64", 1)
            for axis, count in reversed(shares.items()):
                self._pieces[axis], part = part % count, part / count
            return self._walk(list(trips), {}, self._finish_tile)

    def _try(self, at: Place) -> None:
        for body in self._bodies:
            body(at)
        for fold, own in zip(self._folds, self._accumulators, strict=True):
            fold.out[[at[axis] for axis in self._kept]] = own.result(own.add(own.start, fold.term(at)))

    def _walk(self, axes: Sequence[int], tile: _Tile, then: Callable[[_Tile], None]) -> None:
        if not axes:
            return then(tile)
        axis, sizes = axes[0], self._tiling.sizes
        step = self._split.lengths[~axis] if axis < 0 else self._tiling.steps[axis]
        first, size = tile.get(~axis, (Index.of(0), sizes[max(axis, ~axis)]))  # within its block, if it has one
        seams = sorted(seam for seam in self._seams.get(axis, ()) if 0 < seam < size) if step < size else []
        runs = list(_runs([0, *seams, size], step))
        before, total = 0, sum(run.trips for run in runs)
        for start, trips, extent in runs:
            with self._repeated(axis, trips, before, total) as trip:
                self._walk(axes[1:], tile | {axis: (first + trip * step + start, extent)}, then)
            before += trips
        return None

    @contextlib.contextmanager
    def _repeated(self, axis: int, trips: int, before: int, total: int) -> Iterator[Index]:
        """Those of the trips that fall to this part. The axis has `total` trips, and `before` of them come earlier."""
        builder, ends = self._builder, ["0", str(trips)]
        if axis in self._pieces:
            bounds = ((self._pieces[axis] + own) * total / self._split.shares[axis] for own in range(2))
            ends = [(own.maximum(before) - before).minimum(trips).text for own in bounds]
        elif trips == 1:
            yield Index.of(0)
            return
        with builder.counted_loop(ends[0], ends[1], is_fenced=trips == 1) as counter:
            yield Index.between(Lanes(builder, counter, "s64", 1), 0, trips - 1)

    def _finish_tile(self, kept: _Tile) -> None:
        """All terms of the results in one tile."""
        block, tiling = self._builder.block, self._tiling
        partials: dict[tuple[_Results, int], list[list[Variable]]] = {}

        def add_terms(tile: _Tile) -> None:
            met: Counter[_Results] = Counter()
            extents = tuple(tile[axis][1] for axis in range(len(self._shape)))
            for point in points(extents, tiling.lanes, tiling.width, self._over):
                at = tuple(_moved(tile[axis][0], offsets) for axis, offsets in enumerate(point))
                stores = [body(at) for body in self._bodies]
                if self._folds:
                    met[results := self._results_of(point)] += 1
                    if (key := (results, met[results] % tiling.chains)) not in partials:
                        starts = (own.start for own in self._accumulators)
                        partials[key] = [
                            [Variable(self._builder, x, len(results), block) for x in own] for own in starts
                        ]
                    self._add(at, partials[key])
                for store in filter(None, stores):
                    store()

        self._walk(self._reduced, kept, add_terms)
        for number, (fold, accumulator) in enumerate(zip(self._folds, self._accumulators, strict=True)):
            states: dict[_Results, State] = {}
            for (results, _), variables in partials.items():
                state = tuple(own.get() for own in variables[number])
                states[results] = accumulator.merge(states[results], state) if results in states else state
            for results, state in _across_lanes(states, accumulator, tiling.width).items():
                columns = zip(self._kept, zip(*results, strict=True), strict=True)
                place = [_moved(kept[axis][0], offsets) for axis, offsets in columns]
                if self._partials:
                    self._partials[number].add([*self._slot(), *place], state)
                else:
                    fold.out[place] = accumulator.result(state)

    def _slot(self) -> list[Index]:
        zero, counts = Lanes.constant(self._builder, 0, "u64"), zip(self._split.lengths, self._split.slots, strict=True)
        return [Index.between(self._pieces.get(~axis, zero), 0, count - 1) for axis, count in counts]

    def _results_of(self, point: Point) -> _Results:
        width = max(map(len, point), default=1)
        return tuple(tuple(point[axis][lane % len(point[axis])] for axis in self._kept) for lane in range(width))

    def _add(self, at: Place, partials: list[list[Variable]]) -> None:
        for fold, accumulator, variables in zip(self._folds, self._accumulators, partials, strict=True):
            state = accumulator.add(tuple(own.get() for own in variables), fold.term(at))
            for variable, value in zip(variables, state, strict=True):
                variable.set(value)


def _runs(cuts: Sequence[int], step: int) -> Iterator[_Run]:
    for start, stop in itertools.pairwise(cuts):
        trips, left = divmod(stop - start, step)
        yield from (own for own in (_Run(start, trips, step), _Run(stop - left, 1, left)) if own.trips and own.extent)


def _moved(start: Index, offsets: Shape) -> Index:
    return start + Index((), offsets)


def _across_lanes(states: dict[_Results, State], accumulator: Accumulator, width: int) -> dict[_Results, State]:
    """With each result in one lane alone. The lanes of a result merge in a tree, for all results at once."""
    pieces: dict[Shape, list[tuple[State, int]]] = defaultdict(list)
    for results, state in states.items():
        for lane, result in enumerate(results):
            pieces[result].append((state, lane))
    if all(len(own) == 1 for own in pieces.values()):
        return states
    while pairs := [(own, at) for own in pieces.values() for at in range(len(own) // 2)]:
        for chunk in (pairs[at : at + width] for at in range(0, len(pairs), width)):
            halves = [own[at] for own, at in chunk], [own[at - len(own) // 2] for own, at in chunk]
            merged = accumulator.merge(*map(_gathered, halves))
            for lane, (own, at) in enumerate(chunk):
                own[at] = merged, lane
        for own in pieces.values():
            del own[len(own) - len(own) // 2 :]
    ordered = sorted(pieces)
    chunks = (tuple(ordered[at : at + width]) for at in range(0, len(ordered), width))
    return {chunk: _gathered([pieces[result][0] for result in chunk]) for chunk in chunks}


def _gathered(picks: Sequence[tuple[State, int]]) -> State:
    def field(at: int, part: int) -> Lanes:
        return packed([(state[at].parts[part], lane) for state, lane in picks])

    return tuple(of_parts([field(at, part) for part in range(len(own.parts))]) for at, own in enumerate(picks[0][0]))
