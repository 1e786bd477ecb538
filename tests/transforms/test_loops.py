"""What is known of a loop, and the work that leaves it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla.transforms.editor import simplified
from egraph_xla.transforms.loops import with_loops_changed
from egraph_xla.transforms.sites import SiteMap, Sites
from tests.support import assert_close, normal, ops, used_rules
from tests.transforms.forcing import NAMES, EagerPrices, checked, small_stakes, transformed
from tests.transforms.programs import check_random_program

BEFORE, AFTER = "batch-before-loop", "batch-after-loop"
RECURRENT = normal(4, 5), normal(6, 4, 5), normal(5, 5) / 3, normal(5, 5) / 3


def ops_in_loops(graph):
    """Those that run only where a check fails are left out."""
    weights = graph.scope_weights()
    return [node.op for node, scope in zip(graph.nodes, graph.node_scopes(), strict=True) if weights[scope] > 1]


def recurrent(h, xs, w, u, reverse=False):
    return lax.scan(lambda h, x: (h := jnp.tanh(x @ w + h @ u), jnp.exp(h)), h, xs, reverse=reverse)


@pytest.mark.parametrize(
    ("start", "goes_on", "step", "trips"),
    [
        (0, lambda i: i < 7, 1, 7),
        (0, lambda i: i <= 7, 2, 4),
        (9, lambda i: i > 2, -3, 3),
        (9, lambda i: lax.le(np.int8(0), i), -1, 10),
        (5, lambda i: i < 5, 1, 0),
        (0, lambda i: i < 127, 2, None),  # it wraps around
        (0, lambda i: i < 7, -1, None),
        (0, lambda i: i != 7, 1, None),
    ],
)
def test_trip_counts_are_exact_or_unknown(start, goes_on, step, trips):
    def function(x):
        return lax.while_loop(lambda c: goes_on(c[0]), lambda c: (c[0] + step, c[1] * x), (np.int8(start), x))[1]

    found = []
    graph = simplified(transformed(function, normal(2), names=()).graph)
    with_loops_changed(graph, Sites(SiteMap(graph)), lambda loop: found.append(loop.trips()))
    assert found == [trips]


@pytest.mark.parametrize("reverse", [False, True])
def test_only_the_recurrence_stays(reverse):
    found = checked(lambda *args: recurrent(*args, reverse), *RECURRENT, names=(BEFORE, AFTER))
    inside = ops_in_loops(found.graph)
    assert (inside.count("DotGeneral"), inside.count("Exponential")) == (1, 0)


@pytest.mark.parametrize(("numerics", "dots"), [("standard", 2), ("exact", 4)])
def test_weight_gradients_leave_where_sums_may_be_regrouped(numerics, dots):
    gradient = jax.grad(lambda *args: recurrent(*args)[1].sum(), (2, 3))
    found = checked(gradient, *RECURRENT, names=(BEFORE, AFTER), numerics=numerics)
    assert ops_in_loops(found.graph).count("DotGeneral") == dots


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e4), ("f4", 1e30), ("f8", 1e15), ("f8", np.inf)])
@pytest.mark.parametrize("product", [jnp.matmul, lambda x, y: (y.T @ x.T).T, lambda x, y: x[:, :1] * y[:1]])
def test_a_running_balance_that_was_exact_stays_so(product, dtype, size, reverse):
    def function(bought, sold, fee, price):
        def step(net, own):
            return net + product(own[0], own[3]) + product(own[1], own[3]) + product(own[2], own[3]), None

        return lax.scan(step, jnp.zeros((4, 3), dtype), (bought, sold, fee, price), reverse=reverse)[0]

    random = np.random.default_rng(0)
    bought, fee, price = (2.0 ** random.integers(0, 4, shape) for shape in [(300, 4, 1), (300, 4, 1), (300, 1, 3)])
    args = [own.astype(dtype) for own in (size * bought, -size * bought, fee, price)]
    with jax.enable_x64():
        found = checked(function, *args, names=(AFTER,), tolerance=0)
    assert found.made


def test_a_compensated_sum_keeps_its_order():
    def kahan(xs):
        def add(carry, x):
            total = carry[0] + (term := x * x - carry[1])
            return (total, (total - carry[0]) - term), None

        return lax.scan(add, (xs[0] + 1e4, xs[0] * 0), xs)[0]

    assert "Reduce" not in {node.op for node in checked(kahan, normal(50, 2), names=(AFTER,), tolerance=0).graph.nodes}


@pytest.mark.parametrize("trips", [0, 1])
def test_short_loops(trips):
    h, xs, *weights = RECURRENT
    assert not checked(recurrent, h, xs[:trips], *weights, names=(BEFORE, AFTER)).made


def test_a_loop_that_may_exit_early_keeps_its_work():
    def function(xs):
        return lax.while_loop(
            lambda c: (c[0] < 8) & (c[1] < 3), lambda c: (c[0] + 1, c[1] + jnp.exp(xs[c[0]])), (0, 0.0)
        )

    assert not checked(function, normal(8), names=(BEFORE, AFTER)).made


def test_stacks_stay_within_the_bound_on_memory():
    def function(x, ts):
        return lax.scan(lambda c, t: (c * jnp.sin(t * x), None), x, ts)[0]

    found = transformed(function, normal(4096), normal(4096), names=(BEFORE, AFTER))
    assert max(node.type.nbytes for node in found.graph.nodes) < 1 << 20


@pytest.mark.parametrize("ordered", [False, True])
def test_effects_keep_their_count_and_order(monkeypatch, ordered):
    def function(h, xs, w):
        def step(h, x):
            jax.debug.callback(lambda value: seen.append(float(value)), h.sum(), ordered=ordered)
            return jnp.tanh(h + x @ w), jnp.exp(h)

        return lax.scan(step, h, xs)

    seen, args = [], RECURRENT[:3]
    expected = jax.block_until_ready(jax.jit(function)(*args))
    jax.effects_barrier()
    calls, seen = seen, []
    monkeypatch.setattr("egraph_xla.tuning.space.Prices", lambda *_: EagerPrices())
    monkeypatch.setattr("egraph_xla.transforms.transform.Step.saving", 1.0)
    ours = egraph_xla.jit(function, tune=False, strict=True, disable=["loops", "native"])
    assert_close(ours(*args), expected)
    jax.effects_barrier()
    assert ordered or {BEFORE, AFTER} <= used_rules(*ours.reports)  # a loop that carries a token is left as it is
    assert_close(np.array(seen), np.array(calls))


def test_scalars_that_are_updated_alike_become_a_vector():
    def function(rates, xs):
        def step(state, x):
            return [own * rates[at] + jnp.sin(x) for at, own in enumerate(state)], state[2]

        return lax.scan(step, [xs[0] + at for at in range(12)], xs)

    found = checked(function, normal(12) / 3, normal(9), names=("pack-carries",))
    assert ops_in_loops(found.graph).count("Multiply") == 1
    gradient = jax.grad(lambda *args: sum(function(*args)[0]))
    assert checked(gradient, normal(12) / 3, normal(9), names=("pack-carries",)).made


@pytest.mark.parametrize("partitionable", [False, True])
def test_random_bits_are_identical(partitionable):
    def function(data):
        def step(key, _):
            key, own = jax.random.split(key)
            return key, (jax.random.bits(own, (5,)), jax.random.randint(own, (), 0, 9))

        key = jax.random.wrap_key_data(data)
        each = jax.vmap(lambda at: jax.random.bits(jax.random.fold_in(key, at), (), np.uint8))(jnp.arange(33))
        return each, jax.random.uniform(key, (7, 9)), lax.scan(step, key, length=6)[1]

    names = set(NAMES) - {"write-out-short-loop"}  # forced, it would take the scan too
    with jax.threefry_partitionable(partitionable), small_stakes():
        found = checked(function, np.array([7, 2**32 - 1], np.uint32), names=names, tolerance=0)
    assert "unroll-hash-rounds" in found.made
    assert ops(found.text)["while"] == 1


@pytest.mark.parametrize("seeds", [range(4), range(4, 8)])
def test_random_loops(seeds):
    assert len(set().union(*map(check_random_program, seeds))) >= 3


def test_a_transform_can_be_made_for_one_loop_and_left_for_another():
    def function(*args):
        return recurrent(*args), recurrent(*args, True)

    loops = [node.origin for node in transformed(function, *RECURRENT, names=()).graph.nodes if node.op == "Opaque"]
    for site in loops:
        graph = checked(function, *RECURRENT, names=(BEFORE,), sites={site}).graph
        assert [node.origin for node in graph.nodes if node.op == "Opaque" and node.attrs[1].source < 0] == [site]
    assert len(loops) == 2
