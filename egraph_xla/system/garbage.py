"""Python's garbage collector, in the processes that are the project's own."""

import gc


def collect_seldom() -> None:
    """Graphs are many long-lived objects and few cycles, so by default a tenth of the time goes into scanning them."""
    gc.set_threshold(200_000)
