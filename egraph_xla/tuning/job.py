"""The user's job, as a tuner that works beside it sees it."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from egraph_xla.lowering.runtime import Precompiled
from egraph_xla.system.worker import ask
from egraph_xla.tuning import policy


@dataclass
class Job:
    round: int
    budget: float  # the seconds that this round may cost the job
    interference: float  # what a second of work beside it costs
    call_seconds: float = 0.0  # of the program, in the job
    is_waiting: bool = False  # for this round, which may then be its last
    precompiled: Precompiled | None = None  # the input, as the job runs it
    spent: float = 0.0
    was_short: bool = False  # whether a larger budget would have had more tried

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        ask("pause")
        started = time.monotonic()
        try:
            yield
        finally:
            self.spent += time.monotonic() - started
            ask("resume")

    def seconds_left(self, seconds: float, compile_seconds: float) -> float:
        """Of the share of the budget that `seconds` is of a whole search, once one more candidate has raced."""
        race = self.interference * compile_seconds + policy.RACE_BESIDE_A_JOB
        left = self.budget * seconds / policy.AT_LENGTH - self.spent - race
        self.was_short |= left < 0 < seconds
        return left
