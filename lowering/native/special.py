"""Error and gamma functions, cube roots and remainders, in registers."""

import json
import math
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import float_info
from egraph_xla.lowering.native import exponentials
from egraph_xla.lowering.native.exponentials import polynomial
from egraph_xla.lowering.native.lanes import Lanes
from egraph_xla.ops.services import Coder

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even numbers
_DIGAMMA_ROOT = 1.4616321449683622, 9.549995429965697e-17  # in two pieces
STIRLING_FROM = 10  # from there on, those give all the digits of an f64
ERF_UP_TO, ERFC_UP_TO, ERFC_MIDDLE, LGAMMA_SLOPE = 0.75, 28, 3, 7 / 16  # for the fits


@cache
def _fitted(name: str, dtype: str) -> Any:
    """By `experiments/fit_functions.py`, which says what each means."""
    return json.loads(resources.files(__package__).joinpath("fitted.json").read_text())[name][dtype]


def _rarely(code: Coder, is_rare: Lanes, slow: Callable[[], Lanes], usual: Lanes) -> Any:
    """`slow` runs only for a vector in which a lane needs it."""
    found = code.variable(usual, usual.width)
    code.when(is_rare.any(), lambda: found.set(is_rare.select(slow(), usual)))
    return found.get()


def remainder(code: Coder, x: Lanes, y: Lanes) -> Any:
    """One fused step gives it exactly, unless the quotient is huge or the result could be subnormal."""
    if x.kind != "float":
        return x % y
    top, bottom = (abs(own).convert("f64") for own in (x, y))
    quotient = (top / bottom).intrinsic("floor")
    rest = (-quotient).intrinsic("fma", bottom, top)
    rest = (rest < 0).select(rest + bottom, rest)  # the quotient was rounded up to a whole number
    limits = float_info(x.dtype)
    is_rare = ~((quotient < 2.0**52) & (abs(y) > float(limits.tiny / limits.eps)))
    usual = (top < bottom).select(x, rest.convert(x.dtype).intrinsic("copysign", x))
    return _rarely(code, is_rare, lambda: x.library("fmod", y), usual)


def cube_root(x: Lanes) -> Any:
    """One step of Newton's method mends a guess, so that exact roots stay exact. Its residual must not underflow."""
    scale = (abs(x) < 1).select(x.like(2.0**20), 2.0**-20)
    size = abs(x) * (scale * scale * scale)
    guess = exponentials.power_of_two(exponentials.binary_logarithm(size) * (1 / 3))
    root = guess - (guess * guess).intrinsic("fma", guess, -size) / (guess * guess * 3)
    return ((size > 0) & (size < np.inf)).select((root / scale).intrinsic("copysign", x), x)


def _erfc_of_a_size(x: Lanes) -> Any:
    """What rounding takes from the square would show in the exponential, so it is put back."""
    x = (x > ERFC_UP_TO).select(ERFC_UP_TO, x)
    square, excess = x * x, polynomial((x - ERFC_MIDDLE) / (x + ERFC_MIDDLE), _fitted("erfc", x.dtype))
    lost, main = x.intrinsic("fma", x, -square), exponentials.exponential(-square) / x.multiply_add(2, 1)
    return main.multiply_add((-lost).multiply_add(excess + 1, excess), main)


def _erf_near_zero(x: Lanes) -> Lanes:
    return x.multiply_add(polynomial(x * x, _fitted("erf", x.dtype)), x)


def erf(x: Lanes) -> Any:
    return (abs(x) < ERF_UP_TO).select(_erf_near_zero(x), (1 - _erfc_of_a_size(abs(x))).intrinsic("copysign", x))


def erfc(x: Lanes) -> Any:
    tail = _erfc_of_a_size(abs(x))
    return (abs(x) < ERF_UP_TO / 2).select(1 - _erf_near_zero(x), (x < 0).select(2 - tail, tail))


def log_gamma(code: Coder, x: Lanes) -> Any:
    """Up to Stirling's series it is the distances from its zeros at 1 and 2, over what is nearly a line."""
    wide = x.convert("f64")
    is_small, logarithm = wide < 0.5, exponentials.logarithm(wide)
    moved = is_small.select(wide + 1, wide)
    above, below = (polynomial(moved, own) for own in _fitted("lgamma", x.dtype))
    divisor = moved.multiply_add(LGAMMA_SLOPE, above / below) + 1
    near = (wide - 1) * is_small.select(wide, wide - 2) / divisor + is_small.select(-logarithm, 0)
    inverse, series = 1 / wide, [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    tail = inverse.multiply_add(polynomial(inverse * inverse, series), (math.log(2 * math.pi) - 1) / 2)
    usual = (wide < STIRLING_FROM).select(near, (wide - 0.5).multiply_add(logarithm - 1, tail))
    return _rarely(code, x < 0, lambda: wide.library("lgamma"), usual).convert(x.dtype)


def digamma(code: Coder, x: Lanes) -> Any:
    """As its difference from the value at its positive root, so that no terms cancel there."""
    wide, (root, root_low) = x.convert("f64"), _DIGAMMA_ROOT
    positive = (wide < 0).select(1 - wide, wide)
    distance, far, far_root = positive - root - root_low, positive + STIRLING_FROM, root + STIRLING_FROM
    series = [0.0, *(-b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))]
    found = polynomial(1 / (far * far), series) - np.polyval(series[::-1], far_root**-2)
    found += distance / far / (2 * far_root) + exponentials.logarithm_plus_one(distance / far_root)
    for step in reversed(range(STIRLING_FROM)):
        found += distance / (positive + step) / (root + step)
    turn = wide - wide.intrinsic("rint")
    found = _rarely(code, wide < 0, lambda: found - math.pi / (turn * math.pi).library("tan"), found)
    return wide.equals(np.inf).select(wide, ((wide <= 0) & turn.equals(0)).select(np.nan, found)).convert(x.dtype)
