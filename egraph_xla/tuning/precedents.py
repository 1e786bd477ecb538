"""What won for one shape of a function is the only candidate for its other shapes of about that size."""

import math
from typing import NamedTuple

from egraph_xla.system import cache
from egraph_xla.system.records import Codec
from egraph_xla.tuning import policy
from egraph_xla.tuning.decision_cache import RECORD_TYPES, key_of
from egraph_xla.tuning.record import TuningRecord
from egraph_xla.tuning.space import Space


class Precedent(NamedTuple):
    nanoseconds: float  # predicted, of that shape
    record: TuningRecord


_CODEC = Codec(Precedent, *RECORD_TYPES)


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


def recall(space: Space) -> TuningRecord | None:
    return next((own.record for own in _stored(_key(space)) if _is_near(own, space)), None)


def remember(space: Space, winner: TuningRecord | None) -> None:
    """None withdraws those that would be recalled for this shape."""
    if key := _key(space):
        others = [own for own in _stored(key) if not _is_near(own, space)]
        cache.put(key, _CODEC.pack([*others, Precedent(space.total, winner)] if winner else others))
