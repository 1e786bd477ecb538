"""A layer that a large program repeats is searched once, and a search ends by itself on deep programs."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.search import job, repeats
from tests.support import lower, normal, ops, optimized, used_rules

LAYERS = 12
WEIGHTS = [(normal(256, 256) / 10, normal(256, 256) / 10) for _ in range(LAYERS)]


@pytest.fixture
def any_size(monkeypatch):
    """The search runs here, so that it sees the lower thresholds."""
    monkeypatch.setattr(repeats, "_LARGE_GRAPH", 0)
    monkeypatch.setattr(repeats, "_LEAST_SAVED_BY_A_PART", 10)
    monkeypatch.setattr(job, "send_progress", lambda _: None)
    monkeypatch.setattr("egraph_xla.tuning.task.run_search", lambda *given: job.search(*given[:3]))


def network(weights, x, scale):
    for a, b in weights:
        x = x + jnp.tanh(a @ b @ x) * scale
    return x


def parts_of(function, *args):
    program = load(lower(function, *args))
    return repeats.repeated_parts(read_function(program)[0])


def test_each_copy_of_a_layer_gets_its_change(any_size):
    args = WEIGHTS, normal(256), normal()
    assert max(len(part.copies) for part in parts_of(network, *args)) >= LAYERS - 2
    report = optimized(network, *args).report
    assert sum("regroup-products" in change.rules for change in report.changes) == LAYERS
    assert {rule.name: rule.status for rule in report.rules}["regroup-products"] == "used"


def test_layers_that_differ_in_a_constant_are_told_apart(any_size):
    def scaled(weights, x):
        for at, (a, b) in enumerate(weights):
            x = x + jnp.tanh(a @ b @ x) * (at % 2)
        return x

    assert [len(part.copies) <= LAYERS // 2 for part in parts_of(scaled, WEIGHTS, normal(256))] == [True] * 3
    optimized(scaled, WEIGHTS, normal(256))


def test_a_gradient_and_the_loops_around_it_keep_their_values(any_size):
    def train(weights, x):
        x = lax.fori_loop(0, 3, lambda _, y: jnp.sin(weights[0][0] @ y), x)
        value, gradient = jax.value_and_grad(lambda w: (network(w, x, 0.5) ** 2).sum())(weights)
        return gradient, lax.cond(value > 0, lambda: gradient[3][0].T.T, lambda: weights[0][0])

    assert parts_of(train, WEIGHTS, normal(256))
    optimized(train, WEIGHTS, normal(256), tolerance=1e-3)


def test_a_small_program_is_searched_whole():
    assert parts_of(network, WEIGHTS, normal(256), normal()) == []


def test_a_fact_reaches_the_end_of_a_long_chain():
    def chain(x):
        x = abs(x)
        for _ in range(40):
            x = jnp.sqrt(x + 1)
        return x**1.5

    report = optimized(chain, normal(4096)).report
    assert (report.stop_reason, "half-power" in used_rules(report)) == ("saturated", True)


def test_a_slice_that_saves_work_goes_all_the_way():
    def last_row(x):
        for _ in range(12):
            x = jnp.tanh(x)
        return x[-1]

    result = optimized(last_row, normal(256, 256))
    assert (ops(result.stablehlo)["tanh"], result.stablehlo.count("256x256")) == (12, 2)


def test_slices_of_values_that_are_read_whole_do_not_fill_the_e_graph():
    report = optimized(lambda x: lax.associative_scan(lambda a, b: a * b + b, x), normal(1024, 16) / 4).report
    assert report.stop_reason == "saturated"
    assert report.egraph_nodes < 15 * report.ops_before


def test_factors_that_cancel_do_not_keep_the_search_going():
    def halves(x, s):
        two = jnp.float32(2)
        return (x / two * two * jax.nn.sigmoid(s).astype(bool) * two) @ x[0]

    assert optimized(halves, normal(50, 2500), normal()).report.stop_reason == "saturated"
