"""Bounds on what is read, well above real use, and the division of a time limit."""

import io
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_INPUT_BYTES = 4 << 30  # of a program, after decompression too
MAX_ARGUMENT_BYTES = 16 << 30  # of a file of inputs, after decompression too
MAX_TIMINGS_BYTES = 64 << 20
MAX_LOCK_BYTES = 256 << 20  # and of a report
MAX_RULE_BYTES = 4 << 20
MAX_COSTS_BYTES = 1 << 20
MAX_NESTING = 200  # of brackets in text, and of calls and regions
MAX_OPS = 2_000_000  # once calls are inlined

_CHUNK = 1 << 24


class TooLarge(OSError):
    """Its `strerror` names the limit, so it is reported like any other file that cannot be read."""

    def __init__(self, limit: int) -> None:
        size = f"{limit / 2**30:g} GiB" if limit >= 1 << 30 else f"{limit / 2**20:g} MiB"
        super().__init__(None, f"larger than the limit of {size}")


def chunks(stream: Any, limit: int) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(_CHUNK):
        size += len(chunk)
        if size > limit:
            raise TooLarge(limit)
        yield chunk


def read_stream(stream: Any, limit: int) -> bytes:
    whole = io.BytesIO()
    whole.writelines(chunks(stream, limit))
    return whole.getvalue()


def read_file(path: Path, limit: int) -> bytes:
    if path.stat().st_size > limit:
        raise TooLarge(limit)
    with path.open("rb") as stream:  # a pipe or a device has no size
        return read_stream(stream, limit)


def part_way(deadline: float, share: float) -> float:
    """When `share` of the time that is left will have passed. The monotonic clock is the same in every process."""
    now = time.monotonic()
    return now + share * (deadline - now)
