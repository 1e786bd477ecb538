"""Python's garbage collector. Graphs are many long-lived objects and few cycles, which it would keep scanning."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS = 200_000  # between two collections


def collect_seldom() -> None:
    """For a process that is the project's own."""
    gc.set_threshold(_ALLOCATIONS)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """For a while, in the user's. Of threads that overlap, the first sets the threshold and puts the user's back."""
    theirs = gc.get_threshold()[0]
    if is_raised := 0 < theirs < _ALLOCATIONS:
        collect_seldom()
    try:
        yield
    finally:
        if is_raised and gc.get_threshold()[0] == _ALLOCATIONS:
            gc.set_threshold(theirs)
