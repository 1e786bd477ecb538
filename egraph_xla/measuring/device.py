"""The device, behind a worker process, so that a crash, a hang or a full memory costs only one measurement."""

import contextlib
import os
import platform
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from egraph_xla.lowering.runtime import device_for
from egraph_xla.system.worker import Pool, Worker

_PRELOAD = "egraph_xla.measuring.whole_worker"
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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{names[0] if names else platform.machine()}, {cores} cores"


def identity(target: str) -> tuple[str, str]:
    """What a timing depends on, besides the program and the version of XLA."""
    return describe(target), _FLAGS.strip()


class Device(contextlib.AbstractContextManager["Device"]):
    def __init__(self, target: str, memory: float, on_step: Callable[[str], None] = lambda _: None) -> None:
        self.target, self.memory, self._on_step = target, memory, on_step
        self._borrowed, self._turn = contextlib.ExitStack(), threading.RLock()
        self._worker: Worker | None = None
        self._background: threading.Thread | None = None

    def __exit__(self, *_: object) -> None:
        with self._borrowed:
            # An idle worker would keep its share of a GPU.
            if self._worker and (self.target == "gpu" or (self._background and self._background.is_alive())):
                self._worker.stop()
            elif self._worker and self._worker.alive:
                self._worker.call(f"{_PRELOAD}:forget")

    def worker(self) -> Worker:
        """A new one if the last has died."""
        with self._turn:
            if not (self._worker and self._worker.alive):
                self._worker = self._borrowed.enter_context(_POOLS[self.target].borrow())
            return self._worker

    def call(self, function: Callable[..., Any], *args: Any, seconds: float) -> Any:
        with self._turn:
            name = f"{function.__module__}:{function.__name__}"
            return self.worker().call(
                name, *args, seconds=seconds, memory=self.memory, on_progress=lambda _: self._on_step("")
            )

    def in_background(self, work: Callable[[], object]) -> None:
        """A head start for work that will be asked for again, which is when its failure shows."""

        def quietly() -> None:
            with contextlib.suppress(Exception):
                work()

        self.worker()
        self._background = threading.Thread(target=quietly, daemon=True)
        self._background.start()

    def wait(self) -> None:
        if self._background:
            self._background.join()
