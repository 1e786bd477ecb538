"""A quick slice of `python -m tests.accuracy`."""

import numpy as np
import pytest
from jax import lax

from egraph_xla.language import library
from tests.accuracy.judge import FULL, QUICK, compare, judge
from tests.accuracy.programs import STRUCTURED, SYSTEMS
from tests.support import ROOT, lower, normal, write_rule

# Between them these reach every rule of the standard tier, and every kind of input.
SLICE = (
    *(
        "low rank",
        "diagonal sum",
        "constant factor",
        "factor and mask",
        "weighted copies",
        "kronecker",
        "clipped gradients",
    ),
    *("shared operand", "repeated heads", "edges", "one element", "constant identity", "identity for each", "copies"),
    *("trace", "two reciprocals", "reciprocals on a diagonal", "weighted columns", "sum of sums", "histogram"),
    *("dilated gradient", "weighted norms", "bins of stacked widths", "rounding by a constant", "largest few"),
    *SYSTEMS,
    *STRUCTURED,
    *(
        "over part of a power",
        "power 8.0",
        "power of a magnitude",
        "part of a quotient",
        "transposed identities",
        "square product by broadcasting",
    ),
)


def test_every_standard_rule_is_as_accurate_as_jax_jit():
    verdicts = [judge(name, QUICK) for name in SLICE]
    assert [fault for verdict in verdicts for fault in verdict.faults] == []
    standard = {rule.name for rule in library.select("standard") if rule.tier == "standard"}
    of_f64 = {"vector-logarithm", "vector-log-plus-one"}  # `tests/rules/test_functions.py` has those
    is_written_out = "chlo.erf_inv" not in lower(lax.erf_inv, normal(2)).as_text()  # by newer versions of JAX
    unreached = of_f64 | ({"vector-erf-inv"} if is_written_out else set())
    assert standard - set().union(*(verdict.rules for verdict in verdicts)) == unreached


def test_an_outer_product_of_extreme_factors_does_not_underflow():
    verdict = judge("outer product", FULL)  # it draws magnitudes of 2e30, 9e-31 and 7e-34
    assert verdict.faults == []
    assert "dot-of-outer-product" in verdict.rules


def test_a_rule_that_overflows_is_found_although_it_costs_more(tmp_path):
    path = write_rule(tmp_path, '(rewrite (Multiply (Multiply x a) b) (Multiply x (Multiply a b)) :name "planted")')
    faults = judge("two reciprocals", QUICK, rules=path).faults
    assert any("new NaN" in fault and "planted" in fault for fault in faults)


@pytest.mark.parametrize(
    ("name", "file", "rule"), [("chain", "contractions", "regroup-products"), ("increments", "solves", "dot-of-solve")]
)
def test_a_regrouping_without_its_check_is_found(tmp_path, name, file, rule):
    text = (ROOT / f"rules/standard/{file}.egg").read_text().replace(":check (is-accurate)", "")
    size = QUICK._replace(draws=12)
    faults = judge(name, size, rules=write_rule(tmp_path, text, "standard"), disable=f"standard/{file}").faults
    assert any(rule in fault for fault in faults)


@pytest.mark.parametrize(
    ("ours", "complaint"), [([1, np.inf], "NaN or infinities"), ([1, 0], "zeros"), ([1.0001, 1e-20], "error")]
)
def test_each_kind_of_fault_is_named(ours, complaint):
    truth = np.array([1, 1e-20])
    assert complaint in compare(truth, np.float32(truth), np.float32(ours))[0]
