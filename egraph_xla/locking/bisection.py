"""Finds the fewest changes that fail a check, by replaying lock files that hold only some of them."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from egraph_xla.display.tables import table
from egraph_xla.errors import Error
from egraph_xla.locking.entries import Entry
from egraph_xla.locking.files import read_lock, write_lock
from egraph_xla.options import SOURCE_LINE
from egraph_xla.tuning.record import NamedChange

_T = TypeVar("_T")


@dataclass(frozen=True)
class Culprit:
    function: str
    source: str
    rules: list[str]


@dataclass(frozen=True)
class Bisection:
    """The check fails with all of `changes` and no others, and passes once any one of them is left out."""

    changes: list[Culprit]  # none if it passes with every change
    among: int
    runs: int

    @property
    def disable(self) -> list[str]:
        """The option that avoids them."""
        names = (own.source if SOURCE_LINE.fullmatch(own.source) else own.rules[0] for own in self.changes)
        return list(dict.fromkeys(names))

    def __str__(self) -> str:
        if not self.changes:
            return f"The check passes with all changes made, of which there are {self.among}."
        rows = [(own.source, own.function, ", ".join(own.rules)) for own in self.changes]
        flags = " ".join(f"--disable {own}" for own in self.disable)
        return (
            f"The check fails with {len(rows)} of {self.among} changes, found in {self.runs} runs:\n"
            f"{table([('line', 'function', 'rules'), *rows])}\n"
            f"To avoid that: disable={self.disable}, or {flags}"
        )


def fewest_failing(items: Sequence[_T], fails: Callable[[list[_T]], bool]) -> list[_T]:
    """All of them must fail together. Each round finds the shortest start that fails, and so needs its last item."""
    needed: list[_T] = []
    while items and not fails(needed):
        length = bisect.bisect_left(range(len(items)), True, 1, key=lambda at: fails([*items[:at], *needed]))
        needed, items = [items[length - 1], *needed], items[: length - 1]
    return needed


def bisected(folder: Path, known: Sequence[Entry], passes: Callable[[Path], bool]) -> Bisection:
    """`passes` runs the job with a lock file. The first has the `known` entries, and gets all that the job needs."""
    paths = (folder / f"{run}.lock" for run in itertools.count())

    def run(entries: Sequence[Entry]) -> tuple[bool, Path]:
        write_lock(path := next(paths), entries)
        return passes(path), path

    has_passed, whole = run(known)
    entries = list(read_lock(whole).values())
    changes = [(entry.subject, change) for entry in entries for change in entry.record.changes]
    if has_passed:
        return Bisection([], len(changes), 1)

    def fails(chosen: list[tuple[object, NamedChange]]) -> bool:
        parts = [own.with_only({change for subject, change in chosen if subject == own.subject}) for own in entries]
        return not run(parts)[0]

    if not (found := fewest_failing(changes, fails)):  # type: ignore[arg-type]
        if run([own.as_written() for own in entries])[0]:
            raise Error(
                "the check fails with no change made, yet passes under plain JAX: writing the program out did it"
            )
        raise Error("the check fails under plain JAX too, so no change is to blame")
    culprits = [Culprit(subject.function, change.source, list(change.rules)) for subject, change in found]
    return Bisection(culprits, len(changes), int(next(paths).stem))
