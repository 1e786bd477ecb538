"""What the tuner chooses among."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from egraph_xla.report import Verdict
from egraph_xla.search.patches import Patch
from egraph_xla.transforms.transform import Transform


class Status(NamedTuple):
    verdict: Verdict
    speedup: float | None = None  # of a cut-out


PREDICTED = Status("predicted")


@dataclass(eq=False)
class Change:
    """One thing that can be done to the input or left, whether rules or a transform proposed it."""

    name: str  # of its leading rule, or of its transform
    site: int  # an origin
    parameters: Patch | Transform
    prior: float  # the chance that the program is no slower with it
    share: float  # of the predicted time, that is at stake
    origins: frozenset[int] = frozenset()  # of the ops that it changes
    conflicts: frozenset["Change"] = frozenset()
    is_plain: bool = False  # it only removes work, or is forced, so it needs no timing
    is_foreign: bool = False  # a rule of the user's made it, so nothing vouches for its values
    support: Status = PREDICTED  # why it is made, if it is
    refusal: Status | None = None  # why not, if it was considered
    was_raced: bool = False
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def is_native(self) -> bool:
        return isinstance(self.parameters, Transform) and self.parameters.is_native

    @property
    def patch(self) -> Patch | None:
        return self.parameters if isinstance(self.parameters, Patch) else None


Config = frozenset[Change]


def in_order(changes: Iterable[Change]) -> list[Change]:
    return sorted(changes, key=lambda change: change.serial)


def patches_of(changes: Iterable[Change]) -> dict[Patch, Change]:
    return {change.patch: change for change in in_order(changes) if change.patch}


def rewrites_of(changes: Iterable[Change]) -> dict[Patch, Change]:
    """The patches that are more than plain."""
    return patches_of(change for change in changes if not change.is_plain)


def with_changes(config: Config, changes: Iterable[Change]) -> Config:
    """And without what conflicts with them."""
    added = Config(changes)
    displaced = Config().union(*(change.conflicts for change in added))
    return Config(own for own in config - displaced if added.isdisjoint(own.conflicts)) | added


def refuse(config: Config, changes: Iterable[Change], verdict: Verdict) -> Config:
    """`config` without them."""
    for change in (refused := Config(changes)):
        change.refusal = Status(verdict)
    return config - refused


class Move(NamedTuple):
    """A step from the best program so far to a candidate."""

    name: str
    value: float  # the share of the time at stake, times the chance of a gain
    build: Callable[[Config], Config]  # called only once it is the move's turn
    is_favoured: bool = False  # it need only do no harm


class Candidate(NamedTuple):
    name: str
    config: Config
    speedup: float | None = None  # over the input, if it was timed
