"""`egraph-xla rules`."""

import argparse

from egraph_xla.checking.audit import audit
from egraph_xla.checking.check import findings_of, rule_checks
from egraph_xla.checking.coverage import HEADINGS
from egraph_xla.cli import proofs
from egraph_xla.display.tables import table
from egraph_xla.language import library
from egraph_xla.language.reference import reference
from egraph_xla.language.rules import Rule
from egraph_xla.proving.statuses import known_status
from egraph_xla.search.settings import Settings, make_settings
from egraph_xla.system.progress import progress_bar
from egraph_xla.transforms import catalogue


def run(arguments: argparse.Namespace) -> int:
    if arguments.action == "reference":
        print(reference(), end="")
        return 0
    arguments.paths += arguments.rules
    return {"list": _list, "check": _check, "prove": proofs.run, "audit": _audit}[arguments.action](arguments)


def _selected(arguments: argparse.Namespace) -> tuple[Settings, list[Rule]]:
    """The rules of every target. Each keeps its check, without which it would not keep its own tier's promise."""
    settings = make_settings(arguments.numerics, "cpu", arguments.paths, arguments.disable, arguments.enable)
    named = settings.disable, settings.enable, catalogue.NAMES
    return settings, library.select(settings.numerics, settings.rule_texts, *named, keeps_checks=True)


def _list(arguments: argparse.Namespace) -> int:
    settings, used = _selected(arguments)
    files = {text.path: library.compile_file(text) for text in (*library.built_in_texts(), *settings.rule_texts)}
    rows = [
        (
            rule.name,
            rule.tier or "any",
            "on" if rule in used else "off",
            status.word if (status := known_status(rule, files[rule.path])) else "not tried",
            f"{rule.path.name}:{rule.source.line}",
            " ".join(rule.targets),
            rule.summary.split(". ")[0],
        )
        for rule in library.all_rules(settings.rule_texts)
    ]
    made = catalogue.selected(settings.disable, settings.enable)
    rows += [
        (
            own.name,
            "exact",
            "on" if own in made else "off",
            "",
            library.RESTRUCTURINGS,
            " ".join(own.targets),
            own.summary,
        )
        for own in catalogue.TRANSFORMS
    ]
    print(table([("rule", "tier", "state", "proof", "file", "for", "what it does"), *rows]))
    return 0


def _check(arguments: argparse.Namespace) -> int:
    checks, failed = rule_checks(arguments.paths, arguments.numerics), 0
    rows: list[tuple[str, ...]] = [("rule", *HEADINGS)]
    with progress_bar("checking rules", len(checks)) as bar:
        for check in checks:
            problems, coverage = findings_of(check, arguments.effort)
            failed += bool(problems)
            for problem in problems:
                bar.write(problem)
            if coverage and not problems:
                rows.append((check.name, *coverage.row()))
                for branch in coverage.missed:
                    bar.write(f"note: `{check.name}`: no case reached {branch}")
            bar.update()
    if len(rows) > 1:
        print(table(rows))
    print(f"{len(checks) - failed} passed, {failed} failed" if checks else "found no rule to check")
    return int(failed > 0 or not checks)


def _audit(arguments: argparse.Namespace) -> int:
    _, rules = _selected(arguments)
    programs = claims = 0
    at_fault: set[str] = set()
    with progress_bar("auditing", arguments.programs) as bar:
        for batch in audit(rules, arguments.programs, arguments.seed, arguments.numerics):
            programs, claims = programs + batch.programs, claims + batch.claims
            for name in sorted(batch.findings.keys() - at_fault):
                bar.write(batch.findings[name])
            at_fault |= batch.findings.keys()
            bar.update(batch.programs)
    print(f"{programs} programs, {claims} rewrites and facts tested, {len(at_fault)} rules at fault")
    return int(bool(at_fault))
