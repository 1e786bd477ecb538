"""The checks of one rule: lint, its examples, and its truth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from egraph_xla.checking import values
from egraph_xla.checking.cases import Case, build_case, parse_example
from egraph_xla.checking.counterexamples import Refuter
from egraph_xla.checking.lint import lint
from egraph_xla.checking.trial import Instance, Trial
from egraph_xla.checking.variants import exhaustive_variants, variants
from egraph_xla.language import library
from egraph_xla.language.files import RuleFile
from egraph_xla.language.rules import Rule
from egraph_xla.language.syntax import Form, Problem
from egraph_xla.options import TIERS
from egraph_xla.search.saturation.applier import Limits
from egraph_xla.search.settings import PathLike, as_paths

# Shared among a file's rules, so that a file takes some seconds however many it has.
_MUTANTS_PER_FILE, _MOST_MUTANTS = 500, 300
_EVALUATIONS_PER_MUTANT = 60


@dataclass
class RuleCheck:
    """Call it to raise an AssertionError for any problem, or ask for `problems()`."""

    name: str
    _file: RuleFile = field(repr=False)
    _rule: Rule | None = field(repr=False)  # None checks the parts of the file that did not compile
    _everyone: Sequence[Rule] = field(repr=False)
    _tier: str = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def __call__(self) -> None:
        problems = self.problems()
        if problems:
            raise AssertionError("\n".join(problems))

    def problems(self) -> list[str]:
        """Each starts with the file and the line."""
        rule = self._rule
        if rule is None:
            return [str(problem.located(self._file.path)) for problem in self._file.problems]
        found = [f"{rule.where}: {complaint}" for complaint in lint(rule, self._everyone)]
        try:
            examples = [parse_example(example.text, example.line) for example in rule.examples]
            cases = [build_case(example, self._file.compiler) for example in examples]
        except Problem as problem:
            return [*found, str(problem.located(rule.path))]
        if cases:
            support, complaints = self._try_examples(rule, cases)
            counterexample = self._counterexample(rule, examples, support)
            found += complaints + ([f"{rule.where}: {counterexample}"] if counterexample else [])
        return found

    def _trial(self, rule: Rule, cases: Sequence[Case], support: Iterable[Rule]) -> Trial:
        budget = 2000 + 200 * len(cases)
        return Trial(cases, [rule, *(other for other in support if other is not rule)], Limits(8, budget, budget), rule)

    def _try_examples(self, rule: Rule, cases: Sequence[Case]) -> tuple[list[Rule], list[str]]:
        """Returns the other rules that the examples need in order to reach this one, and what went wrong."""
        tiers = (None, *TIERS[: TIERS.index(self._tier) + 1])
        helpers = [
            r for r in self._everyone if r.tier in tiers and not r.expands and (not r.layer or r.path == rule.path)
        ]
        uses_facts = any(
            atom.table in {relation.table for relation in self._file.relations.values()} for atom in rule.atoms
        )
        support = [other for other in helpers if other.states_facts and uses_facts]
        complaints = []
        for example, case in sorted(zip(rule.examples, cases, strict=True), key=lambda pair: not pair[0].fires):
            trial = self._trial(rule, [case], support)
            if example.fires and not trial.instances:
                trial = self._trial(rule, [case], helpers)
                support += [r for r in helpers if r not in support and any(r in i.lineage for i in trial.instances)]
                support = helpers if trial.instances and not self._trial(rule, [case], support).instances else support
            record, where = trial.records[rule], f"{rule.path}:{example.line}: `{rule.name}`"
            if example.fires and not trial.instances and not record.fault:
                refusals = "; ".join(f"{guard} refused it" for guard in record.failed_guards)
                complaints.append(
                    f"{where} does not fire on its `fires:` example: {refusals or 'the pattern does not match'}"
                )
            elif not example.fires and trial.instances:
                complaints.append(f"{where} fires on its `skips:` example")
        return support, complaints

    def _counterexample(self, rule: Rule, examples: Sequence[Form], support: Sequence[Rule]) -> str | None:
        mutants = min(_MOST_MUTANTS, _MUTANTS_PER_FILE // len(self._file.rules))
        random = np.random.default_rng(0)
        for cases, exhaustive in (
            (variants(examples, self._file.compiler, mutants), False),
            (exhaustive_variants(examples, self._file.compiler), True),
        ):
            if not cases:
                continue
            trial = self._trial(rule, cases, support)
            refuter = Refuter(trial, self._tier, random)
            chosen, repeats = _within_budget(trial.instances, mutants * _EVALUATIONS_PER_MUTANT, random)
            for instance in chosen:
                found = refuter.refute(instance, ("exhaustive",) if exhaustive else values.STYLES * repeats)
                if found:
                    smaller = [i for i in trial.instances if i.case.size < instance.case.size and not exhaustive]
                    smallest = sorted(smaller, key=lambda i: i.case.size)[:40]
                    shrunk = (refuter.refute(other, values.STYLES * 2) for other in smallest)
                    return refuter.describe(next(filter(None, shrunk), found))
            if fault := trial.fault_of(rule):
                return fault
        return None


def _within_budget(
    instances: list[Instance], evaluations: int, random: np.random.Generator
) -> tuple[list[Instance], int]:
    """The first few claims and as many others as there is time for, and how often each can be tried."""
    shuffled = instances[:4] + [instances[4 + at] for at in random.permutation(max(0, len(instances) - 4))]
    spent = np.cumsum([len(values.STYLES) * (1 + len(i.parts)) * (1 + i.case.size // 20_000) for i in shuffled])
    count = max(12, int(np.searchsorted(spent, evaluations)))
    return shuffled[:count], int(np.clip(evaluations // max(1, spent[-1] if len(spent) else 1), 1, 4))


def rule_checks(rules: PathLike | Iterable[PathLike] | None = None, numerics: str = "standard") -> list[RuleCheck]:
    """One check for each rule in these files or folders, or for each built-in rule.

    A rule outside any tier's folder is held to `numerics`. With pytest, parametrize a test over the list.
    """
    if numerics not in TIERS:
        raise ValueError(f"numerics must be one of {', '.join(TIERS)}, not {numerics!r}")
    paths = as_paths(rules)
    files = [library.compile_file(text) for text in (library.read_texts(paths) if paths else library.built_in_texts())]
    checked = {file.path.resolve() for file in files}
    built_in = [rule for rule in library.all_rules() if rule.path.resolve() not in checked]
    everyone = built_in + [rule for file in files for rule in file.rules]
    checks = []
    for file in files:
        tier = file.tier or numerics
        checks += [RuleCheck(file.path.name, file, None, everyone, tier)] if file.problems else []
        checks += [RuleCheck(rule.name, file, rule, everyone, tier) for rule in file.rules]
    return checks
