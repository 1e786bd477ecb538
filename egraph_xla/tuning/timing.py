"""Which of two programs is faster, from as few turns as it takes to tell."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import psutil

from egraph_xla.tuning import policy
from egraph_xla.tuning.policy import StoppingRule

Run = Callable[[int], float]  # the mean seconds of so many calls

# Of recent comparisons: the end, the length, and the time taken by others.
_stretches: deque[tuple[float, float, float]] = deque(maxlen=64)


class Ratio(NamedTuple):
    """The median of per-round ratios, and a 95% interval for it."""

    median: float
    low: float
    high: float


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    ratios = np.sort(np.divide(numerators, denominators))
    # The sign test's interval, which assumes nothing about the noise.
    tails = np.cumsum([math.comb(len(ratios), k) / 2 ** len(ratios) for k in range(len(ratios))])
    skipped = max(0, int(np.searchsorted(tails, 0.025, "right")) - 1)
    return Ratio(float(np.median(ratios)), float(ratios[skipped]), float(ratios[-1 - skipped]))


class Comparison(NamedTuple):
    speedup: Ratio  # of the second over the first
    seconds: float  # of one call of the first
    busy: bool


def compare(first: Run, second: Run, rule: StoppingRule) -> Comparison:
    load, runs, deadline = _Load(), (first, second), time.monotonic() + rule.seconds
    once = [run(1) for run in runs]
    if max(once) > policy.LONG_CALL and max(once) > policy.OBVIOUS_AT_ONCE * min(once):
        return Comparison(ratio(once[:1], once[1:]), once[0], load.is_high())
    calls = [_calls_for(run, rule.turn_seconds, seconds) for run, seconds in zip(runs, once, strict=True)]
    times: tuple[list[float], list[float]] = [], []
    for round in range(1, rule.rounds + 1):
        for side in (0, 1) if round % 2 else (1, 0):
            times[side].append(runs[side](calls[side]))
        found, margin = ratio(*times), policy.OBVIOUS if round < policy.ROUNDS_FOR_AN_INTERVAL else 1.0
        is_clear = found.low > rule.bar * margin or found.high < rule.bar / margin
        # With a bar above 1, only a likely winner is worth more turns.
        is_clear |= rule.bar > 1 and round >= policy.ROUNDS_FOR_A_HINT and (found.median < rule.bar or found.low > 1)
        if round >= policy.FEWEST_ROUNDS and (is_clear or time.monotonic() > deadline):
            break
    return Comparison(found, float(np.median(times[0])), load.is_high())


def _calls_for(run: Run, turn: float, seconds: float) -> int:
    """A first call is slow, and so is a short run of trips, so the count is found in steps."""
    calls = 1
    for _ in range(3):
        if 2 * seconds * calls < turn or (calls == 1 and seconds < policy.LONG_CALL / 4):
            calls = max(1, int(turn / seconds))
            seconds = run(calls)
    return max(1, int(turn / seconds))


class _Load:
    """What other processes take of the processors that this one may use, during a comparison."""

    def __init__(self) -> None:
        self._start = _sample()

    def is_high(self) -> bool:
        """The system counts in ticks of 10 ms, so a short comparison is judged together with those just before it."""
        now, others = _sample()
        _stretches.appendleft((now, now - self._start[0], others - self._start[1]))
        watched = taken = 0.0
        for ended, seconds, theirs in _stretches:
            if watched < policy.SHORTEST_WATCH and now - ended < policy.LONGEST_MEMORY:
                watched, taken = watched + seconds, taken + theirs
        return taken > policy.BUSY_SHARE * max(policy.SHORTEST_WATCH / 2, watched)


def _sample() -> tuple[float, float]:
    """The time, and the seconds for each of our processors that other processes have used so far."""
    process, processors = psutil.Process(), psutil.cpu_times(percpu=True)
    ours = set(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else set()
    own = [times for at, times in enumerate(processors) if at in ours] or processors
    used = sum(t.user + t.system + getattr(t, "nice", 0) + getattr(t, "steal", 0) for t in own)
    return time.monotonic(), (used - time.process_time()) / len(own)
