"""What a guard costs and how often it fails, on `a @ b @ v`: python -m experiments.guards"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import egraph_xla
from egraph_xla.ir.types import Array
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.timing import compare
from experiments.common import Record, seconds_a_call

_TERMS = StoppingRule(bar=1.0, turn_seconds=0.05, rounds=15, seconds=8.0)
_VECTORS_PER_PAIR = 100


def chain(a: Any, b: Any, v: Any) -> Any:
    return a @ b @ v


def speedup(plain: Callable[..., Any], ours: Callable[..., Any], arrays: Sequence[Array]) -> float:
    arguments = jax.device_put(arrays)
    jax.block_until_ready([plain(*arguments), ours(*arguments)])
    first, second = (partial(seconds_a_call, partial(own, *arguments)) for own in (plain, ours))
    return compare(first, second, _TERMS).speedup[0]


def measure(dtype: str, n: int, calls: int) -> Record:
    """With so many `calls` on each of three kinds of data."""
    jax.config.update("jax_enable_x64", True)
    random, plain, ours = np.random.default_rng(0), jax.jit(chain), egraph_xla.jit(chain, strict=True)
    a, b, v = (random.normal(size=shape).astype(dtype) for shape in ((n, n), (n, n), n))
    gain, differences = speedup(plain, ours, [a, b, v]), np.roll(np.eye(n, dtype=dtype), 1, 1) - np.eye(n, dtype=dtype)
    failing = 1 / speedup(plain, ours, [differences, b + 1e20 * (np.arange(n) == 0).astype(dtype), v])
    half, times = seconds_a_call(partial(plain, a, b, v)) / 2, []  # a slower call has taken the written side
    for draw in (random.normal, random.uniform, random.lognormal):
        for call in range(calls):
            if call % _VECTORS_PER_PAIR == 0:
                matrices = jax.block_until_ready(jax.device_put([draw(size=(n, n)).astype(dtype) for _ in range(2)]))
            times.append(seconds_a_call(partial(ours, *matrices, draw(size=n).astype(dtype))))
    return {"speedup": gain, "failing": failing, "failed": sum(own > half for own in times), "calls": len(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--calls", type=int, default=500, help="for each kind of data")
    options = parser.parse_args()
    for dtype in ("float32", "float64"):
        own = measure(dtype, options.size, options.calls)
        print(f"{dtype}: {own['speedup']:.1f}x faster; where the check fails, {own['failing']:.2f}x the time")
        print(f"  {own['failed']} of {own['calls']} calls took the written side")


if __name__ == "__main__":
    main()
