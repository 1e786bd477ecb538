"""Chooses the shape of a loop nest: which axes merge, which lie in the lanes of a vector, and what one trip covers."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from egraph_xla.ir.types import Shape
from egraph_xla.lowering.native.arrays import WIDEST_WINDOW
from egraph_xla.lowering.native.machine import Processor
from egraph_xla.lowering.native.trials import COUNT, READ, WRITE, Access, Trial

_UNROLLED = 256  # instructions; a nest or a tile of no more is written out
_SHORT_AXIS = 4  # a loop of no more trips costs as much as its body
_CHAINS = 4  # of additions that a processor overlaps
# So many terms are added one after another, and so give the same bits whatever their loop is fused with.
IN_ORDER = 16
_SAMPLED_POINTS = 4
_CACHED = 1 << 15  # elements that stay in the second cache while others pass through

Point = tuple[Shape, ...]  # for each axis, the offset of each lane


class Tiling(NamedTuple):
    sizes: Shape  # 1 for an axis that has merged into the next, which then counts on past its end
    lanes: Shape  # the axes that vectors run along
    width: int
    steps: Shape  # the extent of a tile on each axis
    chains: int = 1  # of partial results, for each result of a reduction
    kept: Shape = ()  # the axes that are not reduced, from the outermost loop inwards
    instructions: float = 0  # of the whole nest, roughly

    def trips(self, axis: int) -> int:
        return -(-self.sizes[axis] // self.steps[axis])


@lru_cache(maxsize=1 << 10)
def points(extents: Shape, lanes: Shape, width: int, over: Shape = ()) -> tuple[Point, ...]:
    """The vectors that cover a tile. Those that add to different results follow each other."""
    others = sorted((axis for axis in range(len(extents)) if axis not in lanes), key=lambda axis: axis not in over)
    block = list(itertools.product(*(range(extents[axis]) for axis in lanes)))
    vectors = [list(zip(*block[at : at + width], strict=True)) for at in range(0, len(block), width)]
    found = []
    for place in itertools.product(*(range(extents[axis]) for axis in others)):
        for vector in vectors:
            offsets = dict(zip(lanes, vector, strict=True)) | {
                axis: (at,) for axis, at in zip(others, place, strict=True)
            }
            found.append(tuple(offsets[axis] for axis in range(len(extents))))
    return tuple(found)


def choose_tiling(shape: Shape, over: Collection[int], trial: Trial, processor: Processor) -> Tiling:
    """`over` are the axes that are reduced."""
    sizes, width = _merged(shape, over, trial.accesses), processor.vector_bytes // trial.element_bytes
    work = trial.instructions + trial.accesses.total()
    is_in_order = math.prod(shape[axis] for axis in over) <= IN_ORDER
    allowed = (own for own in _candidates(sizes, width, work) if not is_in_order or set(own.lanes).isdisjoint(over))
    best = min(allowed, key=lambda own: _cost(own, over, trial))
    best = best._replace(kept=_loop_order(best, over, trial.accesses), instructions=_cost(best, over, trial))
    if _vectors(best, sizes) <= max(2, _UNROLLED // work):
        return best._replace(steps=sizes)
    return _grown(best, over, trial.accesses, _UNROLLED // work, processor.registers)


def _loop_order(tiling: Tiling, over: Collection[int], accesses: Collection[Access]) -> Shape:
    """Each trip of a loop reads anew what does not depend on it. So in a product, the smaller factor is read often."""

    def read_anew(axis: int) -> int:
        again = (own for own in accesses if own.kind == READ and not own.strides[axis] and axis not in own.irregular)
        return sum(math.prod(itertools.compress(tiling.sizes, own.strides)) for own in again) if over else 0

    kept = (axis for axis in range(len(tiling.sizes)) if axis not in over)
    return tuple(sorted(kept, key=lambda axis: (max(_CACHED, read_anew(axis)), axis in tiling.lanes)))


def _merged(shape: Shape, over: Collection[int], accesses: Collection[Access]) -> Shape:
    """Two neighbours merge if every access runs through them as through one."""
    sizes = list(shape)
    for outer, inner in itertools.pairwise(axis for axis, size in enumerate(shape) if size > 1):
        is_even = all(own.strides[outer] == own.strides[inner] * shape[inner] for own in accesses)
        is_even &= all((outer in own.irregular) == (inner in own.irregular) for own in accesses)
        if is_even and (outer in over) == (inner in over):
            sizes[outer], sizes[inner] = 1, sizes[outer] * sizes[inner]
    return tuple(sizes)


def _candidates(sizes: Shape, width: int, work: int) -> Iterator[Tiling]:
    axes, ones = [axis for axis, size in enumerate(sizes) if size > 1], (1,) * len(sizes)
    for axis in reversed(axes):
        yield Tiling(sizes, (axis,), width, (*ones[:axis], min(width, sizes[axis]), *ones[axis + 1 :]))
    # Short rows, several at a time.
    for axis in reversed(axes[:-1]):
        if (row := math.prod(sizes[axis + 1 :])) < 2 * width and row % width:
            rows = width // math.gcd(width, row)
            rows = rows if rows * row * work <= 4 * _UNROLLED * width else max(1, width // row)
            steps = (*ones[:axis], min(rows, sizes[axis]), *sizes[axis + 1 :])
            yield Tiling(sizes, tuple(axes[axes.index(axis) :]), width, steps)
    yield Tiling(sizes, (), 1, ones)


def _vectors(tiling: Tiling, extents: Sequence[int]) -> int:
    in_lanes = math.prod(extents[axis] for axis in tiling.lanes)
    return math.prod(extents) // in_lanes * -(-in_lanes // tiling.width)


def _cost(tiling: Tiling, over: Collection[int], trial: Trial) -> float:
    """In instructions, roughly."""
    sample = points(tiling.steps, tiling.lanes, tiling.width)[:_SAMPLED_POINTS]
    vectors = _vectors(tiling, tiling.sizes)
    if tiling.lanes[1:]:
        first = tiling.lanes[0]
        tiles = math.prod(tiling.sizes[: first + 1]) / tiling.steps[first]
        vectors = max(vectors, int(tiles * _vectors(tiling, tiling.steps)))
    results = math.prod(size for axis, size in enumerate(tiling.sizes) if axis not in over)
    total = vectors * trial.instructions + (4.0 * results + 2) * any(axis in over for axis in tiling.lanes)
    for access, count in trial.accesses.items():
        is_once = access.kind == WRITE and over and not any(access.strides[axis] for axis in over)
        runs = vectors * results / math.prod(tiling.sizes) if is_once else vectors
        total += count * runs * sum(_access_cost(access, point, tiling) for point in sample) / len(sample)
    return total


def _access_cost(access: Access, point: Point, tiling: Tiling) -> float:
    places = zip(*([access.strides[axis] * at for at in point[axis]] for axis in tiling.lanes), strict=True)
    offsets = [sum(place) // access.parts for place in places] or [0]
    width, span = len(offsets), max(offsets) - min(offsets) + 1
    if access.kind == COUNT:
        return 0.5
    if access.irregular.intersection(tiling.lanes):
        return 3 * width
    if span == 1 or offsets == list(range(offsets[0], offsets[0] + width)):
        return 1
    if access.kind == READ:
        return 2 * -(-span // tiling.width) if span <= WIDEST_WINDOW * width else 1.5 * width
    return 2 if span == len(set(offsets)) else 2 * width


def _grown(tiling: Tiling, over: Collection[int], accesses: Counter[Access], budget: int, registers: int) -> Tiling:
    """With a tile of up to `budget` vectors."""
    sizes, steps, chains = tiling.sizes, list(tiling.steps), 1
    kept, reduced = ([a for a, size in enumerate(sizes) if size > 1 and (a in over) == side] for side in (False, True))

    def grow(axis: int, factor: int, most: float = math.inf, is_even: bool = True) -> int:
        trips = -(-sizes[axis] // steps[axis])
        factor = max(1, min(factor, trips, int(min(budget, most)) // _vectors(tiling, steps)))
        factor = -(-trips // -(-trips // factor)) if is_even else factor  # as many tiles, of more even size
        steps[axis] = min(sizes[axis], steps[axis] * factor)
        return factor

    if reduced:  # each load then serves several partial results, which fill the registers
        vectors = [own for own in accesses if own.kind == READ and any(own.strides[axis] for axis in tiling.lanes)]
        shared = [a for a in kept if a not in tiling.lanes and any(not own.strides[a] for own in vectors)]
        budget *= 1 + bool(shared)  # most of its instructions are shared too
        for axis in (axis for axis in tiling.lanes[:1] if axis in kept):
            grow(axis, registers // 5 if shared else registers // 2)
        for axis in shared[::-1] if set(tiling.lanes) <= set(kept) else shared[-2:]:
            grow(axis, 6 if tiling.lanes[:1] and tiling.lanes[0] in kept else 3, registers * 3 // 4)
        in_flight = _vectors(tiling, steps)
        chains = (
            grow(reduced[-1], _CHAINS // in_flight)
            if sizes[reduced[-1]] >= IN_ORDER * _CHAINS * steps[reduced[-1]]
            else 1
        )
    else:  # a transpose then reads whole lines of the cache, and turns them in registers
        across = (
            own for own in accesses if own.kind == READ and any(own.strides[a] > tiling.width for a in tiling.lanes)
        )
        for axis in {a for own in across for a in kept if own.strides[a] == 1 and a not in tiling.lanes}:
            grow(axis, 1 << min(2 * tiling.width, budget, sizes[axis]).bit_length() >> 1, is_even=False)
    for axis in (*reversed(reduced), *reversed(kept)):
        is_held = axis in kept and any(steps[own] < sizes[own] for own in reduced)  # in registers, through a loop
        most = min(budget, registers * 3 // 4) if is_held else budget
        if (trips := -(-sizes[axis] // steps[axis])) <= _SHORT_AXIS and trips * _vectors(tiling, steps) <= most:
            steps[axis] = sizes[axis]
    for axis in tiling.lanes[:1] if not reduced else ():
        grow(axis, 2, budget // 4)
    return tiling._replace(steps=tuple(steps), chains=chains)
