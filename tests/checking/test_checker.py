"""A false rule must not pass."""

import numpy as np
import pytest

import egraph_xla
from egraph_xla.checking import values
from egraph_xla.checking.cases import build_case, parse_example
from egraph_xla.checking.counterexamples import Refuter
from egraph_xla.checking.trial import Trial
from egraph_xla.language import library
from egraph_xla.search.saturation.applier import Limits
from tests.support import ROOT, write_rule

DOT = '"ab,bc->ac" DEFAULT'
FALSE_RULES = {
    "through-bf16": ("(Convert (Convert x bf16) f32)", "(Convert x f32)", "(Convert (Convert x:f32[4] bf16) f32)"),
    "int-through-f32": ("(Convert (Convert x f32) s32)", "(Convert x s32)", "(Convert (Convert x:s16[4] f32) s32)"),
    "through-pred": ("(Convert (Convert x pred) t)", "(Convert x t)", "(Convert (Convert x:s32[4] pred) s32)"),
    "bitcast-as-convert": ("(BitcastConvert x s32)", "(Convert x s32)", "(BitcastConvert x:u32[4] s32)"),
    "two-sum": ("(Subtract (Add x y) x)", "y", "(Subtract (Add x:f32[4] y:f32[4]) x)"),
    "big-constant": ("(Subtract (Add x c) c)", "x", "(Subtract (Add x:f32[4] 12582912) 12582912)"),
    "regrouped-sum": ("(Add (Add x y) z)", "(Add x (Add y z))", "(Add (Add x:f32[4] y:f32[4]) z:f32[4])"),
    "distributed": (
        "(Multiply x (Add y z))",
        "(Add (Multiply x y) (Multiply x z))",
        "(Multiply x:f32[4] (Add y:f32[4] z:f32[4]))",
    ),
    "and-one": ("(And x 1)", "x", "(And x:pred[4] 1)"),
    "max-with-nan": ("(Maximum x y)", "(Select (Compare x y GT) x y)", "(Maximum x:f32[4] y:f32[4])"),
    "select-as-product": ("(Select p x 0)", "(Multiply x (Convert p (dtype x)))", "(Select p:pred[4] x:f32[4] 0)"),
    "log-of-square": ("(Log (Multiply x x))", "(Multiply (Log x) 2)", "(Log (Multiply x:f32[4] x))"),
    "negated-comparison": ("(Compare (Negate x) 0 LT)", "(Compare x 0 GT)", "(Compare (Negate x:s32[4]) 0 LT)"),
    "signed-halving": ("(Divide x 2)", "(ShiftRightArithmetic x 1)", "(Divide x:s32[4] 2)"),
    "double-and-halve": ("(Divide (Multiply x 2) 2)", "x", "(Divide (Multiply x:s32[4] 2) 2)"),
    "product-of-products": (
        "(Multiply (DotGeneral x y s p) (DotGeneral x z s p))",
        "(DotGeneral x (Multiply y z) s p)",
        f"(Multiply (DotGeneral x:f32[3,3] y:f32[3,3] {DOT}) (DotGeneral x z:f32[3,3] {DOT}))",
    ),
    "nested-dynamic-slices": (
        "(DynamicSlice (DynamicSlice x i a _) j a n)",
        "(DynamicSlice x (Add i j) a n)",
        "(DynamicSlice (DynamicSlice x:f32[9] i:s32[] 0 4) j:s32[] 0 1)",
    ),
    "square-hides-axes": ("(Transpose (Transpose x _) _)", "x", "(Transpose (Transpose x:f32[3,3,3] [1 2 0]) [2 0 1])"),
    "sorted-first-is-minimum": (
        "(Slice (Sort x 0) [0] [1] [1])",
        "(Reshape (Reduce x Minimum [0]) [1])",
        "(Slice (Sort x:f32[5] 0) [0] [1] [1])",
    ),
    "product-of-magnitudes": (
        "(Reduce x Multiply over)",
        "(Reduce (Abs x) Multiply over)",
        "(Reduce x:f32[3,4] Multiply [1])",
    ),
    "one-hot-out-of-range": (
        "(DotGeneral (Convert (Compare (BroadcastInDim i [0] _) (Iota _ _ 1) EQ) _) e _ _)",
        '(Gather e i "ab,c->cb")',
        f"(DotGeneral (Convert (Compare (BroadcastInDim i:s32[3] [0] [3 5]) (Iota s32 [3 5] 1) EQ) f32) e:f32[5,2] {DOT})",
    ),
}
FALSE_IF_EXACT = {
    "zero-minus": ("(Subtract 0 x)", "(Negate x)", "(Subtract 0 x:f32[4])"),
    "times-zero": ("(Multiply x 0)", "0", "(Multiply x:f32[4] 0)"),
    "over-itself": ("(Divide x x)", "1", "(Divide x:f32[4] x)"),
}
GUARDS = [
    ("exact/convert.egg", "convert-round-trip", " (preserves-values type middle)"),
    ("exact/convert.egg", "convert-chain", "(preserves-values (dtype x) middle)"),
    ("exact/elementwise.egg", "add-zero", ":when ((is-exact x))"),
    ("exact/elementwise.egg", "multiply-one", ":when ((not (is-complex x)))"),
    ("exact/elementwise.egg", "sign-mask-as-select", " (= n (- (bits x) 1))"),
    ("exact/elementwise.egg", "divide-as-shift", "(non-negative x) "),
    ("exact/slices.egg", "pad-merge", " (all (for amount (join low high) (>= amount 0)))"),
    ("exact/slices.egg", "concatenate-slices", "(= next (put starts axis (get limits axis)))"),
    ("exact/analyses.egg", "sign-of-square", " (is-float e)"),
    ("standard/contractions.egg", "factor-dots", "(has [Add Subtract] op) "),
    *(
        ("standard/contractions.egg", name, ":check (is-accurate)")
        for name in ("regroup-products", "sum-of-dot", "dot-of-outer-product", "factor-dots")
    ),
    ("standard/contractions.egg", "dot-of-copies", ":check (check-of-moved-sum result xs ys out)"),
    ("standard/contractions.egg", "move-factor-out", ":check (stays-finite result)"),
    ("standard/scatters.egg", "scatter-of-dot", ":check (is-accurate)"),
    ("standard/solves.egg", "dot-of-solve", ":check (is-accurate)"),
    ("standard/solves.egg", "dot-of-triangular-solve", ":check (is-accurate)"),
    ("standard/solves.egg", "solve-with-transpose", ":check (solves-system a result b (not transposed))"),
]
FAST_RULES = ["expand-distances", "distribute-dot", "remainder-by-division", "log-of-exp", "product-of-exponentials"]


def assert_refuted(path, name):
    (check,) = (check for check in egraph_xla.rule_checks(path) if check.name == name)
    assert any(f"counterexample to `{name}`" in problem for problem in check.problems())


@pytest.mark.parametrize("name", [*FALSE_RULES, *FALSE_IF_EXACT])
def test_planted_rule_is_refuted(tmp_path, name):
    left, right, example = (FALSE_RULES | FALSE_IF_EXACT)[name]
    text = f'; fires: {example}\n(rewrite {left} {right} :name "{name}")'
    assert_refuted(write_rule(tmp_path, text, "exact" if name in FALSE_IF_EXACT else "standard"), name)


@pytest.mark.parametrize(("file", "name", "guard"), GUARDS)
def test_built_in_rule_without_a_guard_is_refuted(tmp_path, file, name, guard):
    before, mark, after = (ROOT / "rules" / file).read_text().partition(f':name "{name}"')
    head, found, tail = before.rpartition(guard)
    assert found
    assert "\n\n" not in tail
    assert_refuted(write_rule(tmp_path, head + tail + mark + after, file.split("/")[0]), name)


@pytest.mark.parametrize("tier", ["exact", "standard"])
@pytest.mark.parametrize("name", FAST_RULES)
def test_fast_rule_in_a_stricter_tier_is_refuted(tmp_path, name, tier):
    (text,) = (own for path in ROOT.glob("rules/fast/*.egg") if f'"{name}"' in (own := path.read_text()))
    assert_refuted(write_rule(tmp_path, text, tier), name)


@pytest.mark.parametrize(
    "example",
    [
        "(Reduce (Convert x:u64[100,4,3] f32) Multiply [1 2])",  # overflows in one order only
        '(DotGeneral (BroadcastInDim x:f32[2] [0] [2 900]) (BroadcastInDim y:f32[] [] [900]) "ab,b->a" DEFAULT)',
        "(Slice (Multiply (Reverse x:c64[40] [0]) y:c64[40]) [4] [5] [1])",  # NumPy rounds these by their strides
        "(Multiply (Multiply (Multiply (array f32 [[1 0] [0 1]]) (BroadcastInDim a:f32[] [] [2 2])) 1.1) x:f32[2,2])",
    ],
)
def test_freedoms_of_a_tier_are_not_reported_as_faults(example):
    case = build_case(parse_example(example, 1), library.prelude().compiler)
    trial = Trial([case], library.select("standard"), Limits(6, 500, 100))
    assert trial.instances
    for instance in trial.instances:
        refuter = Refuter(trial, instance.rule.tier, np.random.default_rng(0))
        assert refuter.refute(instance, values.STYLES * 3) is None, instance.rule.name


def test_counterexample_is_small_and_shows_both_values(tmp_path):
    path = write_rule(tmp_path, '; fires: (Abs x:s32[6])\n(rewrite (Abs x) x :name "drop-abs")')
    (problem,) = egraph_xla.rule_checks(path)[0].problems()
    assert problem.startswith(f"{path}:2: counterexample to `drop-abs`")
    assert "[1])" in problem
    assert "original" in problem
    assert "rewritten" in problem


GOOD = "; fires: (Negate (Negate x:f32[2]))\n"


@pytest.mark.parametrize(
    ("text", "line", "complaint"),
    [
        ("\n(rewrite (Negate x) x", 2, "syntax error"),
        ("(rewrite (Negate x) x))", 1, "unmatched"),
        ("\n\n(rewrite (Negat x) x)", 3, "unknown constructor `Negat`; did you mean `Negate`"),
        ("(rewrite (Negate x y) x)", 1, "takes 1 argument"),
        ("(rewrite (Negate x) (frob x))", 1, "unknown helper"),
        ("(rewrite (Negate value) valeu)", 1, "`valeu` is not bound; did you mean `value`"),
        (GOOD + "(rewrite (Negate (Negate x)) x)", 2, "no name"),
        (GOOD + '(rewrite (Negate (Negate x)) x :name "negate-twice")', 2, "duplicate name"),
        ('(rewrite (Negate (Negate x)) x :name "a")', 1, "no example"),
        ('; fires: (And x:u8[2] x)\n(rewrite (And value valeu) value :name "a")', 2, "looks like a mistyped `value`"),
        ('; fires: (Negate x:f32[2])\n(rewrite (Negate (Negate x)) x :name "a")', 1, "does not fire"),
        (
            GOOD + GOOD.replace("fires", "skips") + '(rewrite (Negate (Negate x)) x :name "a")',
            2,
            "fires on its `skips:`",
        ),
        ('; fires: (Add x:f32[2] y:f32[3])\n(rewrite (Add x y) (Add y x) :name "a")', 1, "not well typed"),
    ],
)
def test_lint_names_file_and_line(tmp_path, text, line, complaint):
    path = write_rule(tmp_path, text)
    problems = [problem for check in egraph_xla.rule_checks(path) for problem in check.problems()]
    assert any(problem.startswith(f"{path}:{line}:") and complaint in problem for problem in problems), problems
