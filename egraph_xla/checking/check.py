"""The checks of one rule: lint, its examples, and its truth."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from egraph_xla.checking.cases import Case, build_case, parse_example
from egraph_xla.checking.coverage import Coverage, Probe
from egraph_xla.checking.lint import lint, runaway
from egraph_xla.checking.truth import Bench, Search
from egraph_xla.language import library
from egraph_xla.language.files import RuleFile
from egraph_xla.language.rules import Rule
from egraph_xla.language.syntax import Problem
from egraph_xla.options import TIERS
from egraph_xla.search.settings import PathLike, as_paths


class Findings(NamedTuple):
    problems: list[str]
    coverage: Coverage | None = None  # None if no case was tried


@dataclass
class RuleCheck:
    """Call it to raise an AssertionError for any problem, or ask for `problems()`."""

    name: str
    _file: RuleFile = field(repr=False)
    _rule: Rule | None = field(repr=False)  # None checks the parts of the file that did not compile
    _everyone: Sequence[Rule] = field(repr=False)
    _tier: str = field(repr=False)
    _probe: Probe = field(repr=False, default_factory=Probe)

    def __str__(self) -> str:
        return self.name

    def __call__(self) -> None:
        problems = self.problems()
        if problems:
            raise AssertionError("\n".join(problems))

    def problems(self) -> list[str]:
        """Each starts with the file and the line."""
        return findings_of(self).problems

    def _try_examples(self, bench: Bench, cases: Sequence[Case]) -> tuple[list[Rule], list[str]]:
        """Returns the other rules that the examples need in order to reach this one, and what went wrong."""
        rule, tiers = bench.rule, (None, *TIERS[: TIERS.index(self._tier) + 1])
        helpers = [
            r for r in self._everyone if r.tier in tiers and not r.expands and (not r.layer or r.path == rule.path)
        ]
        uses_facts = any(
            atom.table in {relation.table for relation in self._file.relations.values()} for atom in rule.atoms
        )
        support = [other for other in helpers if other.states_facts and uses_facts]
        complaints = []
        for example, case in sorted(zip(rule.examples, cases, strict=True), key=lambda pair: not pair[0].fires):
            trial = bench.trial([case], support)
            if example.fires and not trial.instances:
                trial = bench.trial([case], helpers)
                support += [r for r in helpers if r not in support and any(r in i.lineage for i in trial.instances)]
                support = helpers if trial.instances and not bench.trial([case], support).instances else support
            record, where = trial.records[rule], f"{rule.path}:{example.line}: `{rule.name}`"
            if example.fires and not trial.instances and not record.fault:
                refusals = "; ".join(f"{guard} refused it" for guard in record.failed_guards)
                complaints.append(
                    f"{where} does not fire on its `fires:` example: {refusals or 'the pattern does not match'}"
                )
            elif not example.fires and trial.instances:
                complaints.append(f"{where} fires on its `skips:` example")
        return support, complaints


def findings_of(check: RuleCheck, effort: int = 1) -> Findings:
    """`effort` multiplies the number of cases."""
    rule, file = check._rule, check._file
    if rule is None:
        return Findings([str(problem.located(file.path)) for problem in file.problems])
    found = [f"{rule.where}: {complaint}" for complaint in lint(rule, check._everyone)]
    try:
        examples = [parse_example(example.text, example.line) for example in rule.examples]
        cases = [build_case(example, file.compiler) for example in examples]
    except Problem as problem:
        return Findings([*found, str(problem.located(rule.path))])
    if not cases:
        return Findings(found)
    bench = Bench(rule, file, check._probe, check._tier)
    support, complaints = check._try_examples(bench, cases)
    search = Search(bench, support, effort)
    faults = search.counterexample(examples, cases), runaway(rule, cases[0])
    return Findings([*found, *complaints, *(f"{rule.where}: {fault}" for fault in faults if fault)], search.coverage)


def rule_checks(rules: PathLike | Iterable[PathLike] | None = None, numerics: str = "standard") -> list[RuleCheck]:
    """One check for each rule in these files or folders, or for each built-in rule.

    A rule outside any tier's folder is held to `numerics`. With pytest, parametrize a test over the list.
    """
    if numerics not in TIERS:
        raise ValueError(f"numerics must be one of {', '.join(TIERS)}, not {numerics!r}")
    paths = as_paths(rules)
    probes = {text: Probe() for text in (library.read_texts(paths) if paths else library.built_in_texts())}
    files = [library.compile_file(text, probe.compiler) for text, probe in probes.items()]
    checked = {file.path.resolve() for file in files}
    built_in = [rule for rule in library.all_rules() if rule.path.resolve() not in checked]
    everyone = built_in + [rule for file in files for rule in file.rules]
    checks = []
    for file, probe in zip(files, probes.values(), strict=True):
        tier = file.tier or numerics
        checks += [RuleCheck(file.path.name, file, None, everyone, tier)] if file.problems else []
        checks += [RuleCheck(rule.name, file, rule, everyone, tier, probe) for rule in file.rules]
    return checks
