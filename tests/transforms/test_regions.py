"""Layouts and blocks of whole regions, and how users see transforms."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla.cli.main import main
from egraph_xla.transforms import tiling
from tests.support import lower, normal, ops, optimized, used_rules
from tests.transforms.forcing import NAMES, checked, small_stakes

BLOCKS = "reduce-pairs-in-blocks"


def forces(x):
    apart = x[:, None] - x[None]
    return (apart / ((apart * apart).sum(-1, keepdims=True) + 1) ** 1.5).sum(1)


def kernel_times_vector(x, v):
    return jnp.exp(-((x[:, None] - x[None]) ** 2).sum(-1)) @ v


def nearest(x):
    distances = abs(x[:, None] - x[None] ** 2).sum(-1)
    return distances.argmin(1), distances.min(1)


@pytest.mark.parametrize("points", [64, 67])  # the last block of the second overlaps
@pytest.mark.parametrize("function", [forces, nearest, lambda x: kernel_times_vector(x, x[:, 0])])
def test_pairs_are_reduced_in_blocks(function, points):
    with small_stakes():
        found = checked(function, normal(points, 3), names=(BLOCKS,))
    assert max(node.type.size for node in found.graph.nodes) < points**2 / 4


def test_the_batch_goes_last_through_a_loop():
    def function(matrices, vectors):
        def step(v, _):
            v = jnp.einsum("bij,bj->bi", matrices, v)
            return v / jnp.linalg.norm(v, axis=1, keepdims=True), v[:, 0]

        return lax.scan(step, vectors, length=20)

    graph = checked(
        function, normal(256, 3, 3) / 5 + np.eye(3, dtype="f"), normal(256, 3), names=("batch-axis-last",)
    ).graph
    inside = [node for node, scope in zip(graph.nodes, graph.node_scopes(), strict=True) if scope > 0]
    assert {node.type.shape for node in inside if node.op in ("Multiply", "Divide")} == {(3, 256)}
    assert "DotGeneral" not in {node.op for node in inside}


def draws(data):
    return jax.random.uniform(jax.random.wrap_key_data(data), (300,))


@pytest.mark.parametrize(
    ("options", "is_made"),
    [
        ({}, True),
        ({"disable": ["unroll-hash-rounds"]}, False),
        ({"disable": ["restructurings"]}, False),
        ({"disable": ["*"]}, False),
        ({"disable": ["restructurings"], "enable": ["unroll-*"]}, True),
    ],
)
def test_they_are_reported_and_switched_by_name(options, is_made):
    result = optimized(draws, np.array([1, 2], np.uint32), tolerance=0, **options)
    assert ("unroll-hash-rounds" in used_rules(result.report)) == is_made
    assert ops(result.stablehlo)["while"] == (not is_made)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(egraph_xla.Error, match="pack-carries"):
        egraph_xla.optimize(lower(jnp.sin, normal(2)), disable=["pack-carrys"])


def test_they_are_listed_with_the_rules(capsys):
    assert main(["rules", "list", "--disable", "pack-carries"]) == 0
    rows = {row[0]: row[1:] for row in map(str.split, capsys.readouterr().out.splitlines()) if row}
    assert [name for name in NAMES if "on" not in rows[name][:2]] == ["pack-carries"]


def complex_normal(*shape):
    return (normal(*shape) + 1j * normal(*shape)).astype(np.complex64)


@pytest.mark.parametrize(
    "function",
    [
        lambda z, w, x: (z * w + z.conj()) * w - z,
        lambda z, w, x: (z * x.astype(z.dtype)).sum(0) @ w.T,
        lambda z, w, x: jnp.concatenate([z[:5] * w[3:8], jnp.pad(-w[:2] * 2j, ((1, 1), (0, 0)))]) * z[0],
        lambda z, w, x: abs(jnp.where(x > 0, z * w, z) / w),
        lambda z, w, x: lax.fori_loop(0, 3, lambda _, c: c * w / 2 + x, z),
        lambda z, w, x: jax.grad(lambda y: (z * y * w).real.sum())(x),
    ],
)
def test_complex_arithmetic_runs_by_parts(function):
    args = complex_normal(20, 32), complex_normal(20, 32), normal(20, 32)
    graph = checked(function, *args, names=("complex-by-parts",)).graph
    assert not [node for node in graph.nodes if node.op in ("Multiply", "DotGeneral") and node.type.dtype == "c64"]


def test_the_exact_tier_keeps_complex_products():
    z = complex_normal(20, 32)
    assert checked(lambda z: z * z, z, names=("complex-by-parts",), numerics="exact").made == set()


def energy(x):
    squares = ((x[:, None] - x[None] * 0.5) ** 2).sum(-1) + 1
    return (jnp.where(jnp.eye(len(x), dtype=bool), 0, 1 / squares) * jnp.triu(jnp.log(squares))).sum()


def kernel_on_both_sides(x):
    kernel = jnp.exp(-((x[:, None] - 2 * x[None]) ** 2).sum(-1))
    return kernel @ x, x.T @ kernel, kernel.max(1)


@pytest.mark.parametrize("points", [64, 67])  # the rows on which the last two blocks overlap count once
@pytest.mark.parametrize("function", [energy, jax.value_and_grad(energy), kernel_on_both_sides])
def test_pairs_are_summed_along_both_axes_in_blocks(function, points):
    with small_stakes(), mock.patch.object(tiling, "_LARGE", 4000):
        found = checked(function, normal(points, 3), names=("sum-in-blocks",))
    assert max(node.type.size for node in found.graph.nodes) < points**2 / 4


def test_an_infinity_in_overlapping_blocks_stays_one():
    x = abs(normal(67, 3))
    x[65] = np.inf
    with small_stakes():
        found = checked(lambda x: x[:, 0] @ jnp.sqrt(x[:, None, 1] + x[None, :, 2]), x, names=("sum-in-blocks",))
    assert found.made


@pytest.mark.parametrize(
    ("function", "numerics"),
    [
        (energy, "exact"),
        (lambda x: jnp.exp(x[:, None, 0] * x[None, :, 1]).max(), "standard"),
    ],
)
def test_what_is_no_sum_or_may_not_be_regrouped_stays_whole(function, numerics):
    with small_stakes():
        assert not checked(function, normal(64, 3), names=("sum-in-blocks",), numerics=numerics).made


def stencil(u):
    for _ in range(3):
        u = u[1:-1, 1:-1] * 0.5 + u[2:, 1:-1] * u[:-2, 1:-1] - u[1:-1, 2:] * u[1:-1, :-2] + 0.1
    return u


@pytest.mark.parametrize(("function", "stored"), [(stencil, 2), (lambda u: (u * u + 1) * (u * u + 1) - u * u, 0)])
def test_work_is_stored_only_where_a_fusion_would_repeat_it(function, stored):
    graph = checked(function, normal(128, 128) / 4, names=("store-repeated-work",)).graph
    assert sum(node.op == "Materialize" for node in graph.nodes) == stored


def test_rounds_on_two_words_are_not_stored_one_by_one():
    def rounds(x, y):
        for _ in range(30):
            x, y = x + y, (y * 8) ^ (x + y)
        return x, y

    graph = checked(rounds, *np.arange(8000, dtype="u4").reshape(2, -1), names=("store-repeated-work",)).graph
    assert 0 < sum(node.op == "Materialize" for node in graph.nodes) <= 12


@pytest.mark.parametrize("side, is_stored", [(24, False), (128, True)])
def test_without_a_race_a_loop_of_small_values_gets_no_stores(side, is_stored):
    def steps(u):
        return lax.fori_loop(0, 50, lambda _, u: jnp.pad(stencil(u), 3) / 9, u)

    report = egraph_xla.optimize(lower(steps, normal(side, side)), tune=False).report
    assert ("store-repeated-work" in used_rules(report)) == is_stored


@pytest.mark.parametrize("name", ["fold-long-reductions", "store-before-reductions"])
def test_reductions_keep_their_values_and_their_nan(name):
    x = normal(3, 700, 40)
    x[1, 699, 5] = np.nan
    assert checked(lambda x: (jax.nn.logsumexp(x * 2, 1), jnp.tanh(x * x + 1).min((0, 1))), x, names=(name,)).made == {
        name
    }


@pytest.mark.parametrize(
    ("shape", "turned"), [((300, 6), (6, 300)), ((2, 300, 7, 1), (2, 7, 1, 300)), ((6, 300), None), ((300, 2), None)]
)
def test_a_long_kernel_runs_along_its_longest_axis(shape, turned):
    def function(x, scale):
        y = x * scale
        for step in range(70):
            y = y * 0.9 + x * step
        return y, y.sum(0)

    graph = checked(function, normal(*shape), normal(shape[-1]), names=("turn-long-kernels",)).graph
    assert {node.type.shape for node in graph.nodes if node.op == "Add"} == {turned or shape}
