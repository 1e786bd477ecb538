"""Runs a worker's functions in this process, where a child has no room or would only cost time."""

import threading
from concurrent.futures import Future
from importlib import import_module
from typing import Any

from egraph_xla.errors import Error
from egraph_xla.system.interrupts import POLL_SECONDS
from egraph_xla.system.worker import WorkerFailure


class InProcess:
    """In place of a Worker. What it runs cannot be killed, so a call that overruns is only left behind."""

    alive = True

    def call(self, function: str, *args: Any, seconds: float, on_progress: Any = lambda _: None, **_: float) -> Any:
        module, name = function.split(":")
        result = Future[Any]()

        def run() -> None:
            try:
                result.set_result(getattr(import_module(module), name)(*args))
            except Exception as error:
                failure = WorkerFailure("error", f"{type(error).__name__}: {error}")
                result.set_exception(error if isinstance(error, Error) else failure)

        # A new thread is outside any trace of JAX's.
        (thread := threading.Thread(target=run, daemon=True)).start()
        while seconds > 0 and thread.is_alive():
            thread.join(POLL_SECONDS)
            seconds -= POLL_SECONDS
            on_progress(None)
        if not result.done():
            self.stop()
            raise WorkerFailure("time limit")
        return result.result()

    def stop(self) -> None:
        self.alive = False
