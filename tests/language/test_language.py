"""The forms of the dialect, the schedule, and the equal standing of added rules."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla.language.schedule import schedule
from egraph_xla.search.settings import make_settings
from tests.support import ROOT, lower, normal, ops, optimize, optimized, used_rules, write_rule

X = normal(64, 64)
CEILING = "(Floor (Ceil x)) (Ceil x)"


def statuses(function, *args, **options):
    return {rule.name: rule for rule in optimized(function, *args, **options).report.rules}


def problems(path):
    return [problem for check in egraph_xla.rule_checks(path) for problem in check.problems()]


def rounded(x):
    return jnp.floor(jnp.ceil(x))


def test_worth_holds_a_rule_back_and_is_reported_as_such(tmp_path):
    rules = write_rule(tmp_path, f'(rewrite {CEILING} :worth ((= n (size x)) (> n 100)) :name "mine")')
    assert statuses(rounded, X, rules=rules)["mine"].status == "used"
    small = statuses(rounded, X[0], rules=rules)["mine"]
    assert (small.status, small.detail) == ("not worth it", ":worth (> n 100) refused 1")
    assert "not worth it" in str(egraph_xla.explain(lower(rounded, X[0]), rules=rules, tune=False))


def test_the_checker_ignores_worth(tmp_path):
    rule = '; fires: (Floor x:f32[3])\n(rewrite (Floor x) x :worth ((> (size x) 99999)) :name "mine")'
    assert "counterexample to `mine`" in problems(write_rule(tmp_path, rule))[0]


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("(rewrite (Floor x) (like n x) :worth ((= n (size x))))", "`n` is not bound"),
        ("(rewrite (Floor x) x :worth ((finite x)))", "`:worth` takes helpers"),
        ("(rewrite (Floor x) x :ruleset later)", "unknown ruleset `later`; there are normalise"),
        ("(rewrite (Convolution x _ _ window _ _) x :when (window.stride))", "no condition"),
        ("(rewrite (Convolution x _ _ window _ _) x :when ((has window.stride 1)))", "did you mean `strides`"),
        ("(rewrite (Floor x) (for-fold x y [x] y))", r"expected `\(for-fold \(state start\)"),
        ("(rewrite (Part (SortBy x 3 _ _) 0) x)", "a variable or a list of patterns"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, rule, complaint):
    with pytest.raises(egraph_xla.RuleError, match=f"mine.egg:2: .*{complaint}"):
        optimize(lower(rounded, X), rules=write_rule(tmp_path, f"\n{rule}"))


def test_a_fold_carries_its_state_through_a_list(tmp_path):
    rule = """; fires: (Multiply x:s32[3]
    ;           6)
    (rewrite (Multiply x 6) (get (for-fold ([sum _] [x 0]) n (range 5) [(Add sum x) n]) 0) :when ((is-exact x)) :name "mine")"""
    assert problems(write_rule(tmp_path, rule)) == []
    assert "counterexample" in problems(write_rule(tmp_path, rule.replace("range 5", "range 4")))[0]


def test_a_field_of_something_else_fails_the_rule(tmp_path):
    rules = write_rule(tmp_path, '(rewrite (Reduce x _ over) x :when ((= [1] over.strides)) :name "mine")')
    (warning,) = optimize(lower(jnp.sum, X), rules=rules).report.warnings
    assert "`strides` is a field of `window`, which `over` is not" in warning


def test_a_pattern_takes_any_number_of_operands_as_a_list(tmp_path):
    rule = """; fires: (Part (SortBy x:f32[4] [a:s32[4] b:f32[4] c:s8[4] d:f32[4]] 0 true) 3)
    (rewrite (Part (SortBy keys values axis true) at) (Part (SortBy keys [(get values (- at 1))] axis true) 1)
      :when ((> at 0) (> (length values) 1)) :name "mine")"""
    path = write_rule(tmp_path, rule)
    assert problems(path) == []
    text = optimized(lambda x: lax.sort((x, jnp.sin(x), jnp.cos(x), x * x, jnp.exp(x)))[3], X, rules=path).stablehlo
    assert not {"sine", "cosine", "exponential"} & set(ops(text))


def test_the_schedule_has_four_phases_and_late_is_one_of_them():
    assert [phase.name for phase in schedule().phases] == ["normalise", "explore", "expand", "clean-up"]
    assert schedule().rulesets["late"] == "expand"


@pytest.mark.parametrize(("ruleset", "matches"), [("clean-up", 1), ("explore", 0)])
def test_only_a_clean_up_rule_sees_what_expanding_builds(tmp_path, ruleset, matches):
    rules = f"""(rewrite (Sine x) (Floor (Ceil x)) :ruleset late :name "first")
    (rewrite {CEILING} :ruleset {ruleset} :name "second")"""
    report = optimize(lower(jnp.sin, X), rules=write_rule(tmp_path, rules), strict=True).report
    assert next(rule.matches for rule in report.rules if rule.name == "second") == matches


def test_the_taps_of_a_constant_kernel_are_folded_after_expanding():
    kernel = np.float32([1, 2, -1]).reshape(3, 1, 1)
    result = optimized(
        lambda x: lax.conv_general_dilated(x, kernel, (1,), "VALID", None, None, ("NHC", "HIO", "NHC")),
        normal(8, 4096, 1),
    )
    assert (ops(result.stablehlo)["convolution"], ops(result.stablehlo)["multiply"]) == (0, 1)


def test_an_added_rule_subsumes_for_other_added_rules(tmp_path):
    rules = '(rewrite (Floor (Ceil x)) (Ceil (Ceil x)) SUBSUME :name "first")\n(rewrite (Floor x) (Negate (Ceil (Negate x))) :name "second")'
    for option, matches in ((":subsume", 0), ("", 1)):
        path = write_rule(tmp_path, rules.replace("SUBSUME", option))
        assert statuses(rounded, X, rules=path)["second"].matches == matches


def test_a_copy_of_the_built_in_rules_gives_the_same_program(tmp_path):
    def function(x, w, v):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 16)
        return (y / y.sum(-1, keepdims=True)).reshape(256, 256) @ v @ v @ v[:, :1]

    for tier in ("exact", "standard"):
        shutil.copytree(ROOT / "rules" / tier, tmp_path / tier)
    source = lower(function, normal(1, 64, 64, 16), normal(3, 3, 1, 16), normal(256, 256))
    built_in = optimize(source, enable=[f"{tier}/*" for tier in ("exact", "standard")], strict=True)
    added = optimize(source, rules=tmp_path, disable="*", enable=f"{tmp_path}/*", strict=True)
    assert {"convolution-by-taps", "regroup-products"} <= used_rules(added.report)
    assert all(rule.file.startswith(str(tmp_path)) for rule in added.report.rules)
    assert (added.stablehlo, added.report.egraph_nodes) == (built_in.stablehlo, built_in.report.egraph_nodes)


def test_no_line_of_a_rule_file_is_too_long_to_read():
    lines = [(path.name, line) for path in (ROOT / "rules").rglob("*.egg") for line in path.read_text().splitlines()]
    assert [pair for pair in lines if len(pair[1]) > 120] == []


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_any_line_end_ends_a_comment_and_hidden_files_are_passed_over(end, tmp_path):
    (tmp_path / "mine.egg").write_bytes(f'; Why.{end}(rewrite (Floor (Floor x)) (Floor x) :name "mine"){end}'.encode())
    (tmp_path / "._mine.egg").write_bytes(b"\0\5\x16\7\xb0")
    assert [rule.source.line for rule in make_settings(rules=tmp_path).rules() if rule.name == "mine"] == [2]
