"""The device, behind a worker process, so that a crash, a hang or a full memory costs only one measurement."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from egraph_xla.errors import Error, OptimizationError
from egraph_xla.ir.graph import Graph
from egraph_xla.lowering.runtime import device_for
from egraph_xla.system.in_process import InProcess
from egraph_xla.system.interrupts import POLL_SECONDS
from egraph_xla.system.machine import cores, processor, xla_flags
from egraph_xla.system.pools import Pool
from egraph_xla.system.worker import Worker, WorkerFailure
from egraph_xla.tuning import gpus

_PRELOAD = "egraph_xla.tuning.whole_worker"
_FORGETTING_SECONDS = 2.0
_ON_A_CPU = Pool(_PRELOAD, JAX_PLATFORMS="cpu", XLA_FLAGS=xla_flags())
_in_process = threading.Lock()  # the worker's functions hold one program at a time

_T = TypeVar("_T")


class _NoRoom(Exception):
    """For a child on the GPU. It is no Error, so it passes the fallbacks of single measurements."""


def describe(target: str) -> str:
    """Raises OptimizationError if this machine has no such device."""
    if target == "gpu":
        return str(device_for(target).device_kind)
    return f"{processor()}, {cores()} cores"


def identity(target: str) -> tuple[str, str]:
    """What a timing depends on, besides the program and the version of XLA."""
    return describe(target), xla_flags().strip()


class Device(contextlib.AbstractContextManager["Device"]):
    """No call goes on past `deadline`."""

    def __init__(
        self, target: str, memory: float, on_step: Callable[[str], None] = lambda _: None, deadline: float = math.inf
    ) -> None:
        self.target, self.memory, self._on_step, self._deadline = target, memory, on_step, deadline
        self._borrowed = contextlib.ExitStack()
        self.failures: list[str] = []  # of calls that might well succeed another time
        self._worker: Worker | InProcess | None = None
        self._background: threading.Thread | None = None
        self._may_move = False

    def run(self, work: Callable[[], _T], graph: Graph) -> _T:
        """If a GPU has no room for a child, `work` starts again in this process, unless `graph` might never end."""
        self._may_move = not any(scope.depends_on_data for scope in graph.scopes)
        with contextlib.suppress(_NoRoom):
            return work()
        self.wait()
        if self._worker:
            self._worker.stop()
        self.stay_in_process()
        return work()

    def stay_in_process(self) -> None:
        self._borrowed.enter_context(_in_process)
        self._borrowed.callback(import_module(_PRELOAD).forget)
        self._worker = InProcess()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._deadline = -math.inf
        with self._borrowed, contextlib.suppress(WorkerFailure):
            # An idle worker would keep its share of a GPU.
            if self._worker and (failure or self.target == "gpu" or self._is_taken()):
                self._worker.stop()
            elif self._worker and self._worker.alive:
                self._worker.call(f"{_PRELOAD}:forget", seconds=_FORGETTING_SECONDS)

    def worker(self) -> Worker | InProcess:
        """A new one if the last has died."""
        self.wait()
        is_left_behind = isinstance(self._worker, InProcess) and not self._worker.alive
        if time.monotonic() > self._deadline or is_left_behind:
            raise WorkerFailure("time limit")
        if self._worker and self._worker.alive:
            return self._worker
        if self.target == "gpu":
            self._worker = Worker(_PRELOAD, XLA_FLAGS=xla_flags(), **gpus.child_environment())
        else:
            self._worker = self._borrowed.enter_context(_ON_A_CPU.borrow())
        return self._worker

    def call(self, function: Callable[..., Any], *args: Any, seconds: float) -> Any:
        name = f"{function.__module__}:{function.__name__}"
        try:
            worker, seconds = self.worker(), min(seconds, self._deadline - time.monotonic())
            return worker.call(
                name, *args, seconds=seconds, memory=self.memory, on_progress=lambda _: self._on_step("")
            )
        except Error as failure:
            if self.target == "gpu" and gpus.shows_no_room(failure):
                raise self._without_room(failure) from None
            cause = failure.cause if isinstance(failure, WorkerFailure) else None
            if cause in ("crash", "memory limit") or time.monotonic() > self._deadline:
                self.failures.append(str(failure)[:200])
            raise

    def _without_room(self, failure: Error) -> Exception:
        if self._may_move and isinstance(self._worker, Worker):
            return _NoRoom()
        self.failures.append(reason := f"the GPU has no room for it: {failure}"[:200])
        return OptimizationError(reason)

    def in_background(self, work: Callable[[], object]) -> None:
        """A head start for work that will be asked for again, which is when its failure shows."""

        def quietly() -> None:
            with contextlib.suppress(Exception):
                work()

        self.worker()
        self._background = threading.Thread(target=quietly, daemon=True)
        self._background.start()

    def wait(self) -> None:
        while self._background and self._is_taken():
            self._background.join(POLL_SECONDS)

    def _is_taken(self) -> bool:
        thread = self._background
        return thread is not None and thread is not threading.current_thread() and thread.is_alive()
