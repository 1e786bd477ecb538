"""Loops and cases as terms: reading and writing them, rules of a user's on them, and the checker."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir import ir

import egraph_xla
from egraph_xla.ir.graph import OPAQUE
from egraph_xla.lowering.function import write_module
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.search.loop_terms import with_loop_terms
from egraph_xla.search.regions import with_regions
from egraph_xla.testing import assert_optimized
from tests.support import assert_close, lower, normal, ops, optimize, run, used_rules, write_rule
from tests.transforms.programs import random_program

EXAMPLE = "; fires: (let ((loop (counted 5)) (c (carry x:s32[3] loop))) (Final c (Add c step:s32[3]) loop))\n"
PRODUCT = "(Add (start c) (Multiply step (like (trips loop) c)))"
GUARDS = "(is-integer c) (is-invariant step loop)"


def repeated_addition(right=PRODUCT, guards=GUARDS):
    return f'{EXAMPLE}(rewrite (Final c (Add c step) loop) {right} :when ({guards}) :name "mine")'


def there_and_back(function, *args):
    """The ops that stay opaque among the terms, after checking the values of the program that is written from them."""
    program = load(lower(function, *args))
    with program.module.context, ir.Location.unknown():
        graph, origins = read_function(program)
        terms = with_loop_terms(graph)
        text = str(write_module(with_regions(terms, graph), origins, program.entry, program.module, "cpu"))
    assert_close(run(text, *jax.tree.leaves(args)), jax.jit(function)(*args))
    return [node.attrs[1].name for node in terms.nodes if node.op == OPAQUE], text


@pytest.mark.parametrize("seed", range(12))
def test_random_loops_survive_the_way_there_and_back(seed):
    function, args = random_program(seed)
    there_and_back(function, *args)


def test_nested_loops_and_cases_keep_their_places():
    def function(which, x):
        def halve(x):
            return lax.while_loop(lambda x: abs(x).max() > 0.5, lambda x: x / 2, x), jnp.exp(x)

        def step(at, x):
            return sum(lax.switch(which + at, [halve, lambda x: (jnp.sin(x), x)], x))

        return lax.fori_loop(-1, 3, step, x)

    opaque, text = there_and_back(function, np.int32(0), normal(3))
    assert (opaque, ops(text)["case"], ops(text)["while"]) == ([], 1, 2)
    assert text.index("stablehlo.case") < text.index("stablehlo.exponential")


def test_a_loop_that_may_never_end_stays_in_its_branch():
    def function(is_even, x):
        def halved():
            return lax.while_loop(lambda y: y != 0, lambda y: y - 2, x)

        return lax.cond(is_even, halved, lambda: x)

    _, text = there_and_back(function, np.True_, np.int32(8))
    assert text.index("stablehlo.case") < text.index("stablehlo.while")


def test_a_loop_with_an_effect_is_no_term():
    def function(x):
        return lax.fori_loop(0, 4, lambda _, x: (jax.debug.callback(lambda _: None, x), x + 1)[1], x)

    assert "Final" not in egraph_xla.explain(function, normal(2), tune=False).terms


def test_a_users_rule_replaces_one_result_and_keeps_the_others(tmp_path):
    def function(x, step):
        return lax.fori_loop(0, 999, lambda _, own: (own[0] + step, own[1] ^ own[0][0]), (x, x[0]))

    x, options = np.arange(5000, dtype=np.int32), {"rules": write_rule(tmp_path, repeated_addition())}
    assert_optimized(lambda *args: function(*args)[0], x, x, fired="mine", **options)
    assert_optimized(function, x, x, **options)


def test_a_report_says_why_a_loop_rule_did_not_fire(tmp_path):
    with pytest.raises(AssertionError, match=r"never matched; \(is-invariant step loop\) refused 1"):
        assert_optimized(
            lambda x: lax.fori_loop(0, 9, lambda i, x: x + i, x),
            np.arange(9, dtype=np.int32),
            fired="mine",
            rules=write_rule(tmp_path, repeated_addition()),
        )


def test_a_rule_that_lets_a_carry_escape_is_left_out(tmp_path):
    rules, x = write_rule(tmp_path, repeated_addition("(Add c step)")), np.arange(9, dtype=np.int32)
    report = optimize(lower(lambda x, y: lax.fori_loop(0, 9, lambda _, x: x + y, x), x, x), rules=rules).report
    assert (report.fallback, "nothing gives it a value" in report.warnings[0]) == (None, True)


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        (repeated_addition(), None),
        (repeated_addition(guards="(is-invariant step loop)"), "counterexample"),
        (repeated_addition(guards="(is-integer c) (not (reads step c))"), "nothing gives it a value"),
        (repeated_addition(PRODUCT.replace("(trips loop)", "(max 1 (trips loop))")), "counterexample"),
        (repeated_addition(PRODUCT.replace("(trips loop)", "(if (is-counted loop) (trips loop) 5)")), "counterexample"),
        (repeated_addition().replace(":name", ":ruleset explore :name"), "belongs in the ruleset `loops`"),
        (
            "; fires: (Case i:s32[] [a:f32[2] b:f32[2]])\n"
            '(rewrite (Case i [a b]) (Select (broadcast (Compare i 1 EQ) [] (shape a)) b a) :name "mine")',
            "counterexample",
        ),
    ],
)
def test_the_checker_refutes_false_loop_rules(tmp_path, rule, complaint):
    (problems,) = (check.problems() for check in egraph_xla.rule_checks(write_rule(tmp_path, rule)))
    assert complaint in problems[0] if complaint else problems == []


def test_written_out_trips_keep_each_rounding():
    def function(x):
        return lax.fori_loop(0, 12, lambda _, x: x + np.float32(0.4), x), lax.fori_loop(0, 6, lambda _, y: y / x, x)

    x = np.linspace(1e7, 1.6e7, 400_000, dtype=np.float32)
    for numerics in ("exact", "standard"):
        result = optimize(lower(function, x), numerics=numerics)
        assert "write-out-short-loop" in used_rules(result.report)
        for got, want in zip(run(result.stablehlo, x), jax.jit(function)(x), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-7 if want.max() > 1 else 1e-6)
