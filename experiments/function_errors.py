"""The error and the speed of each vector function, as XLA compiles it: python -m experiments.function_errors

A function of one f32 gets every value. The others get samples, half of them hard cases. The truth is computed in the
next wider type. A CPU flushes subnormals, so those count as zero, both as arguments and as results.
"""

import argparse
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

import egraph_xla
from egraph_xla.ir.types import Array
from egraph_xla.lowering.runtime import Executable, device_for, to_device
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.timing import compare
from experiments.common import Record

ALLOWED = 4.0  # ulp
CHUNK, _PIECES = 1 << 20, 49
_SPECIAL = [0.0, 0.5, 1.0, 2.0, 3.0, 1e-30, 1e30, np.inf, np.nan]
_TERMS = StoppingRule(bar=1.0, turn_seconds=0.02, rounds=21, seconds=2.0)

Random = np.random.Generator


@cache
def _erf_inv_pieces() -> Array:
    """Polynomials for erfinv(x) / x, each over an eighth of the root of -log(1 - x^2)."""

    @cache
    def slope(root: Any) -> Any:
        return mp.erfinv(x := mp.sqrt(-mp.expm1(-(root**2)))) / x

    with mp.workdps(45):
        fits = [mp.chebyfit(lambda t, at=at: slope((at + t) / 8), [0, 1], 14) for at in range(_PIECES)]
        return np.array([[np.longdouble(str(own)) for own in fit] for fit in fits]).T


def _erf_inv(x: Array) -> Array:
    eighths = 8 * np.sqrt(-np.log((1 - x) * (1 + x)).clip(max=0))
    piece, slope = np.nan_to_num(eighths, posinf=0).astype(int), np.zeros_like(x)
    for coefficients in _erf_inv_pieces():
        slope = slope * (eighths - piece) + coefficients[piece]
    return np.where(abs(x) == 1, x * np.inf, x * slope)


def _nudged(random: Random, centres: Array, dtype: str) -> Array:
    """From none to very many places off."""
    places = np.floor(2 ** random.uniform(-1, np.finfo(dtype).nmant, CHUNK)) * random.choice([-1, 1], CHUNK)
    return np.asarray(centres * (1 + places * np.finfo(dtype).eps / 2))


def _near_half_turns(random: Random, dtype: str) -> list[Array]:
    quarters = np.floor(2 ** random.uniform(0, 19.2, CHUNK)).astype(np.longdouble)
    return [_nudged(random, quarters * np.arctan(np.longdouble(1)) * 2, dtype)]


def _near(*centres: float) -> Callable[[Random, str], list[Array]]:
    return lambda random, dtype: [_nudged(random, random.choice(centres, CHUNK), dtype)]


def _with_results_in_range(random: Random, dtype: str) -> list[Array]:
    """Bases near 1 and near the ends of the mantissa's range, with exponents that reach to overflow."""
    x = _nudged(random, random.choice([1, 1, 2**0.5, 0.5**0.5, -1.3, 1e20], CHUNK), dtype).astype(dtype)
    y = random.uniform(-1.02, 1.02, CHUNK) * np.log(np.finfo(dtype).max) / np.log(abs(x))
    return [x, np.where(x < 0, np.round(y), y)]


def _near_the_seams(random: Random, dtype: str) -> list[Array]:
    x = 2 ** random.uniform(np.finfo(dtype).minexp, np.finfo(dtype).maxexp, CHUNK) * random.choice([-1, 1], CHUNK)
    return [_nudged(random, x * random.choice([0.5, 1, 2, -0.5], CHUNK), dtype), x]


class Function(NamedTuple):
    in_jax: Callable[..., Any]
    truth: Callable[..., Array]
    dtypes: tuple[str, ...]
    usual: list[tuple[float, float]]  # the range of each argument
    hard: Callable[[Random, str], list[Array]]


_BOTH = ("float32", "float64")
FUNCTIONS = {
    "sin": Function(jnp.sin, np.sin, _BOTH, [(-10, 10)], _near_half_turns),
    "cos": Function(jnp.cos, np.cos, _BOTH, [(-10, 10)], _near_half_turns),
    "log": Function(jnp.log, np.log, ("float64",), [(0, 4)], _near(1, 2**0.5, 0.5**0.5)),
    "log1p": Function(jnp.log1p, np.log1p, ("float64",), [(-1, 3)], _near(-1, 1e-16, -1e-8, 2**0.5 - 1, -0.3)),
    "pow": Function(jnp.power, np.power, _BOTH, [(0, 4), (-4, 4)], _with_results_in_range),
    "atan2": Function(jnp.arctan2, np.arctan2, _BOTH, [(-1, 1), (-1, 1)], _near_the_seams),
    "arccos": Function(jnp.arccos, np.arccos, _BOTH, [(-1, 1)], _near(1, -1, 0.5, -0.5)),
    "arcsin": Function(jnp.arcsin, np.arcsin, _BOTH, [(-1, 1)], _near(1, -1, 0.5, -0.5)),
    "erf_inv": Function(jax.lax.erf_inv, _erf_inv, _BOTH, [(-1, 1)], _near(1, -1, 0.5, 0.9)),
}


def _usual(function: Function, random: Random) -> list[Array]:
    return [random.uniform(*own, CHUNK) for own in function.usual]


def samples(function: Function, dtype: str, chunks: int) -> Iterator[list[Array]]:
    """Pairs of special values, and then in turn any bits, hard cases twice, and usual arguments."""
    random, count = np.random.default_rng(0), len(function.usual)
    limits = np.finfo(dtype)
    special = [sign * own for own in [*_SPECIAL, float(limits.max), float(limits.tiny)] for sign in (1, -1)]
    yield [np.resize(own, CHUNK) for own in zip(*itertools.product(special, repeat=count), strict=True)]
    for chunk in range(chunks):
        if chunk % 4 == 0:
            yield [np.frombuffer(random.bytes(CHUNK * limits.bits // 8), dtype) for _ in range(count)]
        else:
            yield _usual(function, random) if chunk % 4 == 3 else function.hard(random, dtype)


def every_value() -> Iterator[list[Array]]:
    for start in range(0, 1 << 32, CHUNK):
        yield [(np.arange(CHUNK, dtype=np.uint32) + np.uint32(start)).view(np.float32)]


def _flushed(x: Array, dtype: str) -> Array:
    return np.where(abs(x) < np.finfo(dtype).smallest_normal, x * 0, x)


def errors(found: Array, truth: Array) -> Array:
    """In units of the last place. A wrong NaN, infinity or sign of zero is infinite."""
    limits, rounded = np.finfo(found.dtype), truth.astype(found.dtype)
    places = abs(found - truth) / np.spacing(abs(rounded).clip(limits.smallest_normal, np.nextafter(limits.max, 0)))
    is_equal = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    is_flushed = (found == 0) & (abs(truth) < limits.smallest_normal * (1 + ALLOWED * limits.eps))
    places = np.where(is_flushed | (is_equal & ~np.isfinite(found)), 0, np.where(np.isnan(places), np.inf, places))
    return np.where((np.signbit(found) == np.signbit(truth)) | np.isnan(truth), places, np.inf)


def compiled(function: Function, dtype: str) -> tuple[Executable, Executable] | None:
    """XLA's own form, and the vector form whatever it costs. None if JAX has written the function out already."""
    with jax.enable_x64(), tempfile.TemporaryDirectory() as folder:
        lowered = jax.jit(function.in_jax).lower(*[jax.ShapeDtypeStruct((CHUNK,), dtype)] * len(function.usual))
        costs = Path(folder, "costs.json")
        prices = dict.fromkeys(("library_call", "sine", "wide_logarithm"), 1e3)
        costs.write_text(json.dumps({"format": 1, "nanoseconds": prices}))
        result = egraph_xla.optimize(lowered, tune=False, costs=costs, target="cpu", strict=True)
    if result.report.ops_before > 1:
        return None
    assert any(rule.startswith("vector-") for change in result.report.changes for rule in change.rules)
    return Executable(lowered.as_text(), device_for("cpu")), Executable(result.stablehlo, device_for("cpu"))


@np.errstate(all="ignore")
def worst_error(function: Function, dtype: str, ours: Executable, inputs: Iterator[list[Array]]) -> tuple[float, Any]:
    """And the arguments that give it."""
    worst: tuple[float, Any] = 0.0, None
    for drawn in inputs:
        arguments = [_flushed(own.astype(dtype), dtype) for own in drawn]
        truth = function.truth(*(own.astype(np.float64 if dtype == "float32" else np.longdouble) for own in arguments))
        places = errors(ours.results(to_device(arguments, device_for("cpu")))[0], truth)
        if places.max() > worst[0]:
            worst = float(places.max()), [own[places.argmax()].item() for own in arguments]
    return worst


def speedup(function: Function, dtype: str, plain: Executable, ours: Executable) -> float:
    arguments = to_device([own.astype(dtype) for own in _usual(function, np.random.default_rng(0))], device_for("cpu"))
    first, second = (lambda calls, form=form: form.seconds(arguments, calls) for form in (plain, ours))
    return compare(first, second, _TERMS).speedup[0]


def measured(names: list[str], is_quick: bool) -> Iterator[Record]:
    """It leaves out what this version of JAX writes out itself."""
    for name, dtype in [(own, dtype) for own in names for dtype in FUNCTIONS[own].dtypes]:
        if forms := compiled(function := FUNCTIONS[name], dtype):
            is_whole = dtype == "float32" and len(function.usual) == 1 and not is_quick
            inputs = every_value() if is_whole else samples(function, dtype, 4 if is_quick else 96)
            ratio, (error, where) = speedup(function, dtype, *forms), worst_error(function, dtype, forms[1], inputs)
            yield {"name": name, "dtype": dtype, "speedup": ratio, "error": error, "where": where}


def worst_of_all() -> Record:
    return max(measured(list(FUNCTIONS), is_quick=True), key=lambda own: own["error"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--quick", action="store_true", help="4 million samples each, for 100 million or every value")
    options, failed = parser.parse_args(), False
    for own in measured(options.names, options.quick):
        print("{name} {dtype}: {speedup:.1f}x, {error:.2f} ulp at {where}".format(**own), flush=True)
        failed |= own["error"] > ALLOWED
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
