"""Fits the numbers of the vector functions, and writes them to their rules and to `fitted.json`."""

import json
import math
import textwrap
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import mpmath as mp

from egraph_xla.lowering.native import special

RULES = Path(__file__).parent.parent / "rules/standard/functions.egg"
FOR_KERNELS = Path(special.__file__).with_name("fitted.json")
_FIRST, _LAST = ";; Fitted by `experiments/fit_functions.py`.", ";; End of what is fitted."
# The relative error that a polynomial may add: about a sixth of the last place.
_SINGLE, _DOUBLE = 2.0**-26, 2.0**-55
# For an f32 that is computed in f64, so that it rounds as the true value does.
_ROUNDED = 2.0**-35
_POINTS, _PASSES = 120, 4


def fitted(function: Callable[[Any], Any], low: float, high: float, error: float) -> list[float]:
    """The shortest Chebyshev fit within `error`, from its constant term up."""
    for count in range(2, 60):
        coefficients, reached = mp.chebyfit(cache(function), [low, high], count, error=True)
        if reached < error:
            return [float(own) for own in reversed(coefficients)]
    raise ValueError("no polynomial fits")


def fitted_ratio(
    function: Callable[[Any], Any], low: Any, high: Any, allowed: Callable[[Any], Any]
) -> list[list[float]]:
    """The shortest numerator and denominator whose ratio is within `allowed` of the function.

    Each pass is a linear least-squares fit, weighted by the last pass's denominator.
    """
    points = [low + (high - low) * mp.sin(mp.pi * (at + 0.5) / _POINTS / 2) ** 2 for at in range(_POINTS)]
    rows = [(x, function(x), allowed(x)) for x in points]
    for count in range(2, 20):
        below = [mp.mpf(1)]
        for _ in range(_PASSES):
            powers = [[x**k / (room * mp.polyval(below[::-1], x)) for k in range(count + 1)] for x, _, room in rows]
            pairs = [(own, y) for own, (_, y, _) in zip(powers, rows, strict=True)]
            terms = [own[:-1] + [-y * power for power in own[1:]] for own, y in pairs]
            found = list(mp.lu_solve(mp.matrix(terms), mp.matrix([y * own[0] for own, y in pairs])))
            above, below = found[:count], [1, *found[count:]]
        if all(abs(mp.polyval(above[::-1], x) / mp.polyval(below[::-1], x) - y) < room for x, y, room in rows):
            return [[float(own) for own in side] for side in (above, below)]
    raise ValueError("no ratio fits")


def odd_tail(function: Callable[[Any], Any], reach: float, error: float) -> list[float]:
    """`p` such that the function is x + x^3 p(x^2), up to `reach`."""
    return fitted(lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, 1e-30, reach**2, error / reach**2)


def pieces(value: Any, bits: int, count: int) -> list[float]:
    """Numbers that add up to `value`. All but the last have so few bits that products with them are exact."""
    found = []
    for _ in range(count - 1):
        unit = mp.mpf(2) ** (math.frexp(value)[1] - bits)
        found.append(float(mp.floor(value / unit) * unit))
        value -= found[-1]
    return [*found, float(value)]


def _erf_inv_ratio(mantissa_bits: int, error: float) -> list[list[float]]:
    start = mp.sqrt(mp.pi) / 2

    @cache
    def slope(t: Any) -> Any:
        x = mp.sqrt(-mp.expm1(start**2 - t**2))
        return mp.erfinv(x) / x

    end = mp.sqrt(start**2 + mantissa_bits * mp.log(2)) + 0.001
    # About 2, the terms cancel least.
    return fitted_ratio(
        lambda u: (u + 2 - slope(u + 2)) / (u + 2 - start),
        start - 2,
        end - 2,
        lambda u: error * slope(u + 2) / (u + 2.1 - start),
    )


def _atanh_tail(z: Any) -> Any:
    return (3 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 3 - z) / z**2


def tables() -> Iterator[tuple[str, str, list[list[float]]]]:
    """Each has a name, a meaning, and either one list or those for f32 and f64."""
    both, ratio = (_SINGLE, _DOUBLE), 0.1716  # the largest (m - 1) / (m + 1) for a mantissa m
    unit = 1.5 * mp.log(2)
    yield (
        "turns-per-radian",
        "1 / 2pi, in pieces whose products with an f32 are exact",
        [pieces(1 / (2 * mp.pi), 29, 6)],
    )
    yield "quarter-turn", "pi / 2, in pieces whose products with 20 bits are exact", [pieces(mp.pi / 2, 33, 4)]
    yield "log-of-two", "log 2, in pieces", [pieces(mp.log(2), 32, 2)]
    yield "octave", "1.5 log 2, in pieces", [pieces(unit, 32, 2)]
    cosine = fitted(lambda z: (mp.cos(mp.sqrt(z)) - 1 + z / 2) / z**2, 1e-20, 0.786**2, _DOUBLE / 4)
    yield "cosine-tail", "cos x is 1 - x^2 / 2 + x^4 p(x^2) to pi / 4", [cosine]
    sines = [odd_tail(mp.sin, 1.571, _ROUNDED), odd_tail(mp.sin, 0.786, _DOUBLE)]
    yield "sine-tail", "sin x is x + x^3 p(x^2): for f32 to pi / 2, and for f64 to pi / 4", sines
    yield "arctangent-tail", "Likewise arctan, to 0.5", [odd_tail(mp.atan, 0.5, own) for own in both]
    yield "arcsine-tail", "Likewise arcsin, to 0.5", [odd_tail(mp.asin, 0.5, own / 2) for own in both]
    yield "atanh-tail", "Likewise artanh, to 0.1716", [odd_tail(mp.atanh, ratio, _DOUBLE)]
    tails = [fitted(_atanh_tail, 1e-20, ratio**2, own / ratio**4) for own in (2.0**-33, 2.0**-65)]
    yield "atanh-far-tail", "3 artanh x is 3x + x^3 + x^5 p(x^2), far more closely than the type rounds", tails
    growth = [
        fitted(lambda u: (mp.expm1(u) - u) / u**2, -0.3474, 0.3475, own / 0.12) for own in (_ROUNDED * 4, _DOUBLE / 8)
    ]
    yield "exponential-tail", "exp u is 1 + u + u^2 p(u) within half an octave", growth
    above, below = zip(_erf_inv_ratio(23, 2 * _SINGLE), _erf_inv_ratio(52, 2 * _DOUBLE), strict=True)
    meaning = "erfinv(x) / x is t - (t - sqrt(pi / 4)) p(t - 2) / q(t - 2), where t^2 is pi / 4 - log(1 - x^2)"
    yield "erf-inv-above", meaning, list(above)
    yield "erf-inv-below", "That q", list(below)


def definitions() -> str:
    lines = []
    with mp.workdps(100):
        for name, meaning, lists in tables():
            texts = [f"[{' '.join(map(repr, own))}]" for own in lists]
            head = f"(define ({name} x) (if (= (bits x) 32)" if len(lists) > 1 else f"(define ({name})"
            body = [*texts[:-1], texts[-1] + ")" * len(lists)]
            wrapped = (textwrap.fill(text, 120, initial_indent="  ", subsequent_indent="   ") for text in body)
            lines += [f"; {meaning}.", head, *wrapped]
    return "\n".join(lines)


def for_kernels(error: float) -> dict[str, Any]:
    def erfc(t: Any) -> Any:
        x = special.ERFC_MIDDLE * (1 + t) / (1 - t)
        return mp.erfc(x) * mp.exp(x**2) * (1 + 2 * x) - 1

    def lgamma(x: Any) -> Any:
        return (x - 1) * (x - 2) / mp.loggamma(x) - 1 - special.LGAMMA_SLOPE * x

    last = (special.ERFC_UP_TO - special.ERFC_MIDDLE) / (special.ERFC_UP_TO + special.ERFC_MIDDLE)
    with mp.workdps(100):
        return {
            "erf": fitted(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 1e-30, special.ERF_UP_TO**2, error),
            "erfc": fitted(erfc, -1, last, error),
            "lgamma": fitted_ratio(lgamma, mp.mpf(0.5), special.STIRLING_FROM, lambda _: error),
        }


def main() -> None:
    single, double = for_kernels(_SINGLE), for_kernels(_DOUBLE)
    lines = (f' "{name}": {json.dumps({"f32": single[name], "f64": double[name]})}' for name in single)
    FOR_KERNELS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    before, rest = RULES.read_text().split(_FIRST)
    RULES.write_text(f"{before}{_FIRST}\n{definitions()}\n{rest[rest.index(_LAST) :]}")


if __name__ == "__main__":
    main()
