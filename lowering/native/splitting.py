"""Cuts a large loop nest into parts for threads, and a long reduction into blocks.

Both follow from its shape alone, so the number of threads changes no result.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from egraph_xla.lowering.native.tiling import IN_ORDER, Tiling

_PART = 10_000  # instructions; for fewer, moving the data to another core takes as long
_FEWEST_POINTS = 8192  # the nests around a smaller one run on one thread, and keep its data in their cache
_MOST_PARTS, _PARTS_WITH_BLOCKS = 128, 32
_STREAMS = 24  # rows that a sum goes down at a time, since a processor fetches ahead in no more
_MOST_PARTIALS = 1 << 18  # elements that the parts of a reduction keep apart


class Split(NamedTuple):
    """A reduced axis with blocks has two loops. That over its blocks goes by `~axis`."""

    lengths: dict[int, int]  # of the blocks, by axis
    trips: dict[int, int]  # of the loops around the reduced ones, from the outside in
    shares: dict[int, int]  # into how many pieces the parts cut each of those

    @property
    def blocks(self) -> int:
        return math.prod(self.trips[~axis] for axis in self.lengths)

    @property
    def slots(self) -> tuple[int, ...]:
        """The shape of the partial results. The blocks of one part follow each other, and share a slot."""
        return tuple(self.shares.get(~axis, 1) for axis in self.lengths)


def whole(tiling: Tiling) -> Split:
    return Split({}, {axis: tiling.trips(axis) for axis in tiling.kept}, {})


def choose_split(tiling: Tiling, reduced: Sequence[int], chain: int, block: int) -> Split:
    """With as many blocks as cut each `chain` of terms to the length of a `block`, and give every part some work."""
    parts, kept = int(min(_MOST_PARTS, tiling.instructions // _PART)), whole(tiling).trips
    if parts < 2 or math.prod(tiling.sizes) < _FEWEST_POINTS:
        return whole(tiling)
    for_threads = min(parts // math.prod(kept.values()) // 2, chain // IN_ORDER)
    lengths = _lengths(tiling, reduced if chain > IN_ORDER else (), max(-(-chain // (block or _STREAMS)), for_threads))
    blocks = {~axis: -(-tiling.sizes[axis] // length) for axis, length in lengths.items()}
    shares = _dealt(blocks, min(parts, _MOST_PARTIALS // math.prod(tiling.sizes[axis] for axis in kept)))
    if math.prod(blocks.values()) > math.prod(shares.values()):  # each part reads all its blocks, so few parts are best
        parts = min(parts, max(_PARTS_WITH_BLOCKS, math.prod(shares.values())))
    return Split(lengths, blocks | kept, shares | _dealt(kept, parts // math.prod(shares.values())))


def _lengths(tiling: Tiling, reduced: Sequence[int], blocks: int) -> dict[int, int]:
    lengths = {}
    for axis in reduced:
        if blocks > 1 and (trips := tiling.trips(axis)) > 1:
            most = max(1, trips // blocks)
            # A last block of another length would double the code.
            length = next((own for own in range(most, most // 2, -1) if not trips % own), most)
            lengths[axis], blocks = length * tiling.steps[axis], -(-blocks * length // trips)
    return lengths


def _dealt(trips: Mapping[int, int], parts: int) -> dict[int, int]:
    shares = {}
    for axis, own in trips.items():
        # Few pieces of unequal size would leave a thread waiting.
        count = own if own <= parts else 1 << parts.bit_length() >> 1
        if count > 1:
            shares[axis], parts = count, parts // count
    return shares
