"""Bounds on what is read, well above real use, and the division of a time limit."""

import time

MAX_INPUT_BYTES = 4 << 30  # after decompression too
MAX_NESTING = 200  # of brackets in text, and of calls and regions
MAX_OPS = 2_000_000  # once calls are inlined


def part_way(deadline: float, share: float) -> float:
    """When `share` of the time that is left will have passed. The monotonic clock is the same in every process."""
    now = time.monotonic()
    return now + share * (deadline - now)
