"""Saturates random programs with all rules together, and tests every node that any rule adds to any class."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from egraph_xla.checking import values
from egraph_xla.checking.counterexamples import Refuter
from egraph_xla.checking.programs import random_case
from egraph_xla.checking.trial import Trial
from egraph_xla.language.rules import Rule
from egraph_xla.search.saturation.applier import Limits

_BATCH = 25
_ROUNDS = 6


class Batch(NamedTuple):
    programs: int
    claims: int
    findings: dict[str, str]  # by the name of the rule at fault


def audit(rules: Sequence[Rule], count: int, seed: int = 0, loose_tier: str = "standard") -> Iterator[Batch]:
    draw, random = Random(seed), np.random.default_rng(seed)
    cases = [random_case(draw, long_axes=False) for _ in range(count)]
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
