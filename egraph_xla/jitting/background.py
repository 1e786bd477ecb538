"""Runs one piece of work at a time in a child of low priority, and holds the job's calls while that child times."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from egraph_xla.jitting import usage
from egraph_xla.jitting.rounds import Pace, idle_pace
from egraph_xla.system.machine import xla_flags
from egraph_xla.system.pools import Pool
from egraph_xla.system.worker import Worker

_HOME = "egraph_xla.jitting.background_worker"
_ON_A_CPU = Pool(_HOME, JAX_PLATFORMS="cpu", XLA_FLAGS=xla_flags())
_LONGEST_WAIT = 30.0  # seconds that a call is held, whatever the child does
_REACHING_THE_GATE = 0.3  # seconds, besides its queued calls; a job that takes longer is doing something else


class Bill:
    """What work on one program has cost its job, in seconds."""

    waited = beside = 0.0
    slowed = 0.0  # by the work beside it, as an estimate


class _State:
    def __init__(self) -> None:
        self.slot, self.bill = threading.Lock(), Bill()
        self.is_open, self.has_arrived, self.is_held = threading.Event(), threading.Event(), threading.Event()
        self.is_open.set()


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_state.__init__)  # type: ignore[misc]


def is_free() -> bool:
    return not _state.slot.locked()


def pass_gate(arguments: Sequence[Any]) -> None:
    if not _state.is_open.is_set():
        _state.has_arrived.set()
        usage.wait_for(arguments)  # the calls that it has queued
        started, bill = time.monotonic(), _state.bill
        _state.is_held.set()
        _state.is_open.wait(_LONGEST_WAIT)
        bill.waited += time.monotonic() - started


def start(
    function: str, arguments: Callable[[], Sequence[Any]], target: str, call_seconds: float, bill: Bill, pace: Pace
) -> Future[Any] | None:
    """None if other work is running. `arguments` is called in this thread, and only if the work starts."""
    if not _state.slot.acquire(blocking=False):
        return None
    result, started, _state.bill = Future[Any](), time.monotonic(), bill

    noted = started

    def answer(worker: Worker, message: Any) -> None:
        nonlocal noted, pace
        now = time.monotonic()
        beside, noted = (now - noted) * _state.is_open.is_set(), now
        bill.beside, bill.slowed = bill.beside + beside, bill.slowed + pace.interference * beside
        if message == "pause":
            _state.has_arrived.clear()
            _state.is_held.clear()
            _state.is_open.clear()
            usage.wake_all()
            if _state.has_arrived.wait(_REACHING_THE_GATE + usage.MOST_QUEUED * call_seconds):
                _state.is_held.wait(_LONGEST_WAIT)
        elif message == "resume":
            _state.is_open.set()
        elif message == "no hurry" and pace.is_optional:
            worker.lower_priority(takes_a_share=False)
            pace = idle_pace()

    def run(given: Sequence[Any]) -> None:
        try:
            with _worker(target, pace) as worker:
                worker.lower_priority(pace.takes_a_share)
                found = worker.call(f"{_HOME}:{function}", *given, on_progress=partial(answer, worker))
                finish = partial(result.set_result, found)
        except Exception as error:
            finish = partial(result.set_exception, error)
        _state.is_open.set()
        _state.slot.release()  # first, since whoever waits may start the next piece
        finish()
        usage.wake_all()  # a program takes its answer at its next call on the slow path

    try:
        threading.Thread(target=run, args=(arguments(),), name="egraph_xla", daemon=True).start()
    except BaseException:
        _state.slot.release()
        raise
    bill.waited += time.monotonic() - started
    return result


@contextlib.contextmanager
def _worker(target: str, pace: Pace) -> Iterator[Worker]:
    if target == "cpu":
        with _ON_A_CPU.borrow() as kept:
            if pace.takes_a_share and not (pace.is_optional or kept.takes_a_share):
                kept.stop()
        with _ON_A_CPU.borrow() as worker:
            yield worker
    else:
        from egraph_xla.tuning.gpus import child_environment

        worker = Worker(_HOME, **child_environment())
        try:
            yield worker
        finally:
            worker.stop()  # an idle one would keep its share of the GPU
