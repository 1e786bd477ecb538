"""What `egraph_xla.jit` costs beyond `jax.jit`: for each call, and on a first call with a warm cache."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import egraph_xla
from experiments import workloads
from experiments.common import Record


def seconds(function: Callable[..., Any], *arguments: Any, calls: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        result = function(*arguments)
    jax.block_until_ready(result)
    return time.perf_counter() - started


def gradient() -> Any:
    return jax.grad(lambda weights, x: (workloads.transformer(weights, x) ** 3).mean())


def first_lowering(jit: Callable[..., Any], *arguments: Any) -> float:
    """All of a first call but XLA's compiling, which depends on the program that it is given."""
    jax.clear_caches()
    return seconds(jit(gradient()).lower, *arguments)


def measure() -> Record:
    x = jax.numpy.ones(8)
    ours, plain = (jit(lambda x: x + 1) for jit in (egraph_xla.jit, jax.jit))
    ratios = [seconds(ours, x, calls=2000) / seconds(plain, x, calls=2000) for _ in range(31)]
    arguments = workloads.transformer_weights(7, 64), np.ones((4, 64, 64), np.float32)
    cold, *warm = (first_lowering(egraph_xla.jit, *arguments) - first_lowering(jax.jit, *arguments) for _ in range(10))
    ops = jax.jit(gradient()).lower(*arguments).as_text().count("stablehlo.")
    return {"call": statistics.median(ratios[1:]), "ops": ops, "cold": cold, "warm": statistics.median(warm)}


def main() -> None:
    with tempfile.TemporaryDirectory() as os.environ["EGRAPH_XLA_CACHE_DIR"]:
        own = measure()
    print(f"a call costs {own['call']:.2f}x that of jax.jit")
    print(f"on {own['ops']} ops, a cold cache adds {own['cold']:.2f} s and a warm one {own['warm']:.2f} s")


if __name__ == "__main__":
    main()
