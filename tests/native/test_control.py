"""Random loops and branches that update, swap and share arrays, where a buffer that is reused too early would show."""

import contextlib
from random import Random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from egraph_xla.lowering.native import kernel
from tests.native import forcing
from tests.support import lower


class WithNumPy:
    """The same operations, with nothing of XLA's."""

    xp = np

    def loop(self, trips, body, state):
        for step in range(trips):
            state = body(np.int32(step), state)
        return state

    def switch(self, index, branches, state):
        return branches[int(np.clip(index, 0, len(branches) - 1))](state)

    def row(self, x, at):
        return x[np.clip(at, 0, len(x) - 1)]

    def with_row(self, x, row, at):
        x = x.copy()
        x[np.clip(at, 0, len(x) - 1)] = row
        return x

    def added(self, x, at, row):
        x = x.copy()
        if 0 <= at < len(x):
            x[at] += row
        return x

    def barrier(self, state):
        return state


class WithJax:
    xp = jnp
    switch, barrier = staticmethod(lax.switch), staticmethod(lax.optimization_barrier)

    def loop(self, trips, body, state):
        return lax.fori_loop(0, trips, body, state)

    def row(self, x, at):
        return lax.dynamic_index_in_dim(x, at, keepdims=False, allow_negative_indices=False)

    def with_row(self, x, row, at):
        return lax.dynamic_update_index_in_dim(x, row, at, 0, allow_negative_indices=False)

    def added(self, x, at, row):
        return x.at[at].add(row, mode="drop", wrap_negative_indices=False)


def program(seed, ops, state, outer=(), depth=0):
    """Some statements on a list of square matrices. They may also read those of the scopes around."""
    draw = Random(seed)
    for _ in range(draw.randint(2, 6) if depth else 5):
        state = statement(draw, ops, list(state), outer, depth)
    return state


def statement(draw, ops, state, outer, depth):
    x, y, z = (draw.choice([*state, *state, *outer]) for _ in range(3))
    at, inner, seen = z[0, -1] % (len(x) + 2) - 1, draw.getrandbits(32), (*outer, *state)[-4:] * (draw.random() < 0.4)
    kind, target, xp = draw.randrange(13 if depth == 2 else 19), draw.randrange(len(state)), ops.xp
    own = state[target]
    if kind == 12:
        return draw.sample(state, len(state))
    if kind == 13:
        return list(ops.barrier(state))
    if kind in (14, 15):
        return ops.loop(draw.choice([0, 1, 3]), lambda _, own: program(inner, ops, own, seen, depth + 1), state)
    if kind in (16, 17):
        branches = [lambda own, n=n: program(inner + n, ops, own, seen, depth + 1) for n in range(draw.randint(1, 2))]
        return ops.switch(at % 4 - 1, [*branches, list], state)
    if kind == 18:  # every row, or all but the last
        state[target] = ops.loop(
            len(x) - inner % 2, lambda step, rows: ops.with_row(rows, ops.row(x, step) @ y.T, step), own
        )
        return state
    state[target] = [
        lambda: own * 3 + y,
        lambda: own.T - own,
        lambda: x.T,
        lambda: x,
        lambda: xp.broadcast_to(ops.row(x, at), x.shape),
        lambda: own + (x * y).sum(draw.randrange(2), dtype=np.int32),
        lambda: xp.roll(own, 1, draw.randrange(2)) ^ own,
        lambda: own @ y,
        lambda: ops.with_row(own, ops.row(own, at + 1) + y[0], at),
        lambda: ops.with_row(x, x[:, 0], at),
        lambda: ops.added(own, at, ops.row(y, at)),
        lambda: ops.with_row(own.reshape(-1), y[0, 0], at).reshape(own.shape),
    ][kind]()
    return state


def is_right(seed, run):
    size = [2, 3, 9, 20][seed % 4]
    state = list(np.random.default_rng(seed).integers(-99, 99, (3, size, size), np.int32))
    lowered = lower(lambda own: program(seed, WithJax(), own), state)
    with np.errstate(over="ignore"):
        return np.array_equal(run(lowered, state, seed), program(seed, WithNumPy(), state))


def with_guard_pages(lowered, state, seed):
    return forcing.Guarded(forcing.graph_of(lowered), forcing.PROCESSORS[seed % 3])(state, seed % 2)


def in_tiny_parts(lowered, state, seed):
    with forcing.in_tiny_parts():
        return with_guard_pages(lowered, state, seed)


def over_its_arguments(lowered, state, seed):
    spare = tuple((at, (at + seed) % 3) for at in range(3))
    with forcing.in_tiny_parts() if seed % 2 else contextlib.nullcontext():
        return forcing.Guarded(forcing.graph_of(lowered), forcing.PROCESSORS[seed % 3], spare=spare)(state)


def in_short_functions(lowered, state, seed):
    with mock.patch.object(kernel, "_LARGEST_FUNCTION", 40):
        return forcing.run(lowered, *state)


def between_ops_of_xla(lowered, state, seed):
    with mock.patch("egraph_xla.ops.dots.DotGeneral.is_native", lambda *_: False):
        return forcing.run(lowered, *state)


@pytest.mark.parametrize(
    "run", [with_guard_pages, in_tiny_parts, over_its_arguments, in_short_functions, between_ops_of_xla]
)
def test_random_control_flow_gives_what_numpy_does(run):
    first = 100 * len(run.__name__)
    assert [seed for seed in range(first, first + 8) if not is_right(seed, run)] == []


def is_right_when_mapped(seed):
    size = [2, 3, 5][seed % 3]
    states = np.random.default_rng(seed).integers(-99, 99, (3, 48, size, size), np.int32)
    lowered = lower(jax.vmap(lambda own: program(seed, WithJax(), own)), list(states))
    with np.errstate(over="ignore"), forcing.in_tiny_parts():
        expected = np.stack([program(seed, WithNumPy(), list(own)) for own in states.swapaxes(0, 1)], 1)
        return np.array_equal(forcing.run(lowered, *states), expected)


def test_so_does_each_lane_under_vmap():
    assert [seed for seed in range(5) if not is_right_when_mapped(seed)] == []
