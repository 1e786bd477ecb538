"""When a program has used enough time to repay a round of optimizing, and what such a round takes and gives."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from egraph_xla.ir.types import Literal
from egraph_xla.lowering.native.calls import Kernel
from egraph_xla.report import Report
from egraph_xla.search.settings import Settings
from egraph_xla.system.machine import cores

_USUAL_SAVING = 0.25  # that is expected until the cost model has been asked
_LEAST_SAVING = 0.04  # that is expected whatever the model says, and so about the most that a round in vain costs
_LEAST_USE, _ASKING_SECONDS = 1.5, 4.0  # before the model is asked; and of that work, with starting its children
_SEARCH_SECONDS, _COMPILES = 6.0, 3  # of a round; the input, a candidate and the winner
_TIMING_SECONDS = 1.5
# Of a core, that work of low priority takes from the job. An idle core still shares its caches.
_SHARE_OF_A_BUSY_CORE, _SHARE_OF_AN_IDLE_CORE = 0.7, 0.25
_GROWTH, _GROWTH_AFTER_A_DISTURBANCE = 8, 2  # of the time used, from one round to the next


class Parcel(NamedTuple):
    """A program, for the background child."""

    name: str
    module: bytes
    closed_over: dict[int, Literal]
    kept_apart: list[str]
    settings: Settings
    kernels: tuple[Kernel, ...]  # of the functions that are kept apart


class Improvement(NamedTuple):
    report: Report
    executable: bytes | None
    module: bytes | None  # if the child could not compile it
    kernels: tuple[Kernel, ...]
    was_short: bool  # of budget
    is_lasting: bool


_cores = functools.cache(cores)


def interference(busy_cores: float) -> float:
    """What a second of work beside it costs a job that keeps so many cores busy."""
    idle = min(1.0, max(0.0, _cores() - busy_cores))
    return (idle * _SHARE_OF_AN_IDLE_CORE + (1 - idle) * _SHARE_OF_A_BUSY_CORE) / _cores()


@dataclass
class History:
    """What all runs have learnt of a program. The time that it has used is the best guess of what it will use."""

    used: float = 0.0
    lasted: float = 0.0  # from its first call to its last, in the latest run
    call_seconds: float = 0.0
    compile_seconds: float = 0.0
    predicted_saving: float | None = None
    rounds: int = 0
    next_round: float = 0.0  # at so much use; infinite once the program has settled

    @property
    def work_seconds(self) -> float:
        return _SEARCH_SECONDS + _COMPILES * self.compile_seconds

    @property
    def has_long_calls(self) -> bool:
        """Then nothing can be timed between two of them, and the next may be the last."""
        return self.call_seconds >= self.work_seconds

    def budget(self, used: float) -> float:
        """A small predicted saving is mostly the model's error, while a large one will also serve later runs."""
        return used * max(_LEAST_SAVING, (2 * (self.predicted_saving or 0.0)) ** 2)

    def repays_asking(self, used: float, interference: float) -> bool:
        is_open = self.predicted_saving is None and not self.rounds
        return is_open and used >= max(_LEAST_USE, interference * _ASKING_SECONDS / _USUAL_SAVING)

    def repays_a_round(self, used: float, interference: float) -> bool:
        return used >= self.next_round and self.budget(used) >= interference * self.work_seconds + _TIMING_SECONDS

    def ends_too_soon(self, elapsed: float) -> bool:
        """Whether this run would be over before a round is, if it goes as the latest did. A round shares the cores."""
        return elapsed <= 1.2 * self.lasted and self.lasted - elapsed < 2 * self.work_seconds

    def note_a_round(self, used: float, was_short: bool, was_disturbed: bool) -> None:
        growth = _GROWTH_AFTER_A_DISTURBANCE if was_disturbed else _GROWTH if was_short else math.inf
        self.rounds, self.next_round = self.rounds + 1, growth * max(used, _LEAST_USE)
