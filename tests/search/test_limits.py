"""Programs and rules that are too large, too deep or never done."""

import jax.numpy as jnp
import numpy as np
import pytest

import egraph_xla
from egraph_xla.ir.dtypes import DTYPES
from tests.support import CHAIN, assert_close, chain, lower, ops, optimize, optimized, run, used_rules, write_rule

RUNAWAY = """
(rewrite (Add (Add x y) z) (Add x (Add y z)) :name "associate")
(rewrite (Add x y) (Add y x) :name "commute")
"""


def long_sum(*xs):
    return sum(xs[1:], xs[0])


SUMMANDS = [np.full(4, k, np.int32) for k in range(14)]


def test_a_deep_chain_meets_no_recursion_limit():
    steps = "".join(
        f"%v{n + 1} = stablehlo.{('tanh', 'negate', 'negate')[n % 3]} %v{n} : tensor<2xf32>\n" for n in range(3000)
    )
    result = optimize(
        f"func.func @main(%v0: tensor<2xf32>) -> tensor<2xf32> {{ {steps} return %v3000 : tensor<2xf32> }}", strict=True
    )
    assert ops(result.stablehlo) == {"tanh": 1000}


def test_a_runaway_rule_is_stopped_and_named(tmp_path):
    result = optimized(long_sum, *SUMMANDS, rules=write_rule(tmp_path, RUNAWAY))
    assert "limit" in result.report.stop_reason
    assert {rule.name: rule.status for rule in result.report.rules}["associate"] == "stopped by a limit"


@pytest.mark.parametrize("limit", [{"time_limit": 1e-3}, {"memory_limit": 1 << 20}])
def test_a_hard_limit_is_reported_and_the_program_still_right(tmp_path, limit):
    options = {"rules": write_rule(tmp_path, RUNAWAY), **limit}
    result = optimize(lower(long_sum, *SUMMANDS), **options)
    assert next(iter(limit)).replace("_", " ") in result.report.stop_reason
    assert_close(run(result.stablehlo, *SUMMANDS), long_sum(*SUMMANDS))
    with pytest.raises(egraph_xla.OptimizationError, match="limit"):
        optimize(lower(long_sum, *SUMMANDS), strict=True, **options)


@pytest.mark.parametrize(
    ("guard", "limit"),
    [
        ("(grid [9999 9999 99])", {"memory_limit": 1 << 29}),
        ("(for a (range 99999) (total (for b (range 99999) b)))", {"time_limit": 20}),
    ],
)
def test_a_hard_limit_keeps_the_rounds_before_it(tmp_path, guard, limit):
    """The rule only matches what the first round builds."""
    rule = f'(rewrite (DotGeneral x y s p) y :when ((= y (DotGeneral _ _ _ _)) (= (rank y) 1) {guard}) :name "hog")'
    result = optimize(lower(chain, *CHAIN), rules=write_rule(tmp_path, rule), strict=True, **limit)
    assert "regroup-products" in used_rules(result.report)
    assert next(iter(limit)).replace("_", " ") in result.report.warnings[0]
    assert_close(run(result.stablehlo, *CHAIN), chain(*CHAIN))


def test_calls_that_unfold_exponentially_are_counted_not_unfolded():
    def function(level):
        body = "%b = stablehlo.sine %x : tensor<f32>"
        if level:
            call = f"call @f{level - 1}({{}}) : (tensor<f32>) -> tensor<f32>"
            body = f"%a = {call.format('%x')}\n %b = {call.format('%a')}"
        name = "@main" if level == 60 else f"private @f{level}"
        return f"func.func {name}(%x: tensor<f32>) -> tensor<f32> {{ {body}\n return %b : tensor<f32> }}"

    report = optimize("\n".join(map(function, range(61))), time_limit=20).report
    assert "more than 2,000,000 ops" in report.fallback


@pytest.mark.parametrize("name", ["pred", "s4", "s32", "f8e5m2", "bf16", "f32", "c64"])
def test_a_huge_splat_is_never_expanded(name):
    value = {"pred": "true", "signed": "3", "float": "3.0", "complex": "(3.0,1.0)"}[DTYPES[name].kind]
    huge, small = (f"tensor<{size}x{size}x{DTYPES[name].mlir}>" for size in (1 << 20, 2))
    text = f"""func.func @main() -> {small} {{
      %c = stablehlo.constant dense<{value}> : {huge}
      %t = stablehlo.transpose %c, dims = [1, 0] : ({huge}) -> {huge}
      %s = stablehlo.slice %t [0:2, 5:7] : ({huge}) -> {small}
      return %s : {small} }}"""
    result = optimize(text, strict=True)
    assert str(1 << 20) not in result.stablehlo + result.hlo


def test_a_gather_from_an_empty_batch():
    optimized(
        lambda x, i: jnp.take_along_axis(x, i, 1, mode="clip"), np.ones((0, 3), np.float32), np.ones((0, 2), np.int32)
    )
