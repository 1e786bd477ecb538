"""Layouts and blocks of whole regions, and how users see restructurings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla.cli.main import main
from egraph_xla.restructuring.catalogue import NAMES
from tests.restructuring.forcing import checked, small_stakes
from tests.support import lower, normal, ops, optimized, used_rules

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
    assert [name for name in NAMES[1:] if "on" not in rows[name][:2]] == ["pack-carries"]
