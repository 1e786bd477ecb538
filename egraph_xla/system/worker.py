"""A child process for work that can abort, hang or fill memory in native code.

Neither egglog nor HiGHS can be interrupted, and XLA's parsers abort on some bad input. A child can be killed.
"""

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from importlib import import_module
from subprocess import PIPE
from typing import IO, Any

import psutil

from egraph_xla.errors import Error
from egraph_xla.system.garbage import collect_seldom
from egraph_xla.system.interrupts import POLL_SECONDS
from egraph_xla.system.machine import available_memory

_PR_SET_PDEATHSIG = 1
_NICENESS, _MOST_NICENESS = 4, 19  # beside a job that fills every core, a child at 10 takes twice as long as at 4
_READY = b"egraph_xla: replies follow\n"  # whatever Python's start-up prints comes before this
_MEMORY_SHARE = 0.9  # of what is left; past all of it, the system might kill the user's process instead
_progress_channel: IO[bytes] | None = None


class WorkerFailure(Error):
    """The call did not return. `cause` is "time limit", "memory limit", "crash" or "error"."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause}: {detail}" if detail else cause)
        self.cause, self.detail = cause, detail


class Handover:
    """An argument that arrives as bytes. The caller's copy is freed once it is sent."""

    def __init__(self, data: bytes) -> None:
        self._held = [data]

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self._held.pop(),)


def send_progress(message: Any) -> None:
    """Hands `message` to the caller's `on_progress`. Outside a worker it does nothing."""
    if _progress_channel:
        _send(_progress_channel, ("progress", message))


def ask(message: Any) -> None:
    """The same, but it returns only once `on_progress` has."""
    if _progress_channel:
        _send(_progress_channel, ("question", message))
        pickle.load(sys.stdin.buffer)


def _send(channel: IO[bytes], message: Any) -> None:
    pickle.dump(message, channel, pickle.HIGHEST_PROTOCOL)
    channel.flush()


class _Mailbox:
    """In place of a `queue.SimpleQueue`. JAX does not import `queue`, so a user's module may have that name."""

    def __init__(self) -> None:
        self._messages, self._count = deque[Any](), threading.Semaphore(0)

    def put(self, message: Any) -> None:
        self._messages.append(message)
        self._count.release()

    def get(self, seconds: float | None = None) -> Any:
        """None if nothing comes in time."""
        return self._messages.popleft() if self._count.acquire(timeout=seconds) else None


def _module_path() -> str:
    """The caller's, but the child imports everything afresh, and must not take a user's `types.py` for Python's."""
    entries = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    standard = os.path.dirname(os.__file__)
    files = (getattr(sys.modules.get(name), "__file__", None) for name in ("egraph_xla", "jax", "numpy"))
    homes = [os.path.dirname(os.path.dirname(file)) for file in files if file]
    entries.sort(key=lambda entry: entry not in homes)
    return os.pathsep.join(dict.fromkeys([standard, os.path.join(standard, "lib-dynload"), *entries, *homes]))


class Worker:
    """Two threads do the writing and the reading, so that a stuck child cannot hold the caller."""

    def __init__(self, preload: str = "", **environment: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        line = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({preload!r}, {os.getpid()})"]
        self.takes_a_share = True  # of busy cores; a child cannot raise its priority again
        self._requests, self._replies = _Mailbox(), _Mailbox()
        self._launched: list[psutil.Process] = []  # Python itself, where `sys.executable` is only a launcher
        started: Future[subprocess.Popen[bytes]] = Future()
        arguments = (line, {**os.environ, "PYTHONPATH": _module_path(), **environment}, started)
        try:
            threading.Thread(target=self._start_and_listen, args=arguments, daemon=True).start()
            self._process = started.result()
            threading.Thread(target=self._send_requests, daemon=True).start()
        except BaseException:
            started.add_done_callback(lambda own: None if own.exception() else own.result().kill())
            raise

    def _start_and_listen(
        self, line: list[str], environment: dict[str, str], started: Future[subprocess.Popen[bytes]]
    ) -> None:
        """One thread does both, since Linux ends the child with the thread that started it."""
        try:
            # In a group of its own, it misses the signals that a terminal or a scheduler means for the user's job.
            process = subprocess.Popen(
                line, stdin=PIPE, stdout=PIPE, stderr=self._log, env=environment, process_group=0
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        assert process.stdout
        with process.stdout as channel, contextlib.suppress(Exception):
            next(line for line in channel if line.endswith(_READY))
            self._launched = psutil.Process(process.pid).children(recursive=True)
            while True:
                self._replies.put(pickle.load(channel))
        self._replies.put(("crash", None))
        process.wait()

    def _send_requests(self) -> None:
        assert self._process.stdin
        try:
            with contextlib.suppress(BrokenPipeError), self._process.stdin as channel:
                while request := self._requests.get():
                    _send(channel, request)
                    del request
        except Exception as error:
            self._replies.put(("crash", f"its request could not be sent: {error}"))

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def memory(self) -> int:
        try:
            return sum(own.memory_info().rss for own in (psutil.Process(self._process.pid), *self._launched))
        except psutil.Error:
            return 0

    def lower_priority(self, takes_a_share: bool) -> None:
        """Without a share, it gets only the time that nobody else wants. Later threads and children inherit that."""
        self.takes_a_share &= takes_a_share
        with contextlib.suppress(psutil.Error, OSError):
            niceness = _NICENESS if takes_a_share else _MOST_NICENESS
            psutil.Process(self._process.pid).nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", niceness))
            if sys.platform == "linux" and not takes_a_share:
                os.sched_setscheduler(self._process.pid, os.SCHED_IDLE, os.sched_param(0))

    def call(
        self,
        function: str,
        *args: Any,
        seconds: float = float("inf"),
        memory: float = float("inf"),
        on_progress: Callable[[Any], None] = lambda _: None,
    ) -> Any:
        """Runs the function named "module:name". Our own errors pass through; any other end is a WorkerFailure."""
        deadline = time.monotonic() + seconds
        memory = min(memory, self.memory + _MEMORY_SHARE * available_memory())
        try:
            self._requests.put((function, args))
            kind, payload = self._await_reply(deadline, memory, on_progress)
        except BaseException:
            self.stop()
            raise
        if kind == "raised":
            raise payload if isinstance(payload, Error) else WorkerFailure("error", payload)
        return payload

    def _await_reply(self, deadline: float, memory: float, on_progress: Callable[[Any], None]) -> tuple[str, Any]:
        while True:
            kind, payload = self._replies.get(POLL_SECONDS) or ("progress", None)
            if kind == "crash":
                raise WorkerFailure("crash", payload or self._last_words())
            if kind not in ("progress", "question"):
                return kind, payload
            on_progress(payload)
            if kind == "question":
                self._requests.put("answered")
            if time.monotonic() > deadline:
                raise WorkerFailure("time limit")
            if self.memory > memory:
                raise WorkerFailure("memory limit")

    def _last_words(self) -> str:
        self._process.kill()
        status = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        fatal = [line.partition("] ")[2] for line in lines if line.startswith("F")]
        return next(iter(fatal), lines[-1] if lines else f"exit status {status}")[:500]

    def stop(self) -> None:
        for process in self._launched:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.kill()
        self._process.wait()
        self._requests.put(None)
        self._log.close()


def _exit_with_parent(parent: int) -> None:
    if sys.platform == "linux":  # the loop below cannot run while native code holds the interpreter's lock
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            owner = psutil.Process(parent)
            while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def serve(preload: str, parent: int) -> None:
    global _progress_channel
    _exit_with_parent(parent)
    # Native libraries print to standard output, so replies take a private copy of it.
    _progress_channel = channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    channel.write(_READY)
    channel.flush()
    collect_seldom()
    if preload and (prepare := getattr(import_module(preload), "prepare", None)):
        prepare()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args = pickle.load(sys.stdin.buffer)
        module, name = function.split(":")
        try:
            _send(channel, ("returned", getattr(import_module(module), name)(*args)))
        except BaseException as error:  # a Rust panic is no Exception
            _send(channel, ("raised", error if isinstance(error, Error) else f"{type(error).__name__}: {error}"))
