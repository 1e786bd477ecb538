"""Saturates random programs with all rules together, and tests every node that any rule adds to any class."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import hypothesis
import numpy as np
from hypothesis import strategies

from egraph_xla.checking import values
from egraph_xla.checking.cases import Case
from egraph_xla.checking.counterexamples import Refuter
from egraph_xla.checking.programs import random_case
from egraph_xla.checking.trial import Trial
from egraph_xla.language.rules import Rule
from egraph_xla.saturation.applier import Limits

_BATCH = 25
_ROUNDS = 6


class Batch(NamedTuple):
    programs: int
    claims: int
    findings: dict[str, str]  # by the name of the rule at fault


def draw_cases(count: int, seed: int) -> list[Case]:
    cases: list[Case] = []

    # Hypothesis supplies a generator for each program. Left to make each choice, it favours tiny programs.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(strategies.randoms(use_true_random=True).map(random_case))
    def collect(case: Case) -> None:
        cases.append(case)

    collect()
    return cases


def audit(rules: Sequence[Rule], count: int, seed: int = 0, loose_tier: str = "standard") -> Iterator[Batch]:
    cases, random = draw_cases(count, seed), np.random.default_rng(seed)
    for start in range(0, len(cases), _BATCH):
        batch = cases[start : start + _BATCH]
        trial = Trial(batch, rules, Limits(_ROUNDS, 150 * _BATCH, 20 * _BATCH))
        findings = {rule: fault for rule in rules if (fault := trial.fault_of(rule))}
        for instance in trial.instances:
            refuter = Refuter(trial, instance.rule.tier or loose_tier, random)
            styles = [values.MODERATE[random.integers(2)], values.STYLES[random.integers(2, len(values.STYLES))]]
            found = None if instance.rule in findings else refuter.refute(instance, styles)
            if found:
                findings[instance.rule] = refuter.describe(found)
        yield Batch(len(batch), len(trial.instances), {r.name: f"{r.where}: {text}" for r, text in findings.items()})
