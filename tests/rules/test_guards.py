"""Regrouped forms on the ordinary data that they get wrong without a check, and the checks that rules can ask for."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy.linalg import slogdet, solve

import egraph_xla
from egraph_xla.errors import RuleError
from egraph_xla.lowering.runtime import Executable, to_device
from egraph_xla.mlir import xla
from tests.accuracy.forcing import forced_forms
from tests.support import CHAIN, chain, fast_path, lower, normal, ops, optimize, run, used_rules, write_rule

RANDOM = np.random.default_rng(0)
N, FILL = 256, 9.96921e36
DIFFERENCES = np.roll(np.eye(N), 1, 1) - np.eye(N)
LAND = np.arange(N) % 3 == 0
STARTS = RANDOM.integers(8_000_000, 16_000_000, (2000, 16))
CLOCKS = np.concatenate([STARTS, STARTS + RANDOM.integers(1, 4, STARTS.shape)], 1)
CONTRAST = np.concatenate([-np.eye(16), np.eye(16)])
NODES = 50 * np.cos(np.pi * (np.arange(21) + 0.5) / 21)
LARGE = [jax.ShapeDtypeStruct((768,) * own.ndim, "f4") for own in CHAIN]
MOMENTS = NODES ** np.arange(21)[:, None]


def positive(*shape):
    return RANDOM.uniform(0.5, 1, shape)


def one_row_of(first, others):
    return np.concatenate([first[:1], others[1:]])


class Kind(NamedTuple):
    rule: str
    function: object
    arguments: list
    dtype: str = "f4"


KINDS = {
    "kelvin": Kind("regroup-products", chain, [DIFFERENCES, 288 + 0.01 * normal(N, N), positive(N)]),
    "unix times": Kind("regroup-products", chain, [DIFFERENCES, 1.7e9 + positive(N, N), positive(N)], "f8"),
    "one row that cancels": Kind(
        "regroup-products", chain, [one_row_of(DIFFERENCES, positive(N, N)), 1.7e9 + positive(N, N), positive(N)], "f8"
    ),
    "one row in kelvin": Kind(
        "regroup-products",
        chain,
        [one_row_of(DIFFERENCES, normal(N, N)), 288 + 0.01 * normal(N, N, dtype="f8"), positive(N)],
        "f8",
    ),
    "fill values that cancel": Kind(
        "regroup-products", chain, [DIFFERENCES, np.where(LAND, 1e20, 290 + normal(N, N)), positive(N)]
    ),
    "a trace beside a fill value": Kind(
        "regroup-products", chain, [positive(N, N), positive(N, N) * ~LAND, np.where(LAND, FILL, 1e-12)]
    ),
    "an infinite cost": Kind(
        "regroup-products", chain, [positive(N, N), positive(N, N) * np.eye(N), np.where(LAND, np.inf, 1)]
    ),
    "underflow in f64": Kind(
        "regroup-products", chain, [1e170 * positive(N, N), 1e-170 * positive(N, N), 1e-170 * positive(N)], "f8"
    ),
    "a chain of four": Kind(
        "regroup-products",
        lambda a, b, c, v: a @ b @ c @ v,
        [DIFFERENCES, np.where(LAND, 1e20, 290 + normal(N, N)), np.eye(N), positive(N)],
    ),
    "both groupings written": Kind(
        "regroup-products",
        lambda a, b, v: (a @ b.T @ v, (a @ (b.T @ v)).max() * 0),
        [DIFFERENCES, 1e5 + normal(N, N), positive(N)],
    ),
    "a mean duration": Kind("sum-of-dot", lambda t, c: (t @ c).mean(0), [CLOCKS, CONTRAST]),
    "a regional mean": Kind(
        "sum-of-dot",
        lambda x, w: (x @ w).mean(0),
        [np.where(LAND, FILL, positive(N, N)), positive(N, N) * ~LAND[:, None]],
    ),
    "durations by group": Kind(
        "scatter-of-dot", lambda t, c: jax.ops.segment_sum(t @ c, jnp.arange(len(t)) ** 2 % 7, 7), [CLOCKS, CONTRAST]
    ),
    "decay beside a stiff term": Kind(
        "factor-dots", lambda a, b, u: a @ u + b @ u, [DIFFERENCES * 2**40, np.diag(positive(N)), np.ones((N, N))]
    ),
    "increments": Kind(
        "dot-of-solve", lambda a, b, w: (solve(a, b) @ w)[1:], [np.tri(N), 1e5 + normal(N, 2 * N), positive(2 * N)]
    ),
    "equal weights on a fill value": Kind(
        "dot-of-copies",
        lambda s, x: jnp.broadcast_to(s[:, None], (4, N)) @ x,
        [np.full(4, 1 / N), np.full((N, 8), FILL)],
    ),
    "a small factor on a fill value": Kind(
        "move-factor-out", lambda x, w: (x / 1024) @ w, [np.full((N, N), FILL), positive(N, 4)]
    ),
    "pivots of the transpose": Kind(
        "solve-with-transpose",
        lambda a, y: solve(a.T, y) * slogdet(a)[0] ** 2,
        [MOMENTS, MOMENTS.T @ (normal(21) / 50.0 ** np.arange(21))],
        "f8",
    ),
    "factors in other units": Kind(
        "solve-with-kronecker",
        lambda a, b, y: solve(jnp.kron(a, b), y),
        [1e30 * (np.eye(12) + positive(12, 12) / 12), 1e-30 * np.eye(12), 1e-15 * positive(144)],
    ),
    "their determinant": Kind(
        "determinant-of-kronecker", lambda a, b: slogdet(jnp.kron(a, b))[1], [1e30 * np.eye(12), 1.5e-30 * np.eye(12)]
    ),
    "a mask that hides NaN": Kind(
        "slice-of-reduce",
        lambda x, y: (x * (x == x) * y).sum(1)[::2],
        [np.where(LAND, np.nan, positive(N, N)), positive(N, N)],
    ),
}


def error(found, truth):
    """Of the worst element, against that element or a typical one."""
    is_finite = np.isfinite(truth)
    np.testing.assert_array_equal(found[~is_finite], truth[~is_finite])
    found, truth = found[is_finite], truth[is_finite]
    return (abs(found - truth) / np.maximum(abs(truth), 1e-9 * abs(truth).max(initial=0))).max(initial=0)


@pytest.mark.parametrize("name", KINDS)
def test_every_form_is_as_right_as_the_written_one(name):
    rule, function, arguments, dtype = KINDS[name]
    arguments = [np.asarray(own, dtype) for own in arguments]
    with jax.enable_x64():
        source = lower(function, *arguments)
        theirs = np.asarray(jax.tree.leaves(jax.jit(function)(*arguments))[0])
        truth = np.asarray(jax.tree.leaves(jax.jit(function)(*(own.astype("f8") for own in arguments)))[0])
    forms = forced_forms(source, RANDOM, mixtures=0)
    assert rule in set().union(*forms.values())
    constants = xla.constants_of(source)
    # In f64 the written form is its own truth, so it is taken to be right to 12 digits.
    allowed = 10 * max(error(theirs, truth), 1e-7 if dtype == "f4" else 1e-12)
    for form in (*forms, optimize(source, strict=True).stablehlo):
        assert error(run(form, *constants, *arguments)[0], truth) <= allowed, forms.get(form)


def falls_back(text):
    """A function of the arguments that says whether the written side runs, by having that side give NaN."""
    start = text.index('"stablehlo.case"')
    end = text.index("stablehlo.return", start)
    name, type = text[end:].split()[1], text[end:].split()[3]
    spoilt = f"%nan = stablehlo.subtract {name}, {name} : {type}\n%all = stablehlo.divide %nan, %nan : {type}\n"
    device = jax.devices("cpu")[0]
    executable = Executable(text[:end] + spoilt + text[end:].replace(name, "%all", 1), device)
    return lambda *args: np.isnan(executable.results(to_device(args, device))[0]).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_ordinary_data_takes_the_fast_path_and_other_data_does_not(dtype):
    with jax.enable_x64():
        is_slow = falls_back(optimize(lower(chain, *(own.astype(dtype) for own in CHAIN))).stablehlo)
        random = np.random.default_rng(1)
        draws = (random.standard_normal, random.random, lambda shape: random.lognormal(size=shape), np.zeros)
        slow = [is_slow(*(draw(own.shape).astype(dtype) for own in CHAIN)) for draw in draws for _ in range(50)]
        assert sum(slow) <= (0 if dtype == "f4" else 2)
        assert is_slow(*(np.asarray(own, dtype) for own in KINDS["fill values that cancel"].arguments))


@pytest.mark.parametrize(
    "function",
    [
        chain,
        jax.grad(lambda a, b, v: jnp.tanh(chain(a, b, v)).sum(), 2),
        lambda a, b, v: jax.vmap(chain, (0, 0, None))(jnp.stack([a, b]), jnp.stack([b, a]), v),
    ],
    ids=["plain", "grad", "vmap"],
)
def test_the_written_product_runs_only_in_its_branch(function):
    def large_products(text):
        return [line for line in text.splitlines() if "dot_general" in line and "768x768xf32> loc" in line]

    text = optimize(lower(function, *LARGE), strict=True).stablehlo
    assert large_products(text) and not large_products(fast_path(text))


def test_two_results_share_one_written_product():
    text = optimize(lower(lambda a, b, v: ((p := a @ b) @ v, p @ jnp.exp(v)), *LARGE))
    assert ops(text.stablehlo)["case"] == 1


def test_fast_has_no_guard():
    result = optimize(lower(chain, *CHAIN), numerics="fast")
    assert ops(result.stablehlo) == {"dot_general": 2}
    assert "regroup-products" in used_rules(result.report)


@pytest.mark.parametrize(("offset", "is_regrouped"), [(0, True), (1e20, False)])
def test_constants_decide_the_check_ahead_of_time(offset, is_regrouped):
    a, b, v = (own.astype("f4") for own in (DIFFERENCES, normal(N, N) + offset * LAND, positive(N)))
    result = optimize(lower(lambda x: x + chain(jnp.asarray(a), b, v), v), strict=True, disable="sparse_constants")
    assert ("regroup-products" in used_rules(result.report), ops(result.stablehlo)["case"]) == (is_regrouped, 0)


WRAP = """; A small angle is its own remainder.
; fires: (Remainder x:f32[4] y:f32[4])
(rewrite (Remainder x y) x :when ((is-float x)) :check {} :name "small-angle")"""
IS_SMALL = "(Compare (Abs result) (Abs y) LT)"


def test_a_rule_of_ones_own_can_have_a_check(tmp_path):
    path, x, y = write_rule(tmp_path, WRAP.format(IS_SMALL)), normal(1 << 16), np.full(1 << 16, 99, "f4")
    result = optimize(lower(jnp.fmod, x, y), rules=path, numerics="exact", strict=True)
    assert "small-angle" in used_rules(result.report) and "remainder" not in ops(fast_path(result.stablehlo))
    for own in (x, np.where(np.arange(len(x)) == 7, 100, x)):
        np.testing.assert_array_equal(run(result.stablehlo, own, y)[0], np.fmod(own, y))
    assert not ops(optimize(lower(jnp.fmod, x, y), rules=path, numerics="fast", disable="algebra").stablehlo)


@pytest.mark.parametrize(
    ("check", "complaint"),
    [(IS_SMALL, None), (IS_SMALL.replace("LT", "LE"), "counterexample"), ("(Abs x)", "must give a pred term")],
)
def test_the_checker_holds_a_rule_to_its_check(tmp_path, check, complaint):
    problems = egraph_xla.rule_checks(write_rule(tmp_path, WRAP.format(check)))[0].problems()
    assert complaint in problems[0] if complaint else problems == []


@pytest.mark.parametrize(("divisor", "is_used"), [(7, True), (0, False)])
def test_a_check_on_constants_is_made_ahead_of_time(tmp_path, divisor, is_used):
    path = write_rule(tmp_path, '(rewrite (Divide (Multiply x y) y) x :check (Compare y 0 NE) :name "cancel")')
    result = optimize(lower(lambda x: x * float(divisor) / float(divisor), normal(9)), rules=path, strict=True)
    assert ("cancel" in used_rules(result.report), ops(result.stablehlo)["case"]) == (is_used, 0)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("(rewrite (Abs x) x :check true :subsume)", "cannot have `:subsume`"),
        ("(rule ((= e (Abs x))) ((finite e)) :check true)", "one action"),
        ("(rewrite (Abs x) x :when ((finite x)) :everywhere)", "uses no fact"),
    ],
)
def test_a_check_that_cannot_work_is_refused(tmp_path, text, complaint):
    with pytest.raises(RuleError, match=complaint):
        optimize(lower(jnp.abs, normal(3)), rules=write_rule(tmp_path, text))


@pytest.mark.parametrize("option", ["", ":subsume", ":force"])
def test_a_rule_that_scaled_its_product_is_guarded_whatever_its_options(tmp_path, option):
    rule = f"""(rewrite (DotGeneral (DotGeneral a b "ab,bc->ac" p) v "ab,b->a" p)
      (contract-last-first-scaled a [0 1] b [1 2] v [2] [0] p) {option} :name "vector-first")"""
    a, b, v = (own.astype("f4") for own in KINDS["fill values that cancel"].arguments)
    result = optimize(lower(chain, a, b, v), rules=write_rule(tmp_path, rule), disable="*", enable="vector-first")
    assert "vector-first" in used_rules(result.report)
    np.testing.assert_allclose(run(result.stablehlo, a, b, v)[0], a.astype(float) @ b @ v, atol=1e-3)
