"""What rule authors run into."""

import jax.numpy as jnp
import numpy as np
import pytest

import egraph_xla
from egraph_xla.tuning import bounds
from tests.support import lower, normal, ops, run, used_rules, write_rule

LOG1P = '; Keep small values.\n(rewrite (Log (Add 1 x)) (LogPlusOne x) :force :name "log1p")'


def optimize(tmp_path, rule, function, *args, tune=False):
    return egraph_xla.optimize(
        lower(function, *args), rules=write_rule(tmp_path, rule, "standard"), tune=tune, strict=True
    )


def report_of(result, name="r"):
    return next(rule for rule in result.report.rules if rule.name == name)


@pytest.mark.parametrize(
    ("dtype", "written", "constant", "matches"),
    [
        (np.float32, 0.1, 0.1, True),
        (jnp.bfloat16, 0.1, 0.1, True),
        (np.float32, 0.1, np.nextafter(np.float32(0.1), np.float32(1)), False),
        (np.float16, 1e-20, 0.0, False),
        (np.float16, 1e20, np.inf, False),
        (np.int32, 16777217, 16777217, True),
        (np.int32, 16777217, 16777216, False),
    ],
)
def test_a_decimal_matches_its_nearest_value(tmp_path, dtype, written, constant, matches):
    rule = f'(rewrite (Maximum x {written}) (Maximum {written} x) :name "r")'
    result = optimize(tmp_path, rule, lambda x: jnp.maximum(x, np.array(constant, dtype)), np.ones(8, dtype))
    assert bool(report_of(result).matches) == matches


@pytest.mark.parametrize("shape", [(), (64,), (3, 1, 5), (8192, 3)])
def test_a_forced_rule_is_used(tmp_path, shape):
    x = np.full(shape, 1e-10, np.float32)
    result = optimize(tmp_path, LOG1P, lambda x: 2 * jnp.log(1 + x), x)
    assert "forced" in [change.verdict for change in result.report.changes]
    np.testing.assert_allclose(run(result.stablehlo, x)[0], 2e-10, rtol=1e-6)


@pytest.mark.parametrize("option", ["", ":force"])
def test_only_force_brings_in_a_dearer_form(tmp_path, option):
    rule = f'(rewrite (Abs x) (Sqrt (Multiply x x)) {option} :name "r")'
    assert ("r" in used_rules(optimize(tmp_path, rule, jnp.abs, normal(999)).report)) == bool(option)


def test_a_forced_change_stays_when_the_whole_loses_its_race(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "gain_needed", lambda *_: bounds.Refusal("measured slower", "it lost"))
    result = optimize(tmp_path, LOG1P, lambda x, v: jnp.log(1 + x) @ x @ v, normal(512, 512), normal(512), tune=None)
    assert "log_plus_one" in ops(result.stablehlo)


@pytest.mark.parametrize(
    ("pattern", "said"),
    [
        ("(Log (Add x 1))", "nearest is (Log (Add v0:f32[8] (Splat 2))), which has 2 where the pattern has 1"),
        ("(Log (Subtract x 2))", "which has Add where the pattern has Subtract"),
        ("(Sqrt (Add x 2))", "which has Log where the pattern has Sqrt"),
        ("(Log (Add x x))", "two values where the pattern has `x` twice"),
    ],
)
def test_explain_shows_the_nearest_term(tmp_path, pattern, said):
    path = write_rule(tmp_path, f'(rewrite {pattern} x :name "r")')
    assert said in str(egraph_xla.explain(lambda x: jnp.log(x + 2), normal(8), rules=path, tune=False))


def test_explain_names_a_missing_fact(tmp_path):
    result = optimize(tmp_path, '(rewrite (Abs x) x :when ((non-negative x)) :name "r")', jnp.abs, normal(8))
    assert "no rule shows the fact non-negative" in report_of(result).detail


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("(datatype Math (Num i64))", "datatype"),
        ("(birewrite (Add x y) (Add y x))", "birewrite"),
        ("(run 10)", "run"),
        ("(let two 2)", "let"),
        ("(rule ((= e (Abs x))) ((set (lower e) 0)))", "set"),
        ("(rewrite (Abs x) x :cost 3)", ":cost"),
        ("(rewrite (Abs x) x :when ((= (vec-length (shape x)) 1)))", "vec-length"),
    ],
)
def test_egglog_forms_that_the_dialect_lacks(tmp_path, text, word):
    with pytest.raises(egraph_xla.RuleError, match=f"mine.egg:1: `{word}` is a form of egglog that this dialect lacks"):
        optimize(tmp_path, text, jnp.abs, normal(8))
