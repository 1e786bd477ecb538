"""The blocks of memory that a kernel works in, and where each of them lies."""

from collections.abc import Iterable
from dataclasses import dataclass, field

_LINE = 64  # bytes of the cache
# LLVM keeps what it can of the stack in registers. A thread of XLA's may have little of it.
_LARGEST_ON_THE_STACK, _STACK_BYTES = 512, 1 << 15


@dataclass(eq=False)
class Buffer:
    name: str
    size: int  # in bytes
    address: str = ""  # the instruction that gives it, unless it is a temporary
    born: int = 0  # by the builder's clock
    dies: int = 0
    functions: set[str] = field(default_factory=set)  # that use it


def in_lines(size: int) -> int:
    """Rounded up to an odd number of them, so that equal arrays do not meet in the same sets of the cache."""
    return (-(-size // _LINE) | 1) * _LINE


def place_temporaries(buffers: Iterable[Buffer]) -> int:
    """Gives each an address, and returns the size of the scratch memory. Those that are never live together share."""
    stack, scratch, live = 0, 0, list[tuple[int, int, Buffer]]()
    for buffer in sorted((own for own in buffers if not own.address), key=lambda own: own.born):
        if len(buffer.functions) == 1 and buffer.size <= min(_LARGEST_ON_THE_STACK, _STACK_BYTES - stack):
            stack += buffer.size
            buffer.address = f"alloca [{buffer.size} x i8], align 16"
            continue
        live = sorted((own for own in live if own[2].dies >= buffer.born), key=lambda own: own[0])
        start, size = 0, in_lines(buffer.size)
        for taken, end, _ in live:
            if start + size <= taken:
                break
            start = end
        live.append((start, start + size, buffer))
        scratch = max(scratch, start + size)
        buffer.address = f"getelementptr i8, ptr %scratch, i64 {start}"
    return scratch
