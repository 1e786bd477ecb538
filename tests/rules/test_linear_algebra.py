"""Factorizations and solves: that they are recognised, that their rules fire, and that they are as accurate as LAPACK."""

from collections import Counter

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sl
import numpy as np
import pytest
from jax import lax
from jax.numpy.linalg import cholesky, inv, slogdet, solve

from egraph_xla.ir.graph import OPAQUE
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from tests.support import lower, optimize, optimized, run, used_rules

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype="f4"):
    return RANDOM.standard_normal(shape).astype(dtype)


def conditioned(batch, size, condition=10.0, dtype="f4", symmetric=False):
    left, right = (np.linalg.qr(normal(*batch, size, size, dtype="f8"))[0] for _ in range(2))
    return ((left * np.geomspace(1, 1 / condition, size)) @ (left if symmetric else right).mT).astype(dtype)


def graph_ops(source):
    program = load(source)
    nodes = read_function(program)[0].nodes
    return Counter(node.attrs[1].name if node.op == OPAQUE else node.op for node in nodes)


A, BATCH, DEFINITE = conditioned((), 5), conditioned((3, 2), 5), conditioned((3,), 5, symmetric=True)
CALLS = {
    "solve": (solve, [A, normal(5)], {"Lu": 1, "LuSolve": 1}),
    "batch": (solve, [BATCH, normal(3, 2, 5, 4)], {"Lu": 1, "LuSolve": 1}),
    "mapped sides": (jax.vmap(solve, (None, 0)), [A, normal(7, 5)], {"Lu": 1, "LuSolve": 1}),
    "gradient": (jax.grad(lambda a, b: solve(a, b).sum()), [A, normal(5)], {"Lu": 1, "LuSolve": 2}),
    "all of one": (lambda a, b: (inv(a), solve(a, b), slogdet(a)), [A, normal(5)], {"Lu": 1, "LuSolve": 2}),
    "log-determinant": (jax.grad(lambda a: slogdet(a)[1].sum()), [BATCH], {"Lu": 1, "LuSolve": 1}),
    "complex": (solve, [A * (1 + 2j), normal(5, dtype="c8")], {"Lu": 1, "LuSolve": 1}),
    "cholesky": (jax.grad(lambda a: cholesky(a).sum()), [DEFINITE], {"Cholesky": 1, "TriangularSolve": 2}),
}


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("name", CALLS)
def test_library_calls_are_read_as_ops_and_written_as_they_came(name, platform):
    function, args, expected = CALLS[name]
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))
    result = optimize(lowered, disable="*", strict=True)
    for found in (graph_ops(lowered), graph_ops(result.stablehlo)):
        assert {op: found[op] for op in expected} == expected
        assert not any(op.startswith("stablehlo.") for op in found)
    assert ("lapack" in result.stablehlo, "cusolver" in result.stablehlo) == (platform == "cpu", platform == "cuda")
    if platform == "cpu":
        optimized(function, *args, disable="*")


def test_calls_are_recognised_in_hlo_too():
    found = graph_ops(lower(lambda a, b: (solve(a, b), cholesky(a)), DEFINITE, normal(3, 5, 2)).as_text("hlo"))
    assert (found["Lu"], found["LuSolve"], found["Cholesky"], found["stablehlo.custom_call"]) == (1, 1, 1, 0)


@pytest.mark.parametrize(("tiles", "recognised"), [("", 1), ("dense<[2, 2]> : tensor<2xindex>", 0)])
def test_a_call_is_recognised_unless_its_result_is_tiled(tiles, recognised):
    text = lower(cholesky, DEFINITE).as_text()
    found = graph_ops(text.replace("result_layouts =", f"result_tilings = [[{tiles}], []], result_layouts ="))
    assert (found["Cholesky"], found["stablehlo.custom_call"]) == (recognised, 1 - recognised)


def test_a_loop_that_only_looks_like_the_swaps_is_not_taken_for_them():
    def almost(a):
        swaps = lax.linalg.lu(a)[1]
        return lax.fori_loop(0, 5, lambda i, p: p.at[i].set(p[swaps[i]]).at[swaps[i]].set(p[0]), jnp.arange(5))

    assert graph_ops(optimized(almost, A).stablehlo)["stablehlo.while"] == 1


def test_pure_calls_are_shared_hoisted_and_dropped():
    def function(a, xs):
        def step(total, x):
            return total + jnp.linalg.eigh(a)[0] * x + jnp.linalg.eigvalsh(a), None

        return lax.scan(step, xs[0], xs)[0]

    text = optimized(function, DEFINITE[0], normal(6, 5), disable="restructurings").stablehlo
    assert text.count("syevd") == 1
    assert text.index("syevd") < text.index("stablehlo.while")
    both = lower(lambda a: (jnp.linalg.eigh(a)[0], a), A).as_text().replace("public @main", "private @both")
    main = """func.func public @main(%a: tensor<5x5xf32>) -> tensor<5x5xf32> {
        %0:2 = call @both(%a) : (tensor<5x5xf32>) -> (tensor<5xf32>, tensor<5x5xf32>)
        return %0#1 : tensor<5x5xf32> } }"""
    assert "syevd" not in optimize(both.rstrip().removesuffix("}") + main, strict=True).stablehlo


def test_a_call_with_other_layouts_is_left_as_it_is():
    text = lower(cholesky, DEFINITE[0]).as_text().replace("dense<[0, 1]>", "dense<[1, 0]>")
    assert graph_ops(text)["Cholesky"] == 0


def test_the_determinant_of_a_triangle_needs_no_factorization():
    for triangle, part in ((jnp.triu, slice(2)), (jnp.tril, 1)):
        function = lambda a, own=triangle, part=part: slogdet(own(a) + 3 * jnp.eye(200))[part]  # noqa: E731
        assert "lapack" not in optimized(function, conditioned((), 200)).stablehlo


LARGE, SIDE, FACTORS = conditioned((), 200), normal(200), [conditioned((), 10), conditioned((), 20)]
STRUCTURED = {
    "inverse": (lambda a, b: inv(a) @ b, [conditioned((), 256), normal(256)], "dot-of-solve"),
    "inverse from the left": (lambda a, b: b @ inv(a), [LARGE, SIDE], "dot-of-solve"),
    "definite inverse": (
        lambda a, b: sl.cho_solve(sl.cho_factor(a @ a.T), jnp.eye(200)) @ b,
        [LARGE, SIDE],
        "dot-of-triangular-solve",
    ),
    "diagonal": (lambda d, b: solve(jnp.diag(d), b), [SIDE + 9, SIDE], "solve-with-diagonal"),
    "triangle": (lambda a, b: solve(jnp.tril(a) + 3 * jnp.eye(200), b), [LARGE, SIDE], "solve-with-triangle"),
    "kronecker": (lambda a, b, y: solve(jnp.kron(a, b), y), [*FACTORS, SIDE], "solve-with-kronecker"),
    "with an identity": (lambda b, y: solve(jnp.kron(jnp.eye(10), b), y), [FACTORS[1], SIDE], "solve-with-kronecker"),
    "its determinant": (lambda a, b: slogdet(jnp.kron(a, b))[1], FACTORS, "determinant-of-kronecker"),
}
SMALL = {
    "small solve": (solve, [conditioned((2000,), 4), normal(2000, 4, 1)], "inline-solve"),
    "small cholesky": (cholesky, [conditioned((2000,), 3, symmetric=True)], "inline-cholesky"),
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_structure_is_used(name):
    function, args, rule = STRUCTURED[name]
    assert rule in used_rules(optimized(function, *args, tolerance=1e-3).report)


def transformed(how, function, args):
    stacked = [np.stack([x, 2 * x]) for x in args]
    if how == "x64":
        return function, [x.astype("f8") for x in args]
    if how == "grad":
        return jax.value_and_grad(lambda *own: jnp.sin(function(*own)).sum(), len(args) - 1), args
    return jax.vmap(function) if how == "vmap" else lambda *xs: lax.map(lambda own: function(*own), xs), stacked


@pytest.mark.parametrize("how", ["x64", "vmap", "grad", "scan"])
@pytest.mark.parametrize("name", ["inverse", "kronecker", *SMALL])
def test_the_rules_fire_under_transformations(name, how):
    function, args, rule = (STRUCTURED | SMALL)[name]
    function, args = transformed(how, function, args)
    with jax.enable_x64(how == "x64"):
        assert rule in used_rules(optimized(function, *args, tolerance=2e-3).report)


def residual(a, x, b):
    a, x, b = (np.asarray(own, np.longdouble) for own in (a, x, b))
    sizes = [np.sqrt((own**2).sum((-1, -2))) for own in (a @ x - b, a, x)]
    return (sizes[0] / sizes[1] / sizes[2]).max()


def both(function, *args, rule):
    with jax.enable_x64():
        result = optimize(lower(function, *args), strict=True)
        assert rule in used_rules(result.report)
        return run(result.stablehlo, *args)[0], np.asarray(jax.jit(function)(*args))


@pytest.mark.parametrize(("dtype", "condition"), [("f4", 1e6), ("f8", 1e12)])
def test_residuals_are_within_ten_times_those_of_lapack(dtype, condition):
    for size in (3, 8):
        a, b = conditioned((3000,), size, condition, dtype), normal(3000, size, 1, dtype=dtype)
        ours, theirs = both(solve, a, b, rule="inline-solve")
        assert residual(a, ours, b) <= 10 * residual(a, theirs, b)
    a = conditioned((3000,), 4, condition, dtype, symmetric=True)
    ours, theirs = both(cholesky, a, rule="inline-cholesky")
    assert residual(ours, ours.mT, a) <= 10 * residual(theirs, theirs.mT, a)
    a, b = conditioned((), 200, condition, dtype), normal(200, 1, dtype=dtype)
    ours, theirs = both(lambda a, b: inv(a) @ b, a, b, rule="dot-of-solve")
    assert residual(a, ours, b) <= 10 * residual(a, theirs, b)
    factors = [conditioned((), size, condition**0.5, dtype) for size in (10, 20)]
    ours, theirs = both(lambda p, q, b: solve(jnp.kron(p, q), b), *factors, b, rule="solve-with-kronecker")
    whole = np.kron(*(own.astype(np.longdouble) for own in factors))
    assert residual(whole, ours, b) <= 10 * residual(whole, theirs, b)


def test_bad_matrices_give_what_lapack_gives():
    a = conditioned((2000,), 3, symmetric=True)
    a[:4] = [-np.eye(3), np.zeros((3, 3)), np.ones((3, 3)), np.diag([1, 1, -1])]
    ours, theirs = both(cholesky, a, rule="inline-cholesky")
    np.testing.assert_array_equal(ours[:4], theirs[:4])
    assert np.isfinite(ours[4:]).all()
    a[:5] = [np.eye(3)[::-1], np.zeros((3, 3)), np.ones((3, 3)), np.diag([1, 0, 1]), [[3, 7, 1], [1, 5, 2], [3, 7, 1]]]
    ours, theirs = both(solve, a, normal(2000, 3, 1), rule="inline-solve")
    np.testing.assert_array_equal(ours[0], theirs[0])
    assert list(np.isfinite(ours).all((1, 2))[:6]) == [True, False, False, False, False, True]


def test_inline_pivots_are_those_of_lapack():
    a = np.concatenate([normal(2000, 4, 4), np.sign(normal(200, 4, 4)), np.zeros((1, 4, 4), "f4")])
    assert "inline-lu" in used_rules(optimized(lax.linalg.lu, a).report)


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (jnp.linalg.cholesky, "Cholesky"),
        (lambda a: jnp.linalg.solve(a, a), "LuSolve"),
        (lambda a: jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(a), a, trans=1), "LuSolve"),
    ],
)
@pytest.mark.parametrize("shape", [(1 << 24, 1 << 24), (1 << 30, 1 << 10, 1 << 10)])
def test_a_factorization_too_large_for_any_memory_is_recognised(function, op, shape):
    program = load(lower(function, jax.ShapeDtypeStruct(shape, "f4")))
    with program.module.context:
        assert op in {node.op for node in read_function(program)[0].nodes}
