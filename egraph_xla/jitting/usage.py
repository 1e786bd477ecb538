"""How often a program is called, and for how long. JAX's slow path costs, so frequent calls are only sampled."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from egraph_xla.mlir import xla
from egraph_xla.mlir.dispatch import Call

xla.hide_from_tracebacks(__file__)

_FIRST_CALLS = 100  # are all counted
_NAP_SECONDS = 1.0  # on the fast path, after which a few calls show their rate again
_TIMED_AT_FIRST, _TIMED_EVERY = 6, 16  # timing a call waits for it, so the host cannot work ahead meanwhile
MOST_QUEUED = 32  # calls, after which JAX holds the host
_POLLING_ERROR = 0.05
_SHORTEST_FOR_GOOD = 2e-3  # seconds of a call that stays on the slow path if it cannot be called back

_napping = weakref.WeakSet["Usage"]()


def wait_for(arrays: Sequence[Any]) -> None:
    """An error stays with its array, and reaches whoever reads that."""
    with contextlib.suppress(RuntimeError):
        for array in arrays:
            if hasattr(array, "block_until_ready"):
                array.block_until_ready()


def _are_ready(arrays: Sequence[Any]) -> bool:
    with contextlib.suppress(RuntimeError):
        return all(array.is_ready() for array in arrays if hasattr(array, "is_ready"))
    return True


def _try_to_start(thread: threading.Thread) -> None:
    """An exiting Python starts no thread, and a call of the user's must not fail for that."""
    thread.daemon = True
    with contextlib.suppress(RuntimeError):
        thread.start()


def wake_all() -> None:
    for usage in list(_napping):
        usage.wake()


class Usage:
    def __init__(self) -> None:
        self.calls, self.is_estimated = 0.0, False
        self.samples = deque[float](maxlen=32)  # seconds, with the present executable
        self.first_call = self.last_call = time.monotonic()
        self._processor_seconds = time.process_time()
        self._earlier = 0.0, 0.0  # the calls and the seconds of earlier executables
        self._first_seconds, self._watched = 0.0, 0
        self._stretch = 0, 0.0  # of calls on the slow path: how many, and since when
        self._nap: tuple[float, Callable[[], None]] | None = None  # the calls in a second, and how to end it

    @property
    def seconds_a_call(self) -> float:
        return fmean(self.samples.copy()) if self.samples else self._first_seconds

    @property
    def seconds(self) -> float:
        calls, seconds = self._earlier
        return seconds + (self.calls - calls) * self.seconds_a_call

    @property
    def busy_cores(self) -> float:
        """Of this process, since the first call."""
        return (time.process_time() - self._processor_seconds) / max(1e-3, time.monotonic() - self.first_call)

    def note_a_swap(self) -> None:
        self._earlier, self._first_seconds, self._watched = (self.calls, self.seconds), self.seconds_a_call, 0
        self.samples.clear()

    def run(self, call: Call) -> list[Any]:
        now, (count, since) = time.monotonic(), self._stretch
        self.end_nap()
        self._stretch, self.last_call = (count + 1, since if count else now), now
        self.calls, self._watched = self.calls + 1, self._watched + 1
        if self.calls == 1:
            return self._run_first(call)
        if self._watched == 1 or (self._watched > _TIMED_AT_FIRST and self._watched % _TIMED_EVERY):
            return call.run()
        wait_for(call.arguments)
        started = time.perf_counter()
        wait_for(results := call.run())
        self.samples.append(time.perf_counter() - started)
        return results

    def _run_first(self, call: Call) -> list[Any]:
        """Nothing waits for it, since it may be the only one, with the next program to be compiled meanwhile."""
        self.first_call, self._processor_seconds = time.monotonic(), time.process_time()
        can_start, started = _are_ready(call.arguments), time.perf_counter()
        results = call.run()

        def poll(last: Sequence[Any]) -> None:
            while not _are_ready(last):
                time.sleep(0.001 + _POLLING_ERROR * self._first_seconds)
                self._first_seconds = time.perf_counter() - started

        self._first_seconds = (time.perf_counter() - started) * can_start
        if can_start and not _are_ready(results[-1:]):
            _try_to_start(threading.Thread(target=poll, args=(results[-1:],)))
        return results

    def naps(self, calls_a_second: int, recall: Callable[[], None] | None) -> bool:
        """Whether it goes to the fast path for a while, as it does once it has had so many calls on the slow one."""
        count, since = self._stretch
        if count < calls_a_second or self.calls < _FIRST_CALLS:
            return False
        if recall is None:
            return self.seconds_a_call < _SHORTEST_FOR_GOOD
        # A host that works ahead makes calls faster than they run.
        self._stretch, period = (0, 0.0), max((self.last_call - since) / (count - 1), self.seconds_a_call)
        if not 0 < count * period < _NAP_SECONDS:
            return False
        self._nap = 1 / period, recall
        _napping.add(self)
        _try_to_start(threading.Timer(_NAP_SECONDS, self.wake))
        return True

    def wake(self) -> None:
        if nap := self._nap:
            nap[1]()

    def end_nap(self) -> None:
        """A program that does not come back at once has stopped at some point of its nap."""
        nap, self._nap = self._nap, None
        if nap:
            elapsed = time.monotonic() - self.last_call
            seconds = elapsed if elapsed < 1.5 * _NAP_SECONDS + MOST_QUEUED / nap[0] else _NAP_SECONDS / 2
            self.calls, self.is_estimated = self.calls + max(0.0, nap[0] * seconds - 1), True
            _napping.discard(self)
