"""Gets at the caller's GPU: from a child that sees no other, or else from the caller's own process."""

import os
import threading
from concurrent.futures import Future
from importlib import import_module
from typing import Any

import jax

from egraph_xla.errors import Error
from egraph_xla.system.interrupts import POLL_SECONDS
from egraph_xla.system.worker import WorkerFailure

_VARIABLE_OF_FLAG = {
    "jax_cuda_visible_devices": "CUDA_VISIBLE_DEVICES",
    "jax_rocm_visible_devices": "HIP_VISIBLE_DEVICES",
}
# How a child fails if the card admits one process only, or if the caller's pool leaves too little of its memory.
_SIGNS_OF_NO_ROOM = ("finds no GPU", "RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "out of memory")


def child_environment() -> dict[str, str]:
    """`jax.distributed` gives a rank its GPU by a flag, which counts among the devices that the variable lists."""
    environment = {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for flag, variable in _VARIABLE_OF_FLAG.items():
        chosen = jax.config.values.get(flag, "all")
        first = 0 if chosen == "all" else min(map(int, chosen.split(",")))
        listed = os.environ[variable].split(",") if variable in os.environ else range(first + 1)
        environment[variable] = "".join(map(str, listed[first : first + 1]))
    return environment


def shows_no_room(failure: Error) -> bool:
    return any(sign in str(failure) for sign in _SIGNS_OF_NO_ROOM)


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
