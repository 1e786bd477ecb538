"""Which changes were lost and gained between two reports, two summaries of `run`, or two lock files."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from egraph_xla.errors import InputError
from egraph_xla.locking.files import read_lock
from egraph_xla.report import FORMAT, Report
from egraph_xla.system.limits import MAX_LOCK_BYTES, read_file
from egraph_xla.system.text import decode
from egraph_xla.tuning.record import UNNAMED


class Made(NamedTuple):
    rule: str
    source: str


class Listed(NamedTuple):
    """A program, as a file lists it."""

    title: str
    version: str  # tells apart those of one title
    changes: list[Made]
    fallback: str | None = None


class Difference(NamedTuple):
    title: str
    lost: list[Made]
    gained: list[Made]
    note: str = ""


def compare_files(old: Path, new: Path) -> list[Difference]:
    (old_kind, before), (new_kind, after) = _read(old), _read(new)
    if old_kind != new_kind:
        raise InputError(f"{new}: it is a {new_kind}, but {old} is a {old_kind}")
    if old_kind == "report":  # its name may be that of an input file
        before = [before[0]._replace(title=after[0].title)]
    sides = defaultdict[str, tuple[list[Listed], list[Listed]]](lambda: ([], []))
    for side, programs in enumerate((before, after)):
        for program in programs:
            sides[program.title][side].append(program)
    found = (own for title, (first, second) in sides.items() for own in _differences(title, first, second))
    return [own for own in found if own.lost or own.gained]


def _differences(title: str, before: list[Listed], after: list[Listed]) -> Iterator[Difference]:
    """A lock file keeps the entry of a function that was edited, so a new one is held against the most alike."""
    versions = {own.version: own for own in before}
    for new in after:
        rivals = [versions[new.version]] if new.version in versions else before or [new._replace(changes=[])]
        yield min((_between(old, new) for old in rivals), key=lambda own: len(own.lost))
    if all(own.version in versions for own in after):
        gone = versions.keys() - {own.version for own in after}
        yield from (Difference(title, versions[own].changes, [], "it is gone") for own in sorted(gone))


def _between(old: Listed, new: Listed) -> Difference:
    """A change whose line has moved is still the same change."""
    lost, gained = list(old.changes), list(new.changes)
    keys: tuple[Callable[[Made], object], ...] = (lambda own: own, lambda own: own.rule)
    for key in keys:
        for change in list(lost):
            if twin := next((own for own in gained if key(own) == key(change)), None):
                lost.remove(change)
                gained.remove(twin)
    return Difference(new.title, lost, gained, f"it fell back: {new.fallback}" if new.fallback else "")


def _read(path: Path) -> tuple[str, list[Listed]]:
    try:
        data = json.loads(decode(read_file(path, MAX_LOCK_BYTES)))
        if "entries" in data:
            return "lock file", _locked(path)
        if data["format"] > FORMAT:
            raise ValueError(f"format {data['format']} is newer than this version reads")
        if "programs" not in data:
            return "report", [_reported(data["name"], "", data)]
        titles = [f"{own['function']}({' '.join(own['shapes'])})" for own in data["programs"]]
        versions = (str(titles[:at].count(title)) for at, title in enumerate(titles))
        return "summary of `run`", list(map(_reported, titles, versions, (own["report"] for own in data["programs"])))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        if isinstance(error, json.JSONDecodeError) and error.doc[error.pos :].startswith("<" * 7):
            cause = f"line {error.lineno} has a merge conflict marker"
        raise InputError(f"{path}: not a report or a lock file: {cause}") from None


def _locked(path: Path) -> list[Listed]:
    return [
        Listed(
            f"{subject.function}({subject.arguments})",
            subject.options + subject.program,
            [Made(own.name, own.source) for own in entry.record.changes if own.name != UNNAMED],
        )
        for subject, entry in read_lock(path).items()
    ]


def _reported(title: str, version: str, data: Any) -> Listed:
    if data is None:
        return Listed(title, version, [])
    report = Report.from_json(json.dumps(data))
    return Listed(title, version, [Made(own.rules[0], own.source) for own in report.changes], report.fallback)
