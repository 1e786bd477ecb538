"""Keeps the user's interrupts apart from our failures.

Python runs signal handlers in the main thread, and what they raise appears in whatever code is running. Ours would take
a timeout for a failure of its own, and fall back. So our work runs in another thread, while the main one only waits.
"""

import contextvars
import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

POLL_SECONDS = 0.05  # a thread that waits for longer at a time cannot be interrupted meanwhile
_UNWINDING_SECONDS = 1.0

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Cancelled(BaseException):
    """Raised in our thread once nobody waits for it. Like KeyboardInterrupt, it passes every fallback."""


def interruptible(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """An exception from a signal handler ends `function`, and reaches its caller as it is.

    `function` must not rely on thread-local state, such as JAX's context managers set.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **keywords: _P.kwargs) -> _T:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **keywords)
        return _in_a_thread(functools.partial(function, *args, **keywords))

    return call


def _in_a_thread(work: Callable[[], _T]) -> _T:
    result, has_ended = Future[_T](), threading.Event()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            if not result.done():
                result.set_exception(error)
        finally:
            has_ended.set()

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="egraph_xla", daemon=True)
    try:
        thread.start()
        while not has_ended.wait(POLL_SECONDS):
            pass
    except BaseException as error:
        if thread.ident is None and isinstance(error, RuntimeError):  # the process may start no more threads
            return work()
        if thread.ident and not result.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(_Cancelled))
            has_ended.wait(_UNWINDING_SECONDS)
        raise
    return result.result()
