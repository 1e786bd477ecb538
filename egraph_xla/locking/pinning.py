"""Decides a program as its entry in a lock file says, or makes that entry."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from egraph_xla.errors import LockError
from egraph_xla.locking.entries import Entry, Subject
from egraph_xla.locking.files import add_entry, read_lock
from egraph_xla.locking.subjects import digest_of, why_missing
from egraph_xla.search.outcome import CUT_SHORT
from egraph_xla.system.worker import WorkerFailure
from egraph_xla.tuning.replay import replayed
from egraph_xla.tuning.reporting import result_of
from egraph_xla.tuning.space import Space
from egraph_xla.tuning.task import TuningResult, TuningTask
from egraph_xla.tuning.versions import versions

BY_A_LOCK = "lock"


class Stale(Exception):
    """An entry no longer gives the program that it gave."""


def entry_of(task: TuningTask, subject: Subject, result: TuningResult) -> Entry:
    changes = tuple(replace(own, source=task.source_of(own.origin)) for own in result.record.changes)
    made_with = ", ".join(f"{name} {versions()[name]}" for name in ("egraph_xla", "jax"))
    digest = "" if result.is_input else digest_of(result.outcome.graph)
    return Entry(subject, result.record._replace(changes=changes), task.settings.measures, digest, made_with)


def replay(task: TuningTask, entry: Entry) -> TuningResult:
    """Runs nothing. Raises Stale, or WorkerFailure if the search met a limit."""
    settings = task.settings._replace(measures=entry.was_timed)
    space = Space(replace(task, settings=settings, may_communicate=entry.record.may_communicate))
    config, missing = replayed(space, entry.record)
    result = result_of(space, config, entry.record.is_input)
    if (reason := result.outcome.stop_reason) in CUT_SHORT:
        raise WorkerFailure(reason)
    if entry.result and missing:
        raise Stale(f"`{missing[0].name}` at {missing[0].source} no longer applies; it did with {entry.versions}")
    if entry.result and entry.result != digest_of(result.outcome.graph):
        raise Stale(f"its changes give another program than they gave with {entry.versions}")
    return result._replace(by=BY_A_LOCK)


def pinned(task: TuningTask, path: Path, subject: Subject, decide: Callable[[], TuningResult]) -> TuningResult:
    entries = read_lock(path)
    try:
        if old := entries.get(subject):
            return replay(task, old)
        cause = why_missing(subject, entries) if path.exists() else "its entry is missing: there is no such file"
    except Stale as stale:
        cause = f"its entry is stale: {stale}"
    except WorkerFailure as failure:
        if task.settings.is_frozen:  # a fallback would give other bits
            raise LockError(f"{path}: {subject.function}: its entry could not be replayed: {failure}") from None
        raise
    if task.settings.is_frozen:
        advice = "Run once without `frozen` to add it."
        raise LockError(f"{path}: {subject.function}({subject.arguments}): {cause}. {advice}")
    result = decide()
    warnings = [f"{path}: {cause}, so it was decided again"] if old else []
    entry = entry_of(task, subject, result)
    try:
        replay(task, entry)
    except (Stale, WorkerFailure) as stale:
        warnings.append(f"it is locked as written, since no later run could repeat its changes: {stale}")
        entry, result = entry.as_written(), replay(task, entry.as_written())
    if (kept := add_entry(path, entry, old)) is not entry:
        result = replay(task, kept)
    return result._replace(warnings=(*result.warnings, *warnings))
