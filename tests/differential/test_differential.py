"""A seeded slice of `python -m tests.differential`."""

import pytest

from tests.differential.judge import judge
from tests.support import write_rule

PROGRAMS = 20


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [0, 3])
def test_random_programs(seed):
    verdicts, faults = judge(seed, PROGRAMS)
    assert faults == []
    assert verdicts["exact", "right"] >= 0.7 * PROGRAMS


@pytest.mark.filterwarnings("ignore")
def test_a_false_rule_is_found(tmp_path):
    path = write_rule(tmp_path, '(rewrite (Binary op x _) x :when ((has [Add Subtract Multiply] op)) :name "planted")')
    assert judge(1, PROGRAMS, rules=path)[1]
