"""Large nests and mapped loops, which run in parts. Every buffer lies beside a guard page."""

import re
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from egraph_xla.lowering.native import machine
from egraph_xla.lowering.native.schedule import Schedule
from tests.native import forcing
from tests.support import as_written, assert_close, lower, normal


def convolve(x, w, strides=(1, 1), layout=("NHWC", "HWIO", "NHWC"), **options):
    return lax.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=layout, **options)


def with_gradients(function):
    def both(*args):
        result, back = jax.vjp(function, *args)
        return result, back(result)

    return both


def pooled(x):
    return lax.reduce_window(jnp.round(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 3, 1), "VALID")


NESTS = {
    "sums": (lambda x: (x.sum(), x.sum(0), (x * x).sum(1), jnp.tanh(x), x.max(0)), [(1031, 77)]),
    "first of the largest": (lambda x: (jnp.round(x).argmax(), jnp.round(x).argmax(0)), [(2003, 41)]),
    "transposes": (lambda x, y: (x.T + 1, y.transpose(2, 0, 1)), [(204, 132), (9, 52, 76)]),
    "products in panels": (with_gradients(jnp.matmul), [(131, 75), (75, 384)]),
    "products in blocks": (lambda x, y: (x.T @ y, x[:, 0] @ y), [(2311, 19), (2311, 29)]),
    "products of halves": (lambda x: ((y := jnp.round(x).astype("bfloat16")) @ y.T).astype("f4"), [(70, 50)]),
    "a convolution": (with_gradients(lambda x, w: convolve(x, w, (2, 1))), [(9, 15, 13, 7), (3, 2, 7, 19)]),
    "one in groups": (
        with_gradients(lambda x, w: convolve(x, w, (1, 1), ("NCHW", "OIHW", "NCHW"), feature_group_count=3)),
        [(5, 6, 17, 13), (27, 2, 3, 3)],
    ),
    "pooling": (with_gradients(pooled), [(19, 23, 25, 33)]),
}


@pytest.mark.parametrize("name", NESTS)
def test_the_number_of_threads_changes_no_bit(name):
    function, shapes = NESTS[name]
    args, processor = [normal(*shape) for shape in shapes], forcing.PROCESSORS[list(NESTS).index(name) % 3]
    kernel = forcing.Guarded(forcing.graph_of(lower(function, *args)), processor)
    alone, together = (kernel(args, threads > 1, threads) for threads in (1, 5))
    assert kernel.pool.tasks
    assert [own.tobytes() for own in alone] == [own.tobytes() for own in together]
    assert_close(together, as_written(function, *args), 1e-5)


def test_equal_layers_share_their_code():
    def layers(x, *weights):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    def routines(count):
        graph = forcing.graph_of(lower(layers, *(args := [normal(64, 64) / 8 for _ in range(count + 1)])))
        kernel = forcing.Guarded(graph, forcing.PROCESSORS[1])
        assert_close(kernel(args), layers(*args), 1e-5)
        return len(re.findall("define internal void @routine", kernel.source.ir))

    assert routines(1) == routines(7) == 2


def filtered(x, w):
    def step(x, t):
        factor = jnp.linalg.cholesky(w @ w.T + jnp.diag(1 + x * x))
        x = jnp.tanh(jnp.diag(factor) * x + w[t % 4]).at[jnp.array([0, 2])].add(0.1)
        return lax.cond(t % 3 == 0, lambda: x[::-1], lambda: x / 2), x.sum()

    return lax.scan(step, x, jnp.arange(9))


def halved(x, w):
    return lax.while_loop(lambda own: abs(own[0]).sum() > 0.1, lambda own: (own[0] / 2, own[1] + w[0, 0]), (x, 0.0))


def until_all_are_small(x, w):
    return lax.while_loop(lambda x: (abs(x).sum(1) > 0.1).any(), lambda x: x / 2, x)


def centred(x, w):
    return lax.fori_loop(0, 9, lambda _, x: jnp.tanh(x @ w) - x.mean(0), x)


@pytest.mark.parametrize(
    ("function", "lanes_are_apart"),
    [
        (jax.vmap(filtered, (0, None)), True),
        (jax.vmap(halved, (0, None)), True),
        (lambda x, w: (lambda y: y * y.mean(0))(jax.vmap(filtered, (0, None))(x, w)[0]), True),
        (until_all_are_small, False),
        (centred, False),
    ],
)
@pytest.mark.parametrize("lanes", [40, 96])
def test_a_loop_runs_in_blocks_only_if_its_lanes_never_meet(function, lanes_are_apart, lanes):
    args = normal(lanes, 4) * 2 ** np.arange(lanes, dtype="f4")[:, None] ** 0.5, normal(4, 4)
    lowered, expected = lower(function, *args), jax.jit(function)(*args)
    with forcing.in_tiny_parts():
        kernel = forcing.Guarded(forcing.graph_of(lowered), forcing.PROCESSORS[lanes // 96])
        assert_close(forcing.run(lowered, *args), expected)
    assert_close(kernel(args), expected)
    assert any(node.op == "Kernel" for node in kernel.prepared.nodes) == lanes_are_apart


FINISHED_PRODUCTS = {
    "a bias": lambda x, w, c: jnp.maximum(x @ w + c[0], 0),
    "a running sum": lambda x, w, c: lax.fori_loop(0, 3, lambda i, c: c - (x * i) @ w, c),
    "a convolution": lambda x, w, c: lax.conv(x[..., None], w.T[..., None], (1,), "VALID") * c[..., None],
}


@pytest.mark.parametrize("processor", forcing.PROCESSORS, ids=str)
@pytest.mark.parametrize(("terms", "columns"), [(5, 67), (1100, 320)])
@pytest.mark.parametrize("name", FINISHED_PRODUCTS)
def test_a_product_is_finished_in_its_registers(name, terms, columns, processor):
    function, args = FINISHED_PRODUCTS[name], (normal(71, terms), normal(terms, columns), normal(71, columns))
    kernel = forcing.Guarded(forcing.graph_of(lower(function, *args)), processor)
    assert len(Schedule(kernel.prepared).products) == 1
    assert_close(kernel(args), function(*args), 1e-5)


def test_calls_that_overlap_do_not_share_the_memory_that_is_kept():
    def function(x):
        table = lax.optimization_barrier(x[:, None] * x)
        return (table * table.T).sum(1)

    cases = [normal(size) for size in (2100, 2100, 2300, 2100)]
    executables = [forcing.compiled(lower(function, x).as_text(), machine.processor()) for x in cases]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda own, x: own.results([jnp.asarray(x)]), executables * 5, cases * 5)
    for result, x in zip(found, cases * 5, strict=True):
        assert_close(result, x * x * (x @ x), 1e-5)
