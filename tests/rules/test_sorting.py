"""Sorting and selection, bit for bit against `jax.jit` on ties, zeros of both signs, infinities and NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support import lower, optimize, run, used_rules


def awkward(*shape, dtype="f4", nan=True):
    random = np.random.default_rng(0)
    special = [0.0, -0.0, 0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, *[np.nan, -np.nan] * nan]
    values = np.where(random.random(shape) < 0.7, random.choice(special, shape), random.standard_normal(shape))
    if np.dtype(dtype).kind in "iu":
        return random.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2, 77], dtype), shape)
    return values.astype(dtype)


def is_in_top(x):
    return (jnp.argsort(x)[:, -5:] == jnp.arange(-3, len(x) - 3)[:, None]).any(1)


CASES = {
    "short sort": (jnp.sort, awkward(2000, 7), "sort-by-ranks"),
    "short sort of bf16": (lambda x: jnp.sort(x, 0), awkward(20, 500, dtype=jnp.bfloat16), "sort-by-ranks"),
    "short argsort": (lambda x: jnp.argsort(x, 0, descending=True), awkward(70, 200), "argsort-by-ranks"),
    "short argsort of integers": (jnp.argsort, awkward(500, 16, dtype="i4"), "argsort-by-ranks"),
    "short median": (lambda x: jnp.median(x, 0), awkward(9, 4000, nan=False), "select-by-ranks"),
    "computed rank": (
        lambda x: jnp.take_along_axis(jnp.sort(x, 0), (x[:1] > 0) + 3, 0),
        awkward(20, 2000),
        "gather-by-ranks",
    ),
    "experts": (lambda x: lax.top_k(x, 2), awkward(8000, 8), "top-k-by-ranks"),
    "long sort": (jnp.sort, awkward(3, 5000), "sort-as-integers"),
    "long sort of f16": (jnp.sort, awkward(5000, dtype="f2"), "sort-as-integers"),
    "long argsort": (jnp.argsort, awkward(5000), "argsort-as-packed-sort"),
    "keys and values": (lambda x: lax.sort_key_val(x, -x), awkward(5000), "argsort-as-packed-sort"),
    "ranks": (lambda x: jnp.argsort(jnp.argsort(x)), awkward(5000), "argsort-of-permutation"),
    "a zero of some rank": (lambda x: jnp.sort(x)[:, 25_000], awkward(4, 60_000), "select-bit-by-bit"),
    "a NaN of some rank": (lambda x: jnp.sort(x)[:, 57_000], awkward(4, 60_000), "select-bit-by-bit"),
    "threshold": (lambda x: lax.top_k(x, 15_000)[0][:, -1], awkward(4, 30_000), "select-from-top-k"),
    "first of random bits": (lambda x: jnp.argsort(x)[:, :2], awkward(100, 300, dtype="u4"), "argsort-as-top-k"),
    "top five": (is_in_top, awkward(300, 200), "membership-by-rank"),
    "argmax": (lambda x: x.argmax(1), awkward(200, 2003, nan=False), "argmax-in-passes"),
    "argmin with NaN": (lambda x: x.argmin(0), awkward(301, 2000), "argmin-in-passes"),
    "search": (lambda x: jnp.searchsorted(jnp.sort(x[:21]), x, "right"), awkward(9000), "search-by-comparing"),
    "search out of order": (lambda x: jnp.searchsorted(x[:30], x), awkward(9000), "search-by-comparing"),
}


def assert_identical(function, x, rule):
    result = optimize(lower(function, x), strict=True)
    assert rule in used_rules(result.report)
    for ours, theirs in zip(run(result.stablehlo, x), jax.tree.leaves(jax.jit(function)(x)), strict=True):
        np.testing.assert_array_equal(ours.view(f"u{ours.itemsize}"), np.asarray(theirs).view(f"u{ours.itemsize}"))


@pytest.mark.parametrize("name", CASES)
def test_results_have_the_same_bits(name):
    assert_identical(*CASES[name])


@pytest.mark.parametrize("name", ["short sort", "long sort", "long argsort", "ranks", "top five", "argmax", "search"])
def test_the_rules_fire_under_x64(name):
    function, x, rule = CASES[name]
    with jax.enable_x64():
        assert_identical(function, x.astype("f8"), rule)


def test_the_nearest_few_in_f64_are_found_in_passes():
    with jax.enable_x64():
        assert_identical(lambda x: jnp.argsort(x)[:, :3], awkward(50, 1000, dtype="f8"), "argsort-in-passes")


@pytest.mark.parametrize("mapped", [jax.vmap, lambda function: lambda xs: lax.map(function, xs)], ids=["vmap", "scan"])
@pytest.mark.parametrize("name", ["short sort", "long sort", "argmax", "search"])
def test_the_rules_fire_when_mapped(name, mapped):
    function, x, rule = CASES[name]
    assert_identical(mapped(function), np.stack([x, -x]), rule)


@pytest.mark.parametrize(("shape", "rule"), [((2000, 7), "argsort-by-ranks"), ((5000,), "argsort-as-packed-sort")])
def test_the_rules_fire_under_grad(shape, rule):
    assert_identical(jax.grad(lambda x: (jnp.sort(x) * jnp.arange(shape[-1])).sum()), awkward(*shape), rule)


def test_an_argsort_and_a_sort_of_one_array_sort_once():
    def function(x):
        return x[order := jnp.argsort(x)], jnp.sort(x), order

    assert optimize(lower(function, awkward(5000))).stablehlo.count("stablehlo.sort") == 1
