"""The search for a counterexample to one rule, among variants of its examples and cases drawn from its pattern."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from egraph_xla.checking import values
from egraph_xla.checking.cases import Case
from egraph_xla.checking.counterexamples import Refuter
from egraph_xla.checking.coverage import Branch, Coverage, Probe
from egraph_xla.checking.drawing import Seeds, drawn_cases
from egraph_xla.checking.loops import LoopTrial
from egraph_xla.checking.promises import broken_promise
from egraph_xla.checking.trial import Instance, Trial
from egraph_xla.checking.variants import exhaustive_variants, long_variants, variants
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.language.files import RuleFile
from egraph_xla.language.reach import atoms_in, sources_of
from egraph_xla.language.rules import Rule
from egraph_xla.language.schedule import LOOPS
from egraph_xla.language.syntax import Form
from egraph_xla.language.terms import Term
from egraph_xla.search.saturation.applier import Limits

# Shared among a file's rules, so that a file takes some seconds however many it has.
_CASES_PER_FILE, _FEWEST_CASES, _MOST_CASES = 600, 40, 300
_EVALUATIONS_PER_CASE = 70
_LARGEST_LONG_CASE, _LARGEST_UNROLLED = 1 << 19, 4000  # elements in all
_EXHAUSTIVE = ("exhaustive",)

Styles = tuple[str, ...]


@dataclass
class Bench:
    """A rule under test, with the file that it was compiled in."""

    rule: Rule
    file: RuleFile
    probe: Probe
    tier: str

    def trial(self, cases: Sequence[Case], support: Iterable[Rule]) -> Trial | LoopTrial:
        if self.rule.ruleset == LOOPS:
            return LoopTrial(cases, self.rule, self.probe)
        budget, others = 2000 + 200 * len(cases), (other for other in support if other is not self.rule)
        return Trial(cases, [self.rule, *others], Limits(8, budget, budget), self.rule, self.probe)


class Search:
    def __init__(self, bench: Bench, support: Sequence[Rule], effort: int = 1) -> None:
        self._bench, self._rule, self._support, self._effort = bench, bench.rule, support, effort
        self._sources = sources_of(bench.rule, bench.file)
        self._count = effort * int(np.clip(_CASES_PER_FILE // len(bench.file.rules), _FEWEST_CASES, _MOST_CASES))
        self._random = np.random.default_rng(effort)
        self.coverage = Coverage.of(bench.rule, bench.probe.branches_in(self._sources))

    def counterexample(self, examples: Sequence[Form], cases: Sequence[Case]) -> str | None:
        compiler = self._bench.file.compiler
        seeds = Seeds(atoms_in(self._sources), cases)
        varied = variants(examples, compiler, self._count // 2)
        if found := self._among(varied, seeds, share=0.4):
            return found
        for case in varied[:: 1 + len(varied) // 12]:
            seeds.add(case)
        stating = [self._rule, *self._support]
        drawn, refusals = drawn_cases(self._rule, seeds, stating, self._count, self._bench.probe, self._effort)
        self._note_refusals(refusals)
        largest = _LARGEST_UNROLLED if self._rule.expands else _LARGEST_LONG_CASE
        return (
            self._among(drawn, seeds, share=1)
            or self._among(long_variants(examples, compiler, seeds.telling_sizes, largest), seeds, 0.1, values.SUMMING)
            or self._among(exhaustive_variants(examples, compiler), seeds, 1, _EXHAUSTIVE)
        )

    def _note_refusals(self, guards: Iterable[str]) -> None:
        self.coverage.reach(Branch(self._rule.source.line, text, False) for text in guards)

    def _among(self, cases: Sequence[Case], seeds: Seeds, share: float, styles: Styles = values.STYLES) -> str | None:
        if not cases:
            return None
        trial, tier = self._bench.trial(cases, self._support), self._bench.tier
        refuter = Refuter(trial, tier, self._random, seeds.numbers)
        self._note_refusals(trial.records[self._rule].failed_guards)
        chosen, repeats = _within_budget(trial.instances, share * self._count * _EVALUATIONS_PER_CASE, self._random)
        for instance in chosen:
            self._note(instance)
            if found := refuter.refute(instance, styles * (1 if styles is _EXHAUSTIVE else repeats)):
                smaller = [i for i in trial.instances if i.case.size < instance.case.size and styles is not _EXHAUSTIVE]
                smallest = sorted(smaller, key=lambda i: i.case.size)[:40]
                shrunk = (refuter.refute(other, values.STYLES * 2) for other in smallest)
                return refuter.describe(next(filter(None, shrunk), found))
        broken = (broken_promise(instance, tier) for instance in trial.instances)
        return trial.fault_of(self._rule) or next(filter(None, broken), None)

    def _note(self, instance: Instance) -> None:
        coverage, types = self.coverage, [term.type for term in _matched(instance)]
        coverage.claims += 1
        coverage.ranks.update(type.rank for type in types)
        coverage.dtypes.update(type.dtype for type in types)
        coverage.longest_axis = max([coverage.longest_axis, *(size for type in types for size in type.shape)])
        coverage.reach(instance.branches)


def _matched(instance: Instance) -> list[Term]:
    parts = instance.left.new_parts(set()) if instance.left and instance.left.op else [instance.case.root]
    return [term for term in (*parts, *instance.leaves) if not term.type.parts]


def _within_budget(
    instances: list[Instance], evaluations: float, random: np.random.Generator
) -> tuple[list[Instance], int]:
    """As many claims as there is time for, first those that bring something new; and how often each can be tried."""
    shuffled = instances[:4] + [instances[4 + at] for at in random.permutation(max(0, len(instances) - 4))]
    seen: set[object] = set()
    novel, others = list[Instance](), list[Instance]()
    for instance in shuffled:
        types = [term.type for term in _matched(instance)]
        traits = {*instance.branches, max(type.rank for type in types), *(part.op for part in instance.parts)}
        traits |= {
            (DTYPES[t.dtype].kind, DTYPES[t.dtype].bits < 32, max(t.shape, default=0).bit_length() // 4) for t in types
        }
        (others if traits <= seen else novel).append(instance)
        seen |= traits
    ordered = novel + others
    spent = np.cumsum([len(values.STYLES) * (1 + len(i.parts)) * (1 + i.case.size // 20_000) for i in ordered])
    count = max(12, min(24, len(novel)), int(np.searchsorted(spent, evaluations)))
    return ordered[:count], int(np.clip(evaluations // max(1, spent[-1] if len(spent) else 1), 1, 4))
