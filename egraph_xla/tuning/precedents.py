"""What won for one shape of a function is the only candidate for its other shapes of about that size."""

import contextlib
import math
from collections.abc import Iterable
from typing import NamedTuple

from egraph_xla.errors import Error
from egraph_xla.ir.graph import Graph
from egraph_xla.search.outcome import Variation
from egraph_xla.search.patches import CycleError
from egraph_xla.system import cache
from egraph_xla.system.records import Codec
from egraph_xla.tuning import policy
from egraph_xla.tuning.change import Candidate, Change, Config, Move, patches_of, with_changes
from egraph_xla.tuning.decision_cache import key_of
from egraph_xla.tuning.space import Space


class Precedent(NamedTuple):
    nanoseconds: float  # predicted, of that shape
    is_input: bool
    variations: list[tuple[float | None, tuple[tuple[str, float], ...], str]]  # that proposed its patches
    changes: list[tuple[str, int]]  # by name and site, without the plain ones


_CODEC = Codec(Precedent)


def _key(space: Space) -> str | None:
    """Another shape has the same ops in the same order. A user's rules and a longer search get no short cut."""
    task = space.task
    if not task.is_a_call or task.settings.tune_budget or task.settings.rule_texts:
        return None
    ops = " ".join(origin.op.name for origin in task.origins).encode()
    dtypes = sorted({node.type.dtype for node in task.graph.nodes})
    return key_of(ops, task.settings, "precedents", task.program.name, dtypes, task.job and task.job.round)


def _stored(key: str | None) -> list[Precedent]:
    return list(_CODEC.unpack(entry)) if key and (entry := cache.get(key)) else []


def _is_near(precedent: Precedent, space: Space) -> bool:
    return abs(math.log(space.total / precedent.nanoseconds)) <= math.log(policy.NEAR_IN_SIZE)


def recall(space: Space) -> Precedent | None:
    return next((own for own in _stored(_key(space)) if _is_near(own, space)), None)


def record(space: Space, winner: Config | None, is_input: bool = False) -> None:
    """None withdraws those that would be recalled for this shape."""
    if not (key := _key(space)):
        return
    precedents = [own for own in _stored(key) if not _is_near(own, space)]
    if winner is not None:
        made = [own for own in winner if not own.is_plain]
        used = [own for own, changes in space.variations if changes.intersection(made)]
        variations = list(dict.fromkeys((own.premium, own.constants, own.wanted) for own in used))
        precedents.append(Precedent(space.total, is_input, variations, [(own.name, own.site) for own in made]))
    cache.put(key, _CODEC.pack(precedents))


def replayed(space: Space, precedent: Precedent) -> Config:
    """Those of its changes that this shape is offered too."""
    wanted, first = set(precedent.changes), Variation(policy.GENEROUS_PREMIUM)

    def among(offered: Iterable[Change]) -> list[Change]:
        return [own for own in offered if (own.name, own.site) in wanted]

    offered = space.propose(first)
    config = Config(own for own in offered if own.is_plain).union(among(offered))
    for variation in (Variation(premium, costs, wanted=rule) for premium, costs, rule in precedent.variations):
        with contextlib.suppress(Error, CycleError):
            if variation != first:
                wanted -= {(own.name, own.site) for own in patches_of(config).values()}
                space.graph(longer := with_changes(config, among(space.propose(variation))))
                config = longer
    for transform in (own for own in space.transforms if any(name == own.name for name, _ in wanted)):
        config = config.union(among(space.offered(transform, config)))
    return config


class NoMoves(NamedTuple):
    """In place of the neighbours of a candidate."""

    space: Space

    def graph(self, config: Config) -> Graph:
        return self.space.graph(config)

    def moves(self, best: Candidate) -> Iterable[Move]:
        return ()

    def stake(self, changes: Iterable[Change]) -> float:
        return sum(change.share for change in changes)
