"""Finds rule files, and selects the rules of one run."""

import fnmatch
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from egraph_xla.errors import RuleError
from egraph_xla.language.expressions import Compiler, Definition, suggestion
from egraph_xla.language.files import RuleFile
from egraph_xla.language.helpers.checks import ACCURACY
from egraph_xla.language.reach import sources_of
from egraph_xla.language.rules import Rule
from egraph_xla.language.schedule import DIRECT
from egraph_xla.options import TIERS
from egraph_xla.system.interrupts import interruptible
from egraph_xla.system.limits import MAX_RULE_BYTES, read_file
from egraph_xla.system.text import decode

BUILT_IN = Path(str(resources.files("egraph_xla.rules"))).resolve()
RESTRUCTURINGS = "restructurings"  # names all that we do to a program after the search
_PRELUDE, _MIGRATIONS = BUILT_IN / "prelude.egg", BUILT_IN / "migrations.egg"


class RuleText(NamedTuple):
    """A file as it was when the run began. Workers and cache keys use this, not the disk."""

    path: Path
    tier: str | None
    text: str


def read_texts(paths: Iterable[Path]) -> tuple[RuleText, ...]:
    files = [file for path in paths for file in (sorted(path.rglob("[!.]*.egg")) if path.is_dir() else [path])]
    for path in paths:
        if path.is_dir() and not any(path in file.parents for file in files):
            raise RuleError(f"{path}: the folder holds no .egg file")
    unique = {file.resolve(): file for file in files}
    return tuple(
        RuleText(file, _tier_of(file, paths), _read(file)) for real, file in unique.items() if real.parent != BUILT_IN
    )


def _tier_of(file: Path, roots: Iterable[Path]) -> str | None:
    """The nearest folder that names a tier, looking no higher than the path that the user gave."""
    depth = min((len(file.relative_to(root).parts) for root in roots if root in file.parents), default=1)
    return next((folder.name for folder in file.absolute().parents[:depth] if folder.name in TIERS), None)


@interruptible
def _read(path: Path) -> str:
    try:
        return decode(read_file(path, MAX_RULE_BYTES))
    except OSError as error:
        raise RuleError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise RuleError(f"{path}: not UTF-8 text ({error.reason} at byte {error.start})") from None


@cache
def built_in_texts() -> tuple[RuleText, ...]:
    return read_texts([BUILT_IN / tier for tier in TIERS])


@cache
def prelude() -> RuleFile:
    return sound(RuleFile(_PRELUDE, "exact").read(_read(_PRELUDE)))


@cache
def retired() -> dict[str, Definition]:
    """The functions that only the rule files of earlier releases call."""
    file = sound(RuleFile(_MIGRATIONS, definitions=dict(prelude().definitions)).read(_read(_MIGRATIONS)))
    return {name: own for name, own in file.definitions.items() if name not in prelude().definitions}


@lru_cache(maxsize=256)
def compile_file(source: RuleText, make_compiler: Callable[..., Compiler] = Compiler) -> RuleFile:
    layer = 0 if BUILT_IN in source.path.resolve().parents else 1
    definitions = prelude().definitions | (retired() if layer else {})
    file = RuleFile(source.path, source.tier, layer, definitions, dict(prelude().relations))
    file.make_compiler = make_compiler
    file.read(source.text)
    file.rules = [_migrated(rule, file) if layer else rule for rule in file.rules]
    return file


def _migrated(rule: Rule, file: RuleFile) -> Rule:
    calls_retired = any(own.source in sources_of(rule, file) for own in retired().values())
    return replace(rule, check=lambda _: ACCURACY) if calls_retired and not (rule.check or rule.states_facts) else rule


def sound(file: RuleFile) -> RuleFile:
    if file.problems:
        raise file.problems[0].located(file.path)
    return file


def all_rules(extra: Sequence[RuleText] = ()) -> list[Rule]:
    """A file that is named twice is loaded once."""
    sources = {source.path.resolve(): source for source in (*built_in_texts(), *extra)}
    return [rule for source in sources.values() for rule in sound(compile_file(source)).rules]


@cache
def short_path(path: Path) -> str:
    """A file's name in reports. That of one in the package does not depend on where that is installed."""
    return path.relative_to(BUILT_IN).as_posix() if path.is_relative_to(BUILT_IN) else str(path)


def _named(rules: Sequence[Rule], patterns: Sequence[str], others: Sequence[str]) -> set[Rule]:
    """The rules that these names, file names or globs stand for."""

    def aliases(rule: Rule) -> tuple[str, ...]:
        files = (rule.path.name, f"{rule.path.parent.name}/{rule.path.name}", str(rule.path))
        group = (RESTRUCTURINGS,) if rule.ruleset in DIRECT and not rule.layer else ()
        return rule.name, *files, *(file.removesuffix(".egg") for file in files), *group

    found: set[Rule] = set()
    for pattern in patterns:
        matching = {rule for rule in rules if any(fnmatch.fnmatchcase(alias, pattern) for alias in aliases(rule))}
        if not matching and not any(fnmatch.fnmatchcase(name, pattern) for name in others):
            names = [*(rule.name for rule in rules), *others]
            raise RuleError(f"no rule or rule file is named `{pattern}`{suggestion(pattern, names)}")
        found |= matching
    return found


def is_in_tier(tier: str | None, numerics: str) -> bool:
    return tier in (None, *TIERS[: TIERS.index(numerics) + 1])


def select(
    numerics: str,
    extra: Sequence[RuleText] = (),
    disable: Sequence[str] = (),
    enable: Sequence[str] = (),
    others: Sequence[str] = (),
    least_prior: float = 0.0,
    target: str | None = None,
    keeps_checks: bool = False,
) -> list[Rule]:
    """The rules of a tier, less those disabled, too likely to lose or for another target. `enable` wins over all that.

    `others` are the names of what else can be disabled. In `fast`, rules lose their checks, unless it `keeps_checks`.
    """
    rules = all_rules(extra)
    off, on = _named(rules, disable, others), _named(rules, enable, others)
    fitting = {rule for rule in rules if is_in_tier(rule.tier, numerics) and rule.prior >= least_prior}
    fitting = {rule for rule in fitting if target in (None, *rule.targets)}
    chosen = [rule for rule in rules if rule in on or (rule in fitting and rule not in off)]
    drops_checks = numerics == "fast" and not keeps_checks
    return [replace(rule, check=None) if rule.check and drops_checks else rule for rule in chosen]


def built_in_rules(tier: str, file: str) -> Sequence[Rule]:
    return compile_file(next(own for own in built_in_texts() if own.path.parts[-2:] == (tier, file))).rules
