"""Three loops under `jax.jit` and `egraph_xla.jit`, and written by hand for Numba, which must be installed."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numba import njit

import egraph_xla
from experiments.common import markdown_table, seconds_a_call
from experiments.programs import stepping
from experiments.programs.building import SETS, prepare

_ROUNDS, _TURN_SECONDS = 21, 0.03
_REACTIONS = np.array(stepping.REACTIONS)


@njit
def shortest_paths(neighbours: Any, lengths: Any) -> Any:
    best, done = np.full(400, 1e9), np.zeros(400, np.bool_)
    best[0] = 0
    for _ in range(400):
        nearest, least = 0, np.inf
        for node in range(400):
            if not done[node] and best[node] < least:
                nearest, least = node, best[node]
        for edge in range(8):
            other = neighbours[nearest, edge]
            best[other] = min(best[other], least + lengths[nearest, edge])
        done[nearest] = True
    return best


@njit
def _threefry(first: Any, second: Any, count: int) -> Any:
    """JAX's generator, so that both take the same steps."""
    keys = first, second, np.uint32(first ^ second ^ 0x1BD11BDA)
    x, y = np.uint32(first), np.uint32(second + count)
    for group in range(5):
        for turn in (17, 29, 16, 24) if group % 2 else (13, 15, 26, 6):
            x = np.uint32(x + y)
            y = np.uint32((y << np.uint32(turn) | y >> np.uint32(32 - turn)) ^ x)
        x, y = np.uint32(x + keys[(group + 1) % 3]), np.uint32(y + keys[(group + 2) % 3] + group + 1)
    return x, y


@njit
def _uniform(first: Any, second: Any, count: int) -> Any:
    key = _threefry(first, second, count)
    high, low = _threefry(key[0], key[1], 0)
    return (np.int64(high) << 20 | np.int64(low) >> 12) * 2.0**-52


@njit
def gillespie(key: Any, rates: Any) -> Any:
    t, x, spent, totals, first, second = 0.0, np.zeros(3, np.int64), np.zeros(200), np.empty(6), key[0], key[1]
    while t < 100:
        total = 0.0
        for at, amount in enumerate((1 - x[0], x[0], x[0], x[1], x[1], x[2])):
            totals[at] = total = total + rates[at] * amount
        dt, drawn, chosen = -np.log1p(-_uniform(first, second, 1)) / total, 1 - _uniform(first, second, 2), 0
        while totals[chosen] < drawn * total:
            chosen += 1
        spent[x[2]] += dt
        for at in range(3):
            x[at] += _REACTIONS[chosen, at]
        t, (first, second) = t + dt, _threefry(first, second, 0)
    return spent


@njit
def _pull(x: Any, i: int, j: int) -> Any:
    d = x[i, 0] - x[j, 0], x[i, 1] - x[j, 1], x[i, 2] - x[j, 2]
    square = d[0] ** 2 + d[1] ** 2 + d[2] ** 2 + (i == j)
    return d, square, 1 / (square * np.sqrt(square))


@njit
def planets_gradient(masses: Any, start: Any, speed: Any) -> Any:
    """With its adjoint by hand."""
    x, v, path = start.copy(), speed.copy(), np.empty((2000, 4, 3))
    for step in range(2000):
        for i, k in np.ndindex(4, 3):
            path[step, i, k] = x[i, k] + 0.005 * v[i, k]
        for i, j in np.ndindex(4, 4):
            d, _, strength = _pull(path[step], i, j)
            for k in range(3):
                v[i, k] -= 0.01 * masses[j] * d[k] * strength
        for i, k in np.ndindex(4, 3):
            x[i, k] = path[step, i, k] + 0.005 * v[i, k]
    by_x, by_v, by_masses = 2 * x, np.zeros((4, 3)), np.zeros(4)
    by_x[0] = 0
    for step in range(1999, -1, -1):
        for i, k in np.ndindex(4, 3):
            by_v[i, k] += 0.005 * by_x[i, k]
        for i, j in np.ndindex(4, 4):
            d, square, strength = _pull(path[step], i, j)
            along = by_v[i, 0] * d[0] + by_v[i, 1] * d[1] + by_v[i, 2] * d[2]
            by_masses[j] -= 0.01 * along * strength
            for k in range(3):
                by_d = -0.01 * masses[j] * strength * (by_v[i, k] - 3 * along / square * d[k])
                by_x[i, k] += by_d
                by_x[j, k] -= by_d
        for i, k in np.ndindex(4, 3):
            by_v[i, k] += 0.005 * by_x[i, k]
    return (x[1:] ** 2).sum(), by_masses


def _row(by_hand: Any) -> list[str]:
    prepare(by_hand.__name__, "cpu")
    function, arguments = SETS["stepping"][by_hand.__name__].build()
    arrays, plain, ours = list(map(np.array, arguments)), jax.jit(function), egraph_xla.jit(function, strict=True)
    calls: list[Callable[[], Any]] = [
        lambda: jax.block_until_ready(plain(*arguments)),
        lambda: jax.block_until_ready(ours(*arguments)),
        lambda: by_hand(*arrays),
    ]
    expected, *others = (jax.tree.leaves(call()) for call in calls)
    for got, want in (pair for own in others for pair in zip(own, expected, strict=True)):
        np.testing.assert_allclose(got, want, rtol=1e-9)
    counts = [max(1, int(_TURN_SECONDS / seconds_a_call(call))) for call in calls]
    rounds = [list(map(seconds_a_call, calls, counts)) for _ in range(_ROUNDS)]
    return [by_hand.__name__, *(f"{statistics.median(own) * 1e3:.2f} ms" for own in zip(*rounds, strict=True))]


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    rows = list(map(_row, (shortest_paths, gillespie, planets_gradient)))
    print(markdown_table(["Program", "`jax.jit`", "`egraph_xla.jit`", "Numba"], rows))


if __name__ == "__main__":
    main()
