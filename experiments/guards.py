"""What a guard costs and how often it fails, on `a @ b @ v`: python -m experiments.guards"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import egraph_xla
from egraph_xla.ir.types import Array
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.timing import compare

_TERMS = StoppingRule(bar=1.0, turn_seconds=0.05, rounds=15, seconds=8.0)
_VECTORS_PER_PAIR = 100


def chain(a: Any, b: Any, v: Any) -> Any:
    return a @ b @ v


def seconds_per_call(function: Callable[..., Any], arguments: Sequence[Any], calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        function(*arguments).block_until_ready()
    return (time.perf_counter() - started) / calls


def speedup(plain: Callable[..., Any], ours: Callable[..., Any], arrays: Sequence[Array]) -> float:
    arguments = jax.device_put(arrays)
    jax.block_until_ready([plain(*arguments), ours(*arguments)])
    first, second = (lambda calls, own=own: seconds_per_call(own, arguments, calls) for own in (plain, ours))
    return compare(first, second, _TERMS).speedup[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--calls", type=int, default=500, help="for each kind of data")
    options, random = parser.parse_args(), np.random.default_rng(0)
    n = options.size
    kinds: dict[str, Callable[..., Array]] = {
        "normal": random.normal,
        "uniform": random.uniform,
        "log-normal": random.lognormal,
    }
    jax.config.update("jax_enable_x64", True)
    for dtype in ("float32", "float64"):
        plain, ours = jax.jit(chain), egraph_xla.jit(chain, strict=True)
        ordinary = [random.normal(size=shape).astype(dtype) for shape in ((n, n), (n, n), n)]
        gain = speedup(plain, ours, ordinary)
        differences = np.roll(np.eye(n, dtype=dtype), 1, 1) - np.eye(n, dtype=dtype)
        cost = 1 / speedup(
            plain, ours, [differences, ordinary[1] + 1e20 * (np.arange(n) == 0).astype(dtype), ordinary[2]]
        )
        print(f"{dtype}: {gain:.1f}x faster; where the check fails, {cost:.2f}x the time")
        half = seconds_per_call(plain, ordinary, 1) / 2  # a slower call has taken the written side
        for name, draw in kinds.items():
            slow = 0
            for call in range(options.calls):
                if call % _VECTORS_PER_PAIR == 0:
                    matrices = jax.device_put([draw(size=(n, n)).astype(dtype) for _ in range(2)])
                slow += seconds_per_call(ours, [*matrices, draw(size=n).astype(dtype)], 1) > half
            print(f"  {name}: {slow} of {options.calls} calls took the written side", flush=True)


if __name__ == "__main__":
    main()
