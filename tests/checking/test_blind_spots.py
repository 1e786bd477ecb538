"""False rules whose examples hide the fault, and what the check says of its own reach."""

from random import Random

import pytest

import egraph_xla
from egraph_xla.checking.check import findings_of
from egraph_xla.checking.drawing import Seeds, _Draw
from egraph_xla.checking.patterns import MISFITS
from egraph_xla.cli.main import main
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import OPS, Trait, infer, ops_with
from tests.support import write_rule

DOT = '"ab,bc->ac"'
PLAIN = '"b0f,0io->b0f" [[1] [0] [0] [1] [1]] [1 1] DEFAULT'
EXACT = {
    "two-variables": ("(Abs (Multiply x:f32[6] x))", "(Abs (Multiply x y)) (Multiply x y) :when ((is-float x))"),
    "any-start": (
        "(DynamicSlice (DynamicUpdateSlice x:f32[6] u:f32[2] i:s32[] 0) i 0 2)",
        "(DynamicSlice (DynamicUpdateSlice _ u _ a) _ a n) u :when ((= n (get (shape u) a)))",
    ),
    "rank-2": ("(Transpose (Transpose x:f32[3,4] [1 0]) [1 0])", "(Transpose (Transpose x p) p) x"),
    "short-iota": ("(Remainder (Iota s32 [5] 0) 100)", "(Remainder (Iota s32 to a) 100) (Iota s32 to a)"),
    "narrow-count": (
        "(Convert (Iota s8 [5] 0) s32)",
        "(Convert (Iota t to a) s32) (Iota s32 to a) :when ((is-integer t) (>= (bits t) 8))",
    ),
    "float-count": (
        "(Convert (Iota f16 [5] 0) f32)",
        "(Convert (Iota f16 to a) f32) (Iota f32 to a)",
    ),
    "boundary": ("(Compare x:s32[6] 1000 GT)", "(Compare x 1000 GT) (Compare x 1000 GE) :when ((= (dtype x) s32))"),
    "float-boundary": ("(Compare x:f32[6] 0.1 LT)", "(Compare x 0.1 LT) (Compare x 0.1 LE) :when ((= (dtype x) f32))"),
    "halves": ("(RoundNearestAfz x:f32[6])", "(RoundNearestAfz x) (RoundNearestEven x) :when ((>= (bits x) 32))"),
    "precision": (
        f"(DotGeneral x:f32[3,4] y:f32[4,5] {DOT} HIGHEST)",
        "(DotGeneral x y s HIGHEST) (DotGeneral x y s DEFAULT)",
    ),
    "groups-forgotten": (
        f"(Convolution (Not x:s32[1,4,2]) w:s32[2,2,2] {PLAIN})",
        "(Convolution (Not x) w l window g p) (Subtract (Convolution (like -1 x) w l window [1 1] p) (Convolution x w l window g p)) :when ((is-integer x))",
    ),
    "dilation-as-stride": (
        f"(Convolution (Add x:s32[1,4,2] 1) w:s32[1,2,2] {PLAIN})",
        "(Convolution (Add x 1) w l window g p) (Add (Convolution x w l window g p) (Convolution (like 1 x) w l (put window 4 window.strides) g p)) :when ((is-integer x))",
    ),
    "count-in-16-bits": (
        "(Reduce (Convert p:pred[3,5] s64) Add [0])",
        "(Reduce (Convert p s64) Add over) (Convert (Reduce (Convert p s16) Add over) s64) :when ((= (dtype p) pred))",
    ),
    "stride-and-padding": (
        '(Convolution x:f32[2,3,4] w:f32[1,4,2] "b0f,0io->b0f" [[1] [0] [0] [1] [1]] [1 1] DEFAULT)',
        '(Convolution x w "b0f,0io->b0f" window [1 1] p) (DotGeneral x (reshape w (drop (shape w) [0])) "abc,cd->abd" p) :when ((= (get (shape w) 0) 1) (= window.low [0]) (= window.input-dilation [1]) (= (+ (get (shape x) 1) -1) (/ (+ (get (shape x) 1) (get window.high 0) -1) (get window.strides 0))))',
    ),
    "fact-is-not-enough": ("(Sign (Iota s32 [3] 0))", "(Sign x) 1 :when ((non-negative x) (is-integer x))"),
}
STANDARD = {
    "reciprocal": ("(Divide x:f32[4] y:f32[4])", "(Divide x y) (Multiply x (Divide 1 y)) :when ((= (dtype x) f32))"),
    "merged-divisors": (
        "(Divide (Divide x:f32[4] y:f32[4]) z:f32[4])",
        "(Divide (Divide x y) z) (Divide x (Multiply y z)) :when ((= (dtype x) f32))",
    ),
    "moved-factor": (
        "(Multiply (Multiply x:f32[4] y:f32[4]) z:f32[4])",
        "(Multiply (Multiply x y) z) (Multiply x (Multiply y z)) :when ((= (dtype x) f32))",
    ),
    "expanded-square": (
        '(DotGeneral (DotGeneral m:f32[5,4] v:f32[4] "ab,b->a" HIGHEST) (DotGeneral m v "ab,b->a" HIGHEST) "a,a->" HIGHEST)',
        '(DotGeneral r r "a,a->" p) (DotGeneral v (DotGeneral (DotGeneral m m "ab,ac->bc" p) v "ab,b->a" p) "a,a->" p) :when ((= r (DotGeneral m v "ab,b->a" p)) (= (dtype m) f64))',
    ),
    "product-at-default-precision": (
        "(Reduce (Multiply x:f32[4] y:f32[4]) Add [0])",
        "(Reduce (Multiply x y) Add over) (contract x (axes x) y (axes x) (drop (axes x) over) DEFAULT) :when ((can-regroup x))",
    ),
}


def check_of(tmp_path, example, rule, tier="exact"):
    (check,) = egraph_xla.rule_checks(write_rule(tmp_path, f'; fires: {example}\n(rewrite {rule} :name "r")', tier))
    return check


def test_a_fast_rule_is_tried_on_both_sides_of_its_own_number(tmp_path):
    rule = "(Exponential (Minimum x 20)) (Exponential x) :when ((= (dtype x) f32))"
    assert "counterexample" in check_of(tmp_path, "(Exponential (Minimum x:f32[5] 20))", rule, "fast").problems()[0]


@pytest.mark.parametrize("name", [*EXACT, *STANDARD])
def test_false_rule_is_refuted(tmp_path, name):
    check = check_of(tmp_path, *(EXACT | STANDARD)[name], "exact" if name in EXACT else "standard")
    assert any("counterexample to `r`" in problem for problem in check.problems())


@pytest.mark.parametrize(
    "name",
    [
        n
        for n, op in OPS.items()
        if n not in ("Constant", "SortBy", "SortByKeys", "TopK", *ops_with(Trait.CONTROL)) and not op.is_internal
    ],
)
def test_operands_give_the_result_that_was_asked_for(name):
    random, fitting = Random(0), 0
    seeds = Seeds([], [])
    for _ in range(1500):
        draw = _Draw(random, seeds)
        result = TensorType(
            draw.element_type(["f32", "s32", "pred", "c64"]), tuple(draw.size() for _ in range(random.randrange(5)))
        )
        if name == "Lu":
            result = TensorType.of_parts(result, *[TensorType("s32", result.shape[:-1])] * 2)
        try:
            operands, attrs = OPS[name].operands_for(draw, result)
            found = infer(name, tuple(operands), attrs)
        except MISFITS:
            continue
        assert found.shape == result.shape
        if (fitting := fitting + (found == result)) == 40:
            break
    assert fitting == 40


def test_coverage_is_reported_and_a_branch_out_of_reach_is_named(tmp_path, capsys):
    rule = "(Negate (Negate x)) (if (> (rank x) 30) (Abs x) (if (is-float x) x x)) :when ((not (is-complex x)))"
    problems, coverage = findings_of(check_of(tmp_path, "(Negate (Negate x:f32[2]))", rule))
    assert problems == []
    assert {0, 1, 2, 3, 4} <= coverage.ranks
    assert {"f32", "s8", "bf16"} <= coverage.dtypes
    assert [(branch.condition, branch.outcome) for branch in coverage.missed] == [("(> (rank x) 30)", True)]
    assert main(["rules", "check", str(tmp_path)]) == 0
    assert "no case reached line 2, `(> (rank x) 30)` true" in capsys.readouterr().out


def test_rule_that_matches_what_it_builds_without_end(tmp_path):
    rule = "(Not x) (Not (Xor x 0))"
    (problem,) = check_of(tmp_path, "(Not x:s32[2])", rule).problems()
    assert "runs away" in problem
    assert check_of(tmp_path, "(Not x:s32[2])", rule + " :ruleset expand").problems() == []
