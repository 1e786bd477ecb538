"""The device, behind a worker process, so that a crash, a hang or a full memory costs only one measurement."""

import contextlib
import math
import os
import platform
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from egraph_xla.lowering.runtime import device_for
from egraph_xla.system.interrupts import POLL_SECONDS
from egraph_xla.system.machine import cores
from egraph_xla.system.pools import Pool
from egraph_xla.system.worker import Worker, WorkerFailure

_PRELOAD = "egraph_xla.tuning.whole_worker"
_FORGETTING_SECONDS = 2.0
# The user's dumps should show the user's programs alone.
_FLAGS = re.sub(r"--xla_dump\S*", "", os.environ.get("XLA_FLAGS", ""))
# The user's own process may hold most of a GPU's memory already.
_POOLS = {
    "cpu": Pool(_PRELOAD, JAX_PLATFORMS="cpu", XLA_FLAGS=_FLAGS),
    "gpu": Pool(_PRELOAD, JAX_PLATFORMS="", XLA_FLAGS=_FLAGS, XLA_PYTHON_CLIENT_PREALLOCATE="false"),
}


def describe(target: str) -> str:
    """Raises OptimizationError if this machine has no such device."""
    if target == "gpu":
        return str(device_for(target).device_kind)
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return f"{names[0] if names else platform.machine()}, {cores()} cores"


def identity(target: str) -> tuple[str, str]:
    """What a timing depends on, besides the program and the version of XLA."""
    return describe(target), _FLAGS.strip()


class Device(contextlib.AbstractContextManager["Device"]):
    """No call goes on past `deadline`."""

    def __init__(
        self, target: str, memory: float, on_step: Callable[[str], None] = lambda _: None, deadline: float = math.inf
    ) -> None:
        self.target, self.memory, self._on_step, self._deadline = target, memory, on_step, deadline
        self._borrowed = contextlib.ExitStack()
        self.failures: list[str] = []  # of calls that might well succeed another time
        self._worker: Worker | None = None
        self._background: threading.Thread | None = None

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._deadline = -math.inf
        with self._borrowed, contextlib.suppress(WorkerFailure):
            # An idle worker would keep its share of a GPU.
            if self._worker and (failure or self.target == "gpu" or self._is_taken()):
                self._worker.stop()
            elif self._worker and self._worker.alive:
                self._worker.call(f"{_PRELOAD}:forget", seconds=_FORGETTING_SECONDS)

    def worker(self) -> Worker:
        """A new one if the last has died."""
        self.wait()
        if time.monotonic() > self._deadline:
            raise WorkerFailure("time limit")
        if not (self._worker and self._worker.alive):
            self._worker = self._borrowed.enter_context(_POOLS[self.target].borrow())
        return self._worker

    def call(self, function: Callable[..., Any], *args: Any, seconds: float) -> Any:
        name, limits = f"{function.__module__}:{function.__name__}", {"memory": self.memory}
        try:
            worker = self.worker()
            limits["seconds"] = min(seconds, self._deadline - time.monotonic())
            return worker.call(name, *args, **limits, on_progress=lambda _: self._on_step(""))
        except WorkerFailure as failure:
            if failure.cause in ("crash", "memory limit") or time.monotonic() > self._deadline:
                self.failures.append(str(failure)[:200])
            raise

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
