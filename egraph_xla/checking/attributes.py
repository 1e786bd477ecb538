"""Other attributes under which an op takes and gives the same types. A guard on shapes cannot tell those apart."""

import contextlib
import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any

from egraph_xla.ir.types import Literal, TensorType
from egraph_xla.ops import ShapeError, infer

Attrs = tuple[Any, ...]
Path = tuple[int, ...]

_STEPS, _COMPENSATIONS = (1, -1), (-3, -2, -1, 1, 2, 3, 4)
_MOST_NUMBERS = 16


@cache
def lookalikes(op: str, operands: tuple[TensorType, ...], attrs: Attrs) -> list[Attrs]:
    """With one number moved by a step, and if need be a second one to make up for it, as padding does for a stride."""
    result, found = infer(op, operands, attrs), list[Attrs]()

    def fits(other: Attrs) -> bool:
        with contextlib.suppress(ShapeError):
            return infer.__wrapped__(op, operands, other) == result
        return False

    paths = list(itertools.islice(_numbers(attrs), _MOST_NUMBERS))
    for first, step in itertools.product(paths, _STEPS):
        moved = _moved(attrs, first, step)
        pairs = (_moved(moved, second, amount) for second in paths if second != first for amount in _COMPENSATIONS)
        found += [moved] if fits(moved) else filter(fits, pairs)
    return list(dict.fromkeys(found))


def _numbers(value: Any) -> Iterator[Path]:
    if type(value) is int:
        yield ()
    elif isinstance(value, tuple) and not isinstance(value, Literal):
        yield from ((at, *path) for at, item in enumerate(value) for path in _numbers(item))


def _moved(value: Any, path: Path, amount: int) -> Any:
    if not path:
        return value + amount
    return (*value[: path[0]], _moved(value[path[0]], path[1:], amount), *value[path[0] + 1 :])
