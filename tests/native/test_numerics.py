"""What kernels keep of the promises in docs/numerics.md, and the ops that no random program holds."""

import ctypes.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from jaxlib.mlir import ir

from egraph_xla.ir.graph import PARAMETER, ROOT, Graph, Node
from egraph_xla.ir.types import type_of
from egraph_xla.lowering.native.kernel import write_kernel
from egraph_xla.lowering.simplifier_probe import xla_merges
from egraph_xla.ops import evaluate, infer
from egraph_xla.ops.kernels import Forms
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.search.outcome import Variation
from egraph_xla.search.settings import make_settings
from egraph_xla.tuning import for_kernels
from egraph_xla.tuning.space import Space
from egraph_xla.tuning.task import TuningTask
from tests.native import forcing
from tests.support import assert_close, chain, jit, lower, normal, optimize, run, used_rules

TRUTHS = {
    "Exponential": np.exp,
    "ExponentialMinusOne": np.expm1,
    "Log": np.log,
    "LogPlusOne": np.log1p,
    "Tanh": np.tanh,
    "Logistic": lambda x: 1 / (1 + np.exp(-x)),
    "Sine": np.sin,
    "Cosine": np.cos,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Tan": np.tan,
    "Exp2": np.exp2,
    "Log2": np.log2,
    "Cbrt": np.cbrt,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Erf": lambda x: from_c("erfl", x),
    "Erfc": lambda x: from_c("erfcl", x),
    "Lgamma": lambda x: np.where(x < 0, from_c("lgamma", x, Double), from_c("lgammal", x)),  # C's own below 0
}


class LongDouble(ctypes.c_longdouble):
    """ctypes would round a plain one to a float."""


class Double(ctypes.c_double):
    pass


def from_c(name, x, type=LongDouble):
    function = ctypes.CFUNCTYPE(type, type)((name, ctypes.CDLL(ctypes.util.find_library("m"))))
    return np.frombuffer(b"".join(bytes(function(type(own))) for own in x.astype(float)), type._type_)


def alone(op, *arrays, attrs=()):
    types = tuple(map(type_of, arrays))
    nodes = [Node(PARAMETER, (), (ROOT, at), type) for at, type in enumerate(types)]
    nodes.append(Node(op, tuple(range(len(types))), attrs, type := infer(op, types, attrs)))
    nodes += [Node("Part", (len(types),), (at,), part) for at, part in enumerate(type.parts)]
    graph = Graph(tuple(nodes), tuple(range(len(types) + bool(type.parts), len(nodes))))
    return forcing.Guarded(graph, forcing.PROCESSORS[1], Forms(((op, types[0].dtype),)))(arrays)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="needs a wider type for the truth")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", TRUTHS)
def test_a_function_is_within_4_ulp_and_the_same_in_every_lane(op, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    with np.errstate(all="ignore"):
        sizes = [random.uniform(0, top, 30_000) for top in (1, 4, 1.1 * np.log(info.max))]
        sizes += [np.exp(random.uniform(np.log(info.tiny), np.log(info.max), 30_000)), [0, 1, np.inf, np.nan]]
        x = np.concatenate([*sizes, *map(np.negative, sizes), sizes[1][:1]]).astype(dtype)
        (found,), truth = alone(op, x), TRUTHS[op](x.astype(np.longdouble))
        rounded = truth.astype(dtype)
        is_normal = (abs(rounded) >= 4 * info.tiny) & np.isfinite(rounded)
        assert (abs(found - truth) / np.spacing(abs(rounded)))[is_normal].max() <= 4
    np.testing.assert_allclose(found[~is_normal], rounded[~is_normal], rtol=0, atol=4 * info.tiny)
    is_exact = (x == 0) | ((x == 1) & (op in ("Log", "Log2", "Acosh", "Lgamma", "Cbrt", "Exp2")))
    assert found[is_exact].tobytes() == rounded[is_exact].tobytes() or np.isnan(rounded[is_exact]).any()
    assert found[-1].tobytes() == found[30_000].tobytes()  # alone, and in a vector


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64])
def test_a_long_sum_does_not_drift(dtype):
    x = np.full(200_003, 0.1, dtype)
    (total,), (square,) = alone("Reduce", x, attrs=("Add", (0,))), alone("DotGeneral", x, x, attrs=("a,a->", "DEFAULT"))
    exact = x[0].astype(np.clongdouble)
    for found, term in ((total, exact), (square, exact * exact)):
        assert abs(found / (len(x) * term) - 1) <= 2 * np.finfo(dtype).eps


def test_no_chain_of_a_sum_is_longer_than_in_xlas_tree():
    x = np.tile(np.linspace(1, 2, 512, dtype=np.float32), (64, 1))
    np.testing.assert_array_equal(*alone("Reduce", x, attrs=("Add", (0,))), 64 * x[0])


def test_a_long_sum_keeps_its_infinity():
    x = np.r_[np.ones(5000), np.inf]
    assert alone("Reduce", x, attrs=("Add", (0,))) == [np.inf]


def test_a_short_sum_has_the_same_bits_whatever_it_is_fused_with():
    def sums(x, y):
        return x.sum(1), lax.optimization_barrier(x.T).sum(0), (x * y).sum(1), (x * y)[7].sum()

    first, *others, one = forcing.run(lower(sums, x := normal(40, 13), y := np.ones_like(x)), x, y)
    assert all(own.tobytes() == first.tobytes() for own in others) and one == first[7]


@pytest.mark.parametrize("offset", [0, 1e12])
def test_a_guard_takes_the_fast_form_or_the_written_one(offset):
    differences = np.eye(200, k=1)[:-1] - np.eye(200)[:-1]
    args = [own.astype(float) for own in (differences if offset else normal(199, 200), normal(200, 200), normal(200))]
    args[1] += offset
    with jax.enable_x64():
        program = load(lower(chain, *args))
    with program.module.context, ir.Location.unknown():
        space = Space(TuningTask(program, *read_function(program), make_settings(tune=False), None))
        graph = space.graph(space.propose(Variation()))
    assert "Guarded" in {node.op for node in graph.nodes}
    assert_close(forcing.Guarded(graph, forcing.PROCESSORS[1])(args), chain(*args), 1e-12)


def test_an_exponent_that_is_computed_from_constants_needs_no_call_of_pow():
    def function(x):
        return lax.scan(lambda c, own: ((c + own) ** lax.sub(-1.5, 1.0), None), 0.0, x)[0]

    x = np.abs(normal(4000)) + 1
    program, settings = load(lower(function, x)), make_settings(tune=False)._replace(has_kernels=True)
    with program.module.context, ir.Location.unknown():
        space = Space(TuningTask(program, *read_function(program), settings, None))
        graph = space.graph(for_kernels.in_kernels(space, frozenset()))
    (kernel,) = (node for node in graph.nodes if node.op == "Kernel")
    assert "pow" not in write_kernel(*kernel.attrs, forcing.PROCESSORS[1]).ir
    assert_close(jit(function, strict=True)(x), function(x), 1e-6)


def test_a_function_gives_the_same_inside_a_loop_and_after_an_op_of_xla():
    def function(x):
        inside = lax.scan(lambda c, own: (c * 0.5 + own, jnp.tanh(own) + jnp.exp(own) * 0), 0.0, x)[1]
        return inside, jnp.tanh(jnp.where(jnp.fft.rfft(inside).real.sum() < jnp.inf, x, 0))

    fast = jit(function, strict=True, disable="batch-*")
    np.testing.assert_array_equal(*fast(normal(4000)))
    assert "native" in used_rules(*fast.reports)


def test_a_pair_is_merged_where_xla_merges_it():
    def step(x, _):
        large = x + 100
        pairs = jnp.log(jnp.exp(large)), jnp.exp(large) * jnp.exp(-x - 99), jnp.exp(large) / jnp.exp(large - 1)
        return x * 0.5, (*pairs, jnp.exp(large) ** (0.01 + 0 * x), (large * 1e37) * 1e-35)

    def function(x):
        return lax.scan(step, x, None, 300)[1]

    fast, expected = jit(function, strict=True, disable="batch-*"), jax.jit(function)(x := normal(3))
    assert set(np.isfinite(expected).flat) == {xla_merges()}
    np.testing.assert_allclose(fast(x), expected, rtol=1e-4)
    assert "native" in used_rules(*fast.reports)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_is_exact(dtype):
    random = np.random.default_rng(0)
    x, y = (random.standard_normal(9000) * 10.0 ** random.uniform(-size, size, 9000) for size in (30, 3))
    x, y = np.r_[y * random.integers(-999, 999, 9000), x].astype(dtype), np.r_[y, y].astype(dtype)
    assert alone("Remainder", x, y)[0].tobytes() == np.fmod(x, y).tobytes()


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32])
def test_integers_divide_exactly_in_vectors(dtype):
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    x, y = (random.integers(limits.min, limits.max, 4000, dtype, True) >> np.arange(4000) % limits.bits for _ in "xy")
    x, y = np.r_[x, x // 3 * 3, limits.min].astype(dtype), np.r_[y, x // 3, -1].astype(dtype)
    for op in ("Divide", "Remainder"):
        np.testing.assert_array_equal(*alone(op, x, y), evaluate(op, [x, y], ()))


@pytest.mark.parametrize("op", ["Maximum", "Minimum"])
def test_an_extremum_keeps_each_nan_and_orders_the_zeros(op):
    x, y = (own.ravel() for own in np.meshgrid(*[[0.0, -0.0, 1.5, -2.0, np.inf, -np.inf, np.nan, -np.nan]] * 2))
    (found,), expected = alone(op, x, y), evaluate(op, [x, y], ())
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(*(np.signbit(own[own == 0]) for own in (found, expected)))


def test_the_size_of_a_complex_number_does_not_overflow_on_its_way():
    z = np.outer(10.0 ** np.arange(-300, 301, 10), [3 + 4j, 1, 1j, 1 + 1e-200j]).ravel()
    np.testing.assert_allclose(*alone("Abs", z), abs(z), 4e-16)


def test_functions_of_the_highest_accuracy_stay_in_their_loop():
    def function(x):
        highest = {"accuracy": lax.AccuracyMode.HIGHEST}
        return lax.fori_loop(0, 500, lambda _, x: lax.log1p(lax.exp(-x, **highest), **highest), x)

    fast = jit(function, strict=True)
    assert_close(fast(x := normal(5)), function(x), 1e-6)
    assert "stablehlo.exponential" not in fast.reports[0].opaque_ops and "native" in used_rules(*fast.reports)
    assert optimize(lower(function, x)).stablehlo.count("HIGHEST") >= 2


def test_a_table_that_reads_no_argument_is_computed_in_the_kernel():
    def function(x):
        return x * jnp.sin(jnp.arange(300.0)[:, None] * jnp.arange(7.0)).sum(1)

    graph = forcing.outlined(forcing.graph_of(lower(function, x := normal(300))))
    assert {"Sine", "Reduce"}.isdisjoint(node.op for node in graph.nodes)
    assert_close(*forcing.run(lower(function, x), x), function(x), 1e-5)


def test_an_infinite_pivot_leaves_zeros_below_it():
    a = np.full((2, 3, 3), np.inf, np.float32)
    (factor,) = forcing.run(lower(jnp.linalg.cholesky, a), a)
    np.testing.assert_array_equal(factor, np.where(np.eye(3), a, 0))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_long_reduction_of_halves_runs_in_threads(dtype):
    x = normal(700, 130, dtype=dtype)
    np.testing.assert_array_equal(*alone("Reduce", x, attrs=("Maximum", (0,))), x.max(0))


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (7, 1), (5, 30, 2)])
def test_a_tridiagonal_solve_pivots_as_lapack_does(shape):
    diagonals = [normal(*shape[:-1], dtype=np.float64) for _ in range(3)]
    diagonals[1][..., 1::2] = 0
    operands = *diagonals, normal(*shape, dtype=np.float64)
    assert_close(alone("TridiagonalSolve", *operands), evaluate("TridiagonalSolve", operands, ()), 1e-10)
    singular = [np.zeros_like(own) for own in operands]
    np.testing.assert_array_equal(alone("TridiagonalSolve", *singular)[1], np.ones(shape[:-2]))


@pytest.mark.parametrize(("length", "k"), [(40, 5), (300, 1), (300, 8)])
def test_a_short_top_k_keeps_the_first_of_equals(length, k):
    x = np.round(normal(3, length))
    x[1], x[2, ::50] = -np.inf, np.nan
    for found, expected in zip(alone("TopK", x, attrs=(k,)), evaluate("TopK", [x], (k,)), strict=True):
        assert found.tobytes() == expected.tobytes()


def test_the_rare_ops_are_read_written_and_run_as_jax_means_them():
    def function(x, n):
        unary = jnp.sinh, jnp.cosh, jnp.arctan, jnp.arcsinh, jnp.exp2, special.erfc, special.gammaln, special.digamma
        solved = lax.linalg.tridiagonal_solve(x.at[0].set(0), x + 9, x.at[-1].set(0), jnp.stack([x, -x], 1))
        others = jnp.log2(abs(x)), jnp.arctanh(x / 9), jnp.arccosh(abs(x) + 1), lax.lt(x, x[::-1]), solved
        drawn = jax.random.normal(jax.random.key(n[0]), (5,))
        return [f(x) for f in unary], others, drawn, lax.clz(n), lax.population_count(n), jnp.nextafter(x, 0) - x

    args = normal(11), np.arange(-5, 6, dtype=np.int32) ** 7
    lowered, expected = lower(function, *args), jax.jit(function)(*args)
    result = optimize(lowered, strict=True)
    assert set(result.report.opaque_ops) <= {"stablehlo.while"}
    assert_close(run(result.stablehlo, *args), expected, 1e-5)
    assert_close(forcing.run(lowered, *args), expected, 1e-5)
