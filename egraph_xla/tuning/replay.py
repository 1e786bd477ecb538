"""From a set of changes to their names and back, for another process, shape or length of loop."""

import contextlib
from collections import Counter
from collections.abc import Iterable

from egraph_xla.search.patches import CycleError, apply_patches
from egraph_xla.tuning.change import Change, Config, in_order, patches_of, with_changes
from egraph_xla.tuning.record import NamedChange, TuningRecord
from egraph_xla.tuning.space import Space


def _named(changes: Iterable[Change], extraction: int | None) -> dict[NamedChange, Change]:
    seen, found = Counter[tuple[str, int]](), {}
    for change in in_order(changes):
        key, rules = (change.name, change.site), change.patch.rules if change.patch else ()
        found[NamedChange(*key, extraction, seen[key], rules, change.site)] = change
        seen[key] += 1
    return found


def record_of(space: Space, config: Config, is_input: bool) -> TuningRecord:
    used = [(variation, offered) for variation, offered in space.variations if offered & config]
    names = [name for at, (_, offered) in enumerate(used) for name, own in _named(offered, at).items() if own in config]
    for transform, step in space.walk(config, space.transforms)[1].items():
        parts = sorted(step.parts.items())
        names += [NamedChange(transform.name, site, rules=(transform.name,), origin=own.origin) for site, own in parts]
    variations = tuple(variation for variation, _ in used)
    return TuningRecord(variations, tuple(names), space.is_raced, is_input, space.task.may_communicate)


def replayed(space: Space, record: TuningRecord) -> tuple[Config, list[NamedChange]]:
    """Those of its changes that are on offer, and the names of the others."""
    config, made, space.is_raced = Config(), set[NamedChange](), record.is_raced

    def add(offered: dict[NamedChange, Change]) -> None:
        nonlocal config
        names = offered.keys() & set(record.changes)
        with contextlib.suppress(CycleError):
            longer = with_changes(config, (offered[name] for name in names))
            apply_patches(space.task.graph, patches_of(longer))
            config = longer
            made.update(names)

    for at, variation in enumerate(record.variations):
        if any(own.extraction == at for own in record.changes):
            add(_named(space.propose(variation), at))
    for transform in space.transforms:
        if any(own.name == transform.name for own in record.changes):
            add(_named(space.offered(transform, config), None))
    return config, [own for own in record.changes if own not in made]
