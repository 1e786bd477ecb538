"""Complex numbers in registers, as a pair of real ones."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES

if TYPE_CHECKING:
    from egraph_xla.lowering.native.lanes import Lanes


class Pair:
    def __init__(self, real: Lanes, imag: Lanes) -> None:
        self.real, self.imag = self.parts = real, imag
        self.dtype, self.kind, self.width = f"c{2 * real.bits}", "complex", max(real.width, imag.width)

    def like(self, value: Any) -> Pair:
        return value if isinstance(value, Pair) else Pair(self.real.like(value.real), self.real.like(value.imag))

    def zipped(self, function: Callable[..., Lanes], *values: Any) -> Pair:
        return Pair(*map(function, *(self.like(own).parts for own in values)))

    def __add__(self, other: Any) -> Pair:
        return self.zipped(operator.add, self, other)

    def __sub__(self, other: Any) -> Pair:
        return self.zipped(operator.sub, self, other)

    def __neg__(self) -> Pair:
        return Pair(-self.real, -self.imag)

    def __mul__(self, other: Pair) -> Pair:
        (a, b), (c, d) = self.parts, other.parts
        return Pair(a * c - b * d, a * d + b * c)

    def multiply_add(self, y: Pair, z: Pair) -> Pair:
        (a, b), (c, d) = self.parts, y.parts
        return Pair(a.multiply_add(c, (-b).multiply_add(d, z.real)), a.multiply_add(d, b.multiply_add(c, z.imag)))

    def __truediv__(self, other: Pair) -> Pair:
        """By Smith's method, which squares nothing. Where that gives NaN, the limits are those of C."""
        (a, b), (c, d) = self.parts, other.parts
        is_steep = abs(c) < abs(d)
        (a, b), (c, d) = (is_steep.select(Pair(y, -x), Pair(x, y)).parts for x, y in ((a, b), (c, d)))
        ratio = d / c
        scale = c + d * ratio
        found = Pair((a + b * ratio) / scale, (b - a * ratio) / scale)
        quotient: Pair = (found.real.is_nan() & found.imag.is_nan()).select(
            _limit_of_quotient(self, other, found), found
        )
        return quotient

    def __abs__(self) -> Lanes:
        a, b = (abs(own.convert("f64")) for own in self.parts)
        if self.dtype == "c128":  # scaled, so that the squares stay in range
            scale = (a + b > 2.0**500).select(2.0**-600, (a + b < 2.0**-500).select(2.0**600, a.like(1)))
            size = _length(a * scale, b * scale) / scale
        else:
            size = _length(a, b)
        found: Lanes = (a.equals(np.inf) | b.equals(np.inf)).select(np.inf, size).convert(self.real.dtype)
        return found

    def compare(self, direction: str, other: Any) -> Lanes:
        real, imag = (x.compare(direction, y) for x, y in zip(self.parts, self.like(other).parts, strict=True))
        return real & imag if direction == "EQ" else real | imag

    def is_nan(self) -> Lanes:
        return self.compare("NE", self)

    def convert(self, dtype: str) -> Any:
        if DTYPES[dtype].kind != "complex":
            return self.real.convert(dtype)
        return Pair(*(own.convert(f"f{DTYPES[dtype].bits // 2}") for own in self.parts))

    def widened(self) -> Pair:
        return self


def _length(a: Lanes, b: Lanes) -> Lanes:
    return (a * a + b * b).intrinsic("sqrt")


def _limit_of_quotient(top: Pair, bottom: Pair, otherwise: Pair) -> Any:
    def is_finite(x: Pair) -> Lanes:
        return (abs(x.real) < np.inf) & (abs(x.imag) < np.inf)

    def is_infinite(x: Pair) -> Lanes:
        return abs(x.real).equals(np.inf) | abs(x.imag).equals(np.inf)

    def direction(x: Pair) -> Pair:
        return Pair(*(abs(own).equals(np.inf).convert(own.dtype).intrinsic("copysign", own) for own in x.parts))

    def scaled(x: Pair, factor: Any) -> Pair:
        return Pair(x.real * factor, x.imag * factor)

    conjugate, infinity = Pair(bottom.real, -bottom.imag), bottom.real.like(np.inf).intrinsic("copysign", bottom.real)
    limit = (is_infinite(bottom) & is_finite(top)).select(scaled(top * direction(conjugate), 0), otherwise)
    limit = (is_infinite(top) & is_finite(bottom)).select(scaled(direction(top) * conjugate, np.inf), limit)
    return bottom.compare("EQ", 0).select(scaled(top, infinity), limit)
