"""The workers that are kept between calls. Nothing slow is imported here, so they can start while JAX loads."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from egraph_xla.system.worker import Worker

_IDLE_SECONDS = 30.0  # programs tend to be compiled in bursts
_TRIM_BYTES = 1 << 30  # a worker that has grown past this is not kept for the next call


class Pool:
    """An idle worker, kept for a while because starting one takes about a second. Each thread borrows its own."""

    def __init__(self, preload: str = "", **environment: str) -> None:
        self._start = lambda: Worker(preload, **environment)
        self._idle: dict[Worker, threading.Timer] = {}
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._idle.clear)

    def warm_up(self) -> None:
        with self.borrow():
            pass

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Worker]:
        worker = self._take() or self._start()
        try:
            yield worker
        finally:
            if worker.alive and worker.memory < _TRIM_BYTES and not self._idle:
                self._keep(worker)
            else:
                worker.stop()

    def stop(self) -> None:
        while worker := self._take():
            worker.stop()

    def _keep(self, worker: Worker) -> None:
        self._idle[worker] = timer = threading.Timer(_IDLE_SECONDS, self._retire, [worker])
        timer.daemon = True
        timer.start()

    def _retire(self, worker: Worker) -> None:
        if self._idle.pop(worker, None):
            worker.stop()

    def _take(self) -> Worker | None:
        with contextlib.suppress(KeyError):
            while True:
                worker, timer = self._idle.popitem()
                timer.cancel()
                if worker.alive:
                    return worker
                worker.stop()
        return None


SEARCHERS = Pool(preload="egraph_xla.search.job", RAYON_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
PARSERS = Pool(preload="egraph_xla.readers.foreign", JAX_PLATFORMS="cpu")
