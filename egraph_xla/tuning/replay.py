"""A set of changes by name, so that another process, shape or length of loop can make them again."""

import contextlib
from collections import Counter
from collections.abc import Iterable

from egraph_xla.search.patches import CycleError
from egraph_xla.tuning.change import Change, Config, in_order, with_changes
from egraph_xla.tuning.space import Space
from egraph_xla.tuning.task import ChangeName, TuningRecord


def _named(changes: Iterable[Change], extraction: int | None) -> dict[ChangeName, Change]:
    seen, found = Counter[tuple[str, int]](), {}
    for change in in_order(changes):
        found[ChangeName(change.name, change.site, extraction, seen[change.name, change.site])] = change
        seen[change.name, change.site] += 1
    return found


def record_of(space: Space, config: Config, is_input: bool) -> TuningRecord:
    used = [(variation, offered) for variation, offered in space.variations if offered & config]
    names = [name for at, (_, offered) in enumerate(used) for name, own in _named(offered, at).items() if own in config]
    steps = space.walk(config, space.transforms)[1]
    names += [ChangeName(transform.name, site) for transform, step in steps.items() for site in sorted(step.parts)]
    variations = tuple(variation for variation, _ in used)
    return TuningRecord(variations, tuple(names), space.is_raced, is_input, space.task.may_communicate)


def replayed(space: Space, record: TuningRecord) -> tuple[Config, list[ChangeName]]:
    """Those of its changes that are on offer, and the names of the others."""
    config, missing, space.is_raced = Config(), dict.fromkeys(record.changes), record.is_raced

    def add(offered: dict[ChangeName, Change]) -> None:
        nonlocal config
        names = [name for name in offered if name in missing]
        with contextlib.suppress(CycleError):
            space.graph(longer := with_changes(config, (offered[name] for name in names)))
            config = longer
            for name in names:
                del missing[name]

    for at, variation in enumerate(record.variations):
        add(_named(space.propose(variation), at))
    for transform in space.transforms:
        if any(name.name == transform.name for name in missing):
            add(_named(space.offered(transform, config), None))
    return config, list(missing)
