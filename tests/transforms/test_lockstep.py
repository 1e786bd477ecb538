"""One counter for all the lanes of a mapped `while`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import normal, ops, optimized, used_rules
from tests.transforms.forcing import checked

NAME = "share-counters"
STOPS = np.array([0, 3, 9, 5], np.int32)  # 9 is beyond the buffers' end


def running_sums(xs, stop, start=0, step=1):
    def body(state):
        i, total, sums = state
        return i + step, total + xs[i], sums.at[i].set(total)

    return lax.while_loop(lambda state: state[0] < stop, body, (start, xs[0], jnp.zeros_like(xs)))


def is_shared(function, *args):
    return NAME in checked(function, *args, names=[NAME], tolerance=0).made


@pytest.mark.parametrize("start", [0, -9])
@pytest.mark.parametrize(("shape", "axis"), [((4, 7), 0), ((7, 4), 1), ((7,), None), ((4, 7, 3), 0), ((7, 3), None)])
def test_lanes_read_and_write_by_slices(shape, axis, start):
    function = jax.vmap(lambda xs, stop: running_sums(xs, stop, start), (axis, 0))
    result = optimized(function, normal(*shape), STOPS, tolerance=0)
    assert NAME in used_rules(result.report)
    assert not {"gather", "scatter"} & ops(result.stablehlo).keys()


@pytest.mark.parametrize("own", ["start", "step"])
def test_counters_that_differ_are_kept(own):
    function = jax.vmap(lambda xs, stop, n: running_sums(xs, stop, **{own: n}))
    assert not is_shared(function, normal(4, 7), STOPS, np.array([1, 2, 1, 3], np.int32))


@pytest.mark.parametrize(
    ("goes_on", "shared"),
    [
        (lambda n, i: i < STOPS, True),
        (lambda n, i: (n + STOPS) % 2 == 0, False),
        (lambda n, i: jnp.roll(i, 1) + STOPS % 2 > i, False),
    ],
)
def test_lanes_that_can_resume_keep_their_counters(goes_on, shared):
    def function(xs):
        def body(state):
            n, i, total = state
            on = goes_on(n, i)
            return n + 1, jnp.where(on, i + 1, i), jnp.where(on, total + xs[i], total)

        return lax.while_loop(lambda state: state[0] < 6, body, (0, jnp.zeros(4, np.int32), xs[:4]))

    assert is_shared(function, normal(7)) == shared
