"""The transforms, in the order in which they apply."""

import fnmatch
from collections.abc import Iterable

from egraph_xla.language.library import RESTRUCTURINGS
from egraph_xla.transforms import (
    fission,
    hashes,
    interchange,
    kernels,
    layout,
    lockstep,
    packing,
    recurrences,
    storing,
    tiling,
)
from egraph_xla.transforms.transform import Transform

BEFORE_LOOP_RULES = (
    hashes.HASH_ROUNDS,
    lockstep.SHARED_COUNTERS,
    packing.PACKED_CARRIES,
    recurrences.PARALLEL_SCAN,
    fission.BEFORE_LOOP,
    fission.AFTER_LOOP,
)
# Here come the built-in rules of the ruleset `loops`.
BEFORE_RULES = (
    tiling.PAIRS_IN_BLOCKS,
    tiling.SUM_IN_BLOCKS,
    layout.BATCH_LAST,
)
# And here those of `extracted`.
AFTER_RULES = (
    storing.REPEATED_WORK,
    interchange.LONG_ROWS,
    kernels.NATIVE,
)
TRANSFORMS = (*BEFORE_LOOP_RULES, *BEFORE_RULES, *AFTER_RULES)
NAMES = (RESTRUCTURINGS, *(own.name for own in TRANSFORMS))


def selected(
    disable: Iterable[str],
    enable: Iterable[str],
    on_loops: Iterable[Transform] = (),
    extracted: Iterable[Transform] = (),
) -> list[Transform]:
    """The rules are already selected."""

    def is_named(transform: Transform, patterns: Iterable[str]) -> bool:
        return any(
            fnmatch.fnmatchcase(name, pattern) for name in (transform.name, RESTRUCTURINGS) for pattern in patterns
        )

    first, middle, last = (
        [own for own in transforms if is_named(own, enable) or not is_named(own, disable)]
        for transforms in (BEFORE_LOOP_RULES, BEFORE_RULES, AFTER_RULES)
    )
    # A user's rules see each loop as it was written.
    on_whole_loops = sorted([*first, *on_loops], key=lambda own: not own.is_foreign)
    return [*on_whole_loops, *middle, *extracted, *last]
