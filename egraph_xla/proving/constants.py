"""The value of a splat that may be any."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, float_info, integer_range, is_float, is_inexact, special_values
from egraph_xla.ir.types import Literal, TensorType, plain_number
from egraph_xla.language.terms import Reject, Undecided
from egraph_xla.proving.paths import Integer, Open, Path


def any_number(path: Path, dtype: str) -> Any:
    if not is_inexact(dtype):
        return path.integer(*integer_range(dtype))
    if not is_float(dtype):
        return Element(dtype)
    own = special_values(dtype)
    specials = [0, *(float(word) for word in sorted(own)), *[-math.inf] * ("inf" in own)]
    return path.choose([*specials, Float(path, dtype, 1), Float(path, dtype, -1)])


def settled(value: Any) -> Any:
    """A plain number, if the path leaves only one."""
    if isinstance(value, Integer):
        return value.path.wrap(value.path.resolved(value))
    return plain_number(value.bounds[0]) if isinstance(value, Float) and len(value.codes) == 1 else value


class Element(Open):
    """It can only be made a splat of its own type again."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def literal(self, type: TensorType) -> Literal:
        if type.dtype != self.dtype:
            return super().literal(type)
        return Literal(type, self)  # type: ignore[arg-type]


class Float(Element):
    """Finite, not zero, and of a known sign. A comparison splits the range of bit patterns that it may have."""

    def __init__(self, path: Path, dtype: str, sign: int) -> None:
        super().__init__(dtype)
        self._path, self._sign, self._numpy = path, sign, DTYPES[dtype].numpy
        largest = int(np.array(float_info(dtype).max, self._numpy).view(f"u{self._numpy.itemsize}"))
        self.codes = range(1, largest + 1)[::sign]  # in the order of their values

    def _value(self, code: int) -> float:
        return self._sign * float(np.array(code, f"u{self._numpy.itemsize}").view(self._numpy))

    @property
    def bounds(self) -> tuple[float, float]:
        return self._value(self.codes[0]), self._value(self.codes[-1])

    def _is(self, other: Any, test: Callable[[int], bool]) -> bool:
        """`test` is given the sign of the difference."""
        if isinstance(other, Open) or not isinstance(other, int | float):
            raise Undecided("it compares two constants that may be any")
        if math.isnan(other):
            return False
        low, high = (find(self.codes, other, key=self._value) for find in (bisect.bisect_left, bisect.bisect_right))
        parts = {-1: self.codes[:low], 0: self.codes[low:high], 1: self.codes[high:]}
        side = self._path.choose([side for side, codes in parts.items() if codes])
        self.codes = parts[side]
        return test(side)

    def __lt__(self, other: Any) -> bool:
        return self._is(other, lambda side: side < 0)

    def __le__(self, other: Any) -> bool:
        return self._is(other, lambda side: side <= 0)

    def __gt__(self, other: Any) -> bool:
        return self._is(other, lambda side: side > 0)

    def __ge__(self, other: Any) -> bool:
        return self._is(other, lambda side: side >= 0)

    def __eq__(self, other: Any) -> bool:
        return other is self or self._is(other, lambda side: side == 0)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = Open.__hash__

    def exact_log2(self) -> int:
        low, high = self.bounds
        power = self._path.choose([n for n in range(-1074, 1024) if low <= 2.0**n <= high])
        if self != 2.0**power:
            raise Reject
        return power
