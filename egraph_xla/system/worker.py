"""A child process for work that can abort, hang or fill memory in native code.

Neither egglog nor HiGHS can be interrupted, and XLA's parsers abort on some bad input. A child can be killed.
"""

import atexit
import contextlib
import ctypes
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from importlib import import_module
from subprocess import PIPE
from typing import IO, Any

import psutil

from egraph_xla.errors import Error

_POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1
_READY = b"egraph_xla: replies follow\n"  # whatever Python's start-up prints comes before this
_TRIM_BYTES = 1 << 30  # a worker that has grown past this is not kept for the next call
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


def _send(channel: IO[bytes], message: Any) -> None:
    pickle.dump(message, channel, pickle.HIGHEST_PROTOCOL)
    channel.flush()


class Worker:
    def __init__(self, preload: str = "", **environment: str) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        path = os.pathsep.join(entry or os.getcwd() for entry in sys.path if isinstance(entry, str))
        line = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({preload!r}, {os.getpid()})"]
        self._replies: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._launched: list[psutil.Process] = []  # Python itself, where `sys.executable` is only a launcher
        started: Future[subprocess.Popen[bytes]] = Future()
        arguments = (line, {**os.environ, "PYTHONPATH": path, **environment}, started)
        threading.Thread(target=self._start_and_listen, args=arguments, daemon=True).start()
        self._process = started.result()

    def _start_and_listen(
        self, line: list[str], environment: dict[str, str], started: Future[subprocess.Popen[bytes]]
    ) -> None:
        """One thread does both, since Linux ends the child with the thread that started it."""
        try:
            process = subprocess.Popen(line, stdin=PIPE, stdout=PIPE, stderr=self._log, env=environment)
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

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def memory(self) -> int:
        try:
            return sum(own.memory_info().rss for own in (psutil.Process(self._process.pid), *self._launched))
        except psutil.Error:
            return 0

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
        try:
            with contextlib.suppress(BrokenPipeError):
                assert self._process.stdin
                _send(self._process.stdin, (function, args))
            kind, payload = self._await_reply(deadline, memory, on_progress)
        except BaseException:
            self.stop()
            raise
        if kind == "raised":
            raise payload if isinstance(payload, Error) else WorkerFailure("error", payload)
        return payload

    def _await_reply(self, deadline: float, memory: float, on_progress: Callable[[Any], None]) -> tuple[str, Any]:
        while True:
            try:
                kind, payload = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                kind, payload = "progress", None
            if kind == "crash":
                raise WorkerFailure("crash", self._last_words())
            if kind != "progress":
                return kind, payload
            on_progress(payload)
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
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        self._log.close()


class Pool:
    """Idle workers, kept because starting one takes about a second. Each thread borrows its own."""

    def __init__(self, preload: str = "", **environment: str) -> None:
        self._start = lambda: Worker(preload, **environment)
        self._idle: list[Worker] = []
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._idle.clear)

    def warm_up(self) -> None:
        if not self._idle:
            self._idle.append(self._start())

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Worker]:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._start()
        if not worker.alive:
            worker.stop()
            worker = self._start()
        try:
            yield worker
        finally:
            if worker.alive and worker.memory < _TRIM_BYTES and not self._idle:
                self._idle.append(worker)
            else:
                worker.stop()

    def stop(self) -> None:
        while self._idle:
            self._idle.pop().stop()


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
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _exit_with_parent(parent)
    # Native libraries print to standard output, so replies take a private copy of it.
    _progress_channel = channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    channel.write(_READY)
    channel.flush()
    if preload:
        import_module(preload)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args = pickle.load(sys.stdin.buffer)
        module, name = function.split(":")
        try:
            _send(channel, ("returned", getattr(import_module(module), name)(*args)))
        except BaseException as error:  # a Rust panic is no Exception
            _send(channel, ("raised", error if isinstance(error, Error) else f"{type(error).__name__}: {error}"))
