"""Exponentials, logarithms and the hyperbolic functions, in registers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import float_info
from egraph_xla.lowering.native.lanes import Lanes

# In two pieces. The first has so few bits that its products with exponents are exact.
_LOG_OF_TWO = {"f32": (0.693145751953125, 1.4286068203094173e-06), "f64": (0.6931471803691238, 1.9082149292705877e-10)}
_EXPONENTIAL_DEGREE, _LOGARITHM_TERMS = {"f32": 7, "f64": 13}, {"f32": 4, "f64": 10}  # of Taylor's series
_MODERATE = 40  # beyond it, the larger of exp(x) and 1 hides the other in an f64


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """By Estrin's scheme, whose steps do not wait for each other."""
    terms = [x.like(own) for own in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms, x = [high.multiply_add(x, low) for low, high in pairs] + terms[len(terms) // 2 * 2 :], x * x
    return terms[0]


def _layout(x: Lanes) -> tuple[str, int, int]:
    """The type of its bits, the number of them after the point, and the bias of its exponent."""
    return f"u{x.bits}", int(float_info(x.dtype).nmant), int(float_info(x.dtype).maxexp) - 1


def _growth(x: Lanes, offset: int, is_in_octaves: bool = False) -> tuple[Lanes, Lanes]:
    """exp(x) is one more than the first, times a power of two. The second ends in its exponent plus `offset`."""
    (whole, mantissa, _), (high, low) = _layout(x), _LOG_OF_TWO[x.dtype]
    rounder = 1.5 * 2.0**mantissa + offset
    rounded = x + rounder if is_in_octaves else x.multiply_add(1 / math.log(2), rounder)
    octaves = rounded - rounder
    rest = (x - octaves) * math.log(2) if is_in_octaves else octaves.multiply_add(-low, octaves.multiply_add(-high, x))
    series = [1 / math.factorial(power) for power in range(2, _EXPONENTIAL_DEGREE[x.dtype] + 1)]
    return (rest * rest).multiply_add(polynomial(rest, series), rest), rounded.bitcast(whole)


def exponential(x: Lanes, doublings: int = 0, is_in_octaves: bool = False) -> Lanes:
    """The power of two comes in two factors, so that neither overflows."""
    _, mantissa, bias = _layout(x)
    limit = (bias + mantissa + 4) * (1 if is_in_octaves else math.log(2))
    x = (x > limit).select(limit, x)
    growth, exponent = _growth((x < -limit).select(-limit, x), 2 * bias + doublings, is_in_octaves)
    first, second = ((own << mantissa).bitcast(x.dtype) for own in (exponent >> 1, exponent - (exponent >> 1)))
    return growth.multiply_add(first, first) * second


def power_of_two(x: Lanes) -> Lanes:
    return exponential(x, is_in_octaves=True)


def _moderate_exponential_minus_one(x: Lanes) -> Lanes:
    """For |x| up to `_MODERATE`."""
    _, mantissa, bias = _layout(x)
    growth, exponent = _growth(x, bias)
    power = (exponent << mantissa).bitcast(x.dtype)
    return growth.multiply_add(power, power - 1)


def exponential_minus_one(x: Lanes) -> Any:
    moderate = _moderate_exponential_minus_one((x < -_MODERATE).select(-_MODERATE, x))
    return x.equals(0).select(x, (x > _MODERATE).select(exponential(x), moderate))


def tanh(x: Lanes) -> Lanes:
    doubled = abs(x) * 2
    grown = _moderate_exponential_minus_one((doubled > _MODERATE).select(_MODERATE, doubled))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def cosh(x: Lanes) -> Lanes:
    half = exponential(abs(x), doublings=-1)
    return half + 0.25 / half


def sinh(x: Lanes) -> Any:
    half, square = exponential(abs(x), doublings=-1), x * x
    series = [1 / math.factorial(power) for power in range(3, _EXPONENTIAL_DEGREE[x.dtype] + 7, 2)]
    near = (x * square).multiply_add(polynomial(square, series), x)
    return (square < 1).select(near, (half - 0.25 / half).intrinsic("copysign", x))


def _in_octaves(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """log(x) is the first times log(2), plus the second, less the third. Each is smaller than the one before."""
    whole, mantissa, bias = _layout(x)
    is_subnormal = x < float(float_info(x.dtype).tiny)
    root_half, one, large = (x.like(own).bitcast(whole) for own in (math.sqrt(0.5), 1, 2.0**mantissa))
    moved = is_subnormal.select(x * 2.0**mantissa, x).bitcast(whole) + (one - root_half)
    excess = ((moved & (1 << mantissa) - 1) + root_half).bitcast(x.dtype) - 1
    offset = is_subnormal.select(x.like(2.0**mantissa + bias + mantissa), 2.0**mantissa + bias)
    exponent = (moved >> mantissa | large).bitcast(x.dtype) - offset
    ratio = excess / (excess + 2)
    series = polynomial(ratio * ratio, [-2 / (2 * term + 3) for term in range(_LOGARITHM_TERMS[x.dtype])])
    return exponent, excess, ratio * (ratio * ratio).multiply_add(series, excess)


def _with_the_ends_of_a_logarithm(x: Lanes, found: Lanes) -> Any:
    return (x > 0).select(x.equals(np.inf).select(x, found), x.equals(0).select(x.like(-np.inf), np.nan))


def logarithm(x: Lanes, extra: Lanes | float = -0.0) -> Any:
    """The small `extra` is added before the last rounding."""
    (exponent, excess, bend), (high, low) = _in_octaves(x), _LOG_OF_TWO[x.dtype]
    found = exponent.multiply_add(high, excess - (bend - exponent.multiply_add(low, extra)))
    return _with_the_ends_of_a_logarithm(x, found)


def binary_logarithm(x: Lanes) -> Any:
    exponent, excess, bend = _in_octaves(x)
    return _with_the_ends_of_a_logarithm(x, (excess - bend).multiply_add(1 / math.log(2), exponent))


def logarithm_plus_one(x: Lanes) -> Any:
    total = x + 1
    return total.equals(1).select(x, logarithm(total, (x - (total - 1)) / total))


def _area(x: Lanes, excess: Lanes) -> Any:
    """log(1 + excess), or log(2 x) where that is the same, and `excess` may have overflowed."""
    is_huge = x > 1 / float(float_info(x.dtype).eps)
    return logarithm_plus_one(is_huge.select(x, excess)) + is_huge.select(x.like(math.log(2)), 0)


def asinh(x: Lanes) -> Any:
    size, square = abs(x), x * x
    return _area(size, size + square / ((square + 1).intrinsic("sqrt") + 1)).intrinsic("copysign", x)


def acosh(x: Lanes) -> Any:
    return (x < 1).select(np.nan, _area(x, x - 1 + ((x - 1) * (x + 1)).intrinsic("sqrt")))


def atanh(x: Lanes) -> Any:
    return (logarithm_plus_one(abs(x) / (1 - abs(x)) * 2) * 0.5).intrinsic("copysign", x)
