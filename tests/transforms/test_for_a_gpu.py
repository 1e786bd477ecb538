"""Unrolling, and linear recurrences as scans. They run on a CPU here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import normal, ops, run
from tests.transforms.forcing import checked, transformed
from tests.transforms.programs import check_random_program

UNROLL, BLOCKS, TESTS, SCAN = "unroll-loops", "collect-rows-as-blocks", "test-less-often", "scan-in-parallel"


def made(function, *args, name, **options):
    return checked(function, *args, names=[name], target="gpu", **options)


@pytest.mark.parametrize(("trips", "reverse"), [(32, False), (37, True), (3, False)])
def test_an_unrolled_loop_writes_its_rows_as_blocks(trips, reverse):
    def function(h, xs):
        return lax.scan(lambda h, x: (h := jnp.sin(h + x), 2 * h), h, xs, reverse=reverse)

    found = checked(function, normal(3), normal(trips, 3), names=[UNROLL, BLOCKS], target="gpu")
    assert found.made == {UNROLL, BLOCKS}
    assert ops(found.text)["dynamic_update_slice"] <= 2 < ops(found.text)["sine"]


def test_the_steps_after_an_unrolled_loop_keep_their_library_calls():
    def function(a):
        return lax.scan(lambda a, _: (jnp.cos(a) + jnp.linalg.eigvalsh(a + a.T) / 8, None), a, length=17)[0]

    assert made(function, normal(2, 2), name=UNROLL).made == {UNROLL}


@pytest.mark.parametrize("limit", [0.5, 1.5, 3, 7, 15, 31])
def test_steps_past_the_end_are_dropped(limit):
    def function(x, limit):
        return lax.while_loop(lambda own: own[0] < limit, lambda own: (2 * own[0], own[1] + 1), (x, 0))

    found = made(function, np.float32(1), np.float32(limit), name=TESTS, tolerance=0)
    assert ops(found.text)["multiply"] == 4


def test_a_test_that_holds_again_past_the_end_revives_nothing():
    assert made(lambda i: lax.while_loop(lambda i: i != 2, lambda i: i + 1, i), np.int32(0), name=TESTS).made


def test_a_loop_with_an_effect_or_an_inner_loop_stays():
    def printing(x):
        return lax.fori_loop(0, 8, lambda _, x: (jax.debug.callback(lambda _: None, x), x * x)[1], x)

    def nested(x):
        inner = lambda x: lax.while_loop(lambda x: x != 0, lambda x: x - 1, x)  # noqa: E731
        return lax.while_loop(lambda own: own[0] > 0, lambda own: (own[0] - 1, own[1] + inner(own[0])), (x, x))

    assert not transformed(printing, normal(2), names=[UNROLL, TESTS], target="gpu").made
    assert ops(transformed(nested, np.int32(3), names=[TESTS], target="gpu").text)["add"] == 1


def advantages(values, rewards, ends):
    def step(later, now):
        advantage = now[1] + 0.99 * (1 - now[2]) * (later[1] + 0.95 * later[0]) - now[0]
        return (advantage, now[0]), advantage

    return lax.scan(step, (jnp.zeros(3), values[0]), (values, rewards, ends), reverse=True)


def filtered(h, factors, offsets):
    return lax.scan(lambda h, own: (own[0] * h + own[1], jnp.tanh(h)), h, (factors, offsets))


def alternating(h, xs):
    return lax.scan(lambda h, x: (x - h * 3, h), h, xs)


@pytest.mark.parametrize("numerics", ["standard", "fast"])
@pytest.mark.parametrize(
    ("function", "args"),
    [
        (advantages, (normal(33, 3), normal(33, 3), (normal(33, 3) > 1).astype("f4"))),
        (filtered, (normal(2), np.tanh(normal(16, 2)), normal(16, 2))),
        (alternating, (np.int32(5), np.arange(40, dtype=np.int32))),
    ],
)
def test_linear_recurrences_become_scans(function, args, numerics):
    found = made(function, *args, name=SCAN, numerics=numerics)
    assert found.made == {SCAN}
    assert ops(found.text)["while"] == (numerics == "standard" and function is not alternating)


@pytest.mark.parametrize(
    ("start", "factors", "offsets"),
    [
        (1e30, [1] * 16, [1, -1e30, *[1e-3] * 14]),  # the written order cancels exactly
        (0, [1e38] * 16, [0] * 16),  # the factors alone overflow
        (1e38, [1e-38, 1e-30, 1e30, *[1] * 13], [0] * 16),
        (1, [1, np.nan, *[1] * 14], [1] * 16),
    ],
)
def test_a_scan_keeps_what_the_written_order_gives(start, factors, offsets):
    args = [np.array(own, np.float32) for own in (start, factors, offsets)]
    found = transformed(filtered, *args, names=[SCAN], target="gpu")
    assert found.made == {SCAN}
    for got, want in zip(run(found.text, *args), jax.jit(filtered)(*args), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)


@pytest.mark.parametrize(
    ("step", "numerics"),
    [
        (lambda h, x: h * h + x, "standard"),
        (lambda h, x: jnp.sin(h) + x, "standard"),
        (lambda h, x: h * x + x, "exact"),
    ],
)
def test_other_recurrences_stay_loops(step, numerics):
    def function(h, xs):
        return lax.scan(lambda h, x: (step(h, x), h), h, xs)

    assert not transformed(function, normal(2), normal(20, 2), names=[SCAN], numerics=numerics, target="gpu").made


@pytest.mark.parametrize(
    ("name", "function", "args", "sign"),
    [
        ("small-dots-as-sums", lambda a, b: a @ b @ a, (normal(9, 4, 4), normal(9, 4, 4)), "stablehlo.reduce"),
        (
            "sort-scattered-rows",
            lambda rows, places: jax.ops.segment_sum(rows, places, 5),
            (normal(2048, 32), np.arange(2048, dtype=np.int32) * 3 % 7 - 1),
            "indices_are_sorted = true",
        ),
    ],
)
def test_timed_rules_apply_to_whole_programs(name, function, args, sign):
    assert sign in made(function, *args, name=name).text


@pytest.mark.parametrize("seed", range(6))
def test_random_loops_keep_their_values(seed):
    check_random_program(seed, "gpu")
