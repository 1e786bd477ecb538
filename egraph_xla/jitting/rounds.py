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

_LEAST_USE = 1.0  # seconds, before the cost model is asked for a program's prospects
_LEAST_SAVING = 0.07  # that is expected whatever the model says, and so about the most that a round in vain costs
_URGENT_SAVING = 0.15  # from which an earlier swap repays taking time from the job
_ASKING_SECONDS, _SEARCH_SECONDS = 1.2, 3.0  # with starting the children
_COMPILES = 1.5  # times XLA's of the input, to write and compile a candidate
_TIMING_SECONDS = 1.5  # of a close race; a clear gain shows sooner
_SHARE_OF_A_CORE, _SHARE_WHEN_IDLE = 0.7, 0.15  # that a child takes from the job; even an idle core shares its caches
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


class Pace(NamedTuple):
    takes_a_share: bool  # of cores that the job wants too
    interference: float  # what a second of that work costs the job
    is_optional: bool = False  # whether the work can do without its share


_cores = functools.cache(cores)


def idle_pace() -> Pace:
    return Pace(False, _SHARE_WHEN_IDLE / _cores())


@dataclass
class History:
    """What all runs have learnt of a program. The time that it has used is the best guess of what it will use."""

    used: float = 0.0
    lasted: float = 0.0  # from its first call to its last, in the latest run
    call_seconds: float = 0.0
    busy_cores: float = 0.0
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

    @property
    def expected_saving(self) -> float:
        return max(_LEAST_SAVING, self.predicted_saving or 0.0)

    @property
    def promises_little(self) -> bool:
        return self.predicted_saving is not None and self.predicted_saving < _URGENT_SAVING

    @property
    def pace(self) -> Pace:
        if self.has_long_calls:
            return Pace(True, 1.0)
        return self._with_a_share if self.expected_saving >= _URGENT_SAVING else idle_pace()

    @property
    def _with_a_share(self) -> Pace:
        is_full = round(self.busy_cores) >= _cores()
        return Pace(True, (_SHARE_OF_A_CORE if is_full else _SHARE_WHEN_IDLE) / _cores())

    def pace_of_asking(self, age: float) -> Pace:
        """A job that has run for `age` seconds hardly notices a share for the question, and gets its answer sooner."""
        if self.has_long_calls:
            return self.pace
        is_unnoticed = self._with_a_share.interference * _ASKING_SECONDS <= _LEAST_SAVING * age
        return self._with_a_share._replace(is_optional=True) if is_unnoticed else idle_pace()

    def budget(self, used: float) -> float:
        """A round may cost what its saving would have been so far."""
        return used * self.expected_saving

    def repays_asking(self, used: float) -> bool:
        least = 2 * self.work_seconds if self.has_long_calls else _LEAST_USE
        return self.predicted_saving is None and used >= max(least, self.next_round)

    def repays_a_round(self, used: float) -> bool:
        cost = self.pace.interference * self.work_seconds + _TIMING_SECONDS * (1 - self.expected_saving)
        return used >= self.next_round and self.budget(used) >= cost

    def ends_too_soon(self, elapsed: float) -> bool:
        """Whether this run would be over before a round is, if it goes as the latest did. A round shares the cores."""
        return elapsed <= 1.2 * self.lasted and self.lasted - elapsed < 2 * self.work_seconds

    def note_a_round(self, used: float, was_short: bool, was_disturbed: bool) -> None:
        growth = _GROWTH_AFTER_A_DISTURBANCE if was_disturbed else _GROWTH if was_short else math.inf
        self.rounds, self.next_round = self.rounds + 1, growth * max(used, _LEAST_USE)
        self.predicted_saving = self.predicted_saving if was_disturbed else None
