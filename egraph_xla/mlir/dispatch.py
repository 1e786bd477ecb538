"""The private parts of JAX that compile a module and call the executable. `xla.py` has the others."""

import contextlib
import copy
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial, wraps
from importlib import import_module
from types import FrameType
from typing import Any, Protocol

import jax
import numpy as np

from egraph_xla.mlir import xla

xla.hide_from_tracebacks(__file__)

_COMPILE_PARAMETERS = {"backend", "computation", "compile_options", "host_callbacks", "executable_devices"}
_RUNNER_FIELDS = {"xla_executable", "in_handler", "kept_var_idx", "mut", "ordered_effects", "__weakref__"}

_arguments: ContextVar[Sequence[Any] | None] = ContextVar("arguments", default=None)
_observers = weakref.WeakKeyDictionary[Any, "Observer"]()  # by JAX's runner of an executable


class _OfThisThread(threading.local):
    compiled: tuple[Any, "Observer"] | None = None  # an executable that has no runner yet
    asks_again = False


_this_thread = _OfThisThread()


def current_arguments() -> Sequence[Any] | None:
    """The leaves of the call that is being lowered. None under an explicit `lower` or `export`."""
    return _arguments.get()


class Compilation:
    """JAX's request to compile a module. It can be served again, with another module."""

    def __init__(self, compile: Callable[..., Any], given: dict[str, Any]) -> None:
        self._compile, self._given = compile, given
        self.finish: Callable[[Any], Any] = lambda module: module  # gives what XLA is handed in a module's place
        self.module, self.options = given["computation"], given["compile_options"]
        self._backend, self._devices = given["backend"], given["executable_devices"]

    def compile(self, module: Any = None) -> Any:
        return self._compile(**self._given | {"computation": self.finish(self.module if module is None else module)})

    def with_less_optimization(self) -> "Compilation":
        """By LLVM, that is. XLA's own passes, which decide the roundings, stay as they are."""
        options = copy.deepcopy(self.options)
        debug = options.executable_build_options.debug_options
        debug.xla_backend_optimization_level = min(1, debug.xla_backend_optimization_level)
        return Compilation(self._compile, self._given | {"compile_options": options})

    def key(self) -> str | None:
        """That of JAX's own cache, which leaves source locations out. None if no executable should be stored."""
        is_special = len(self._devices) > 1 or self._given.get("pgle_profiler")
        if is_special or not jax.config.values["jax_enable_compilation_cache"]:
            return None
        devices = self._given.get("devices", self._devices)
        return str(
            import_module("jax._src.cache_key").get(self.finish(self.module), devices, self.options, self._backend)
        )

    def load(self, serialized: bytes) -> Any:
        callbacks = list(self._given["host_callbacks"])
        return self._backend.deserialize_executable(serialized, self._devices, self.options, callbacks)


def compile_elsewhere(module: Any, options: Any, device: Any) -> bytes:
    """Serves another process's Compilation. That process binds the callbacks as it loads the result."""
    return bytes(device.client.compile_and_load(module, xla.assign_device(options, device), options).serialize())


class Call:
    """One that takes JAX's slow path, through Python."""

    def __init__(self, runner: Any, arguments: Sequence[Any], run: Callable[..., list[Any]]) -> None:
        self._runner, self.arguments, self._run = runner, arguments, run

    def run(self) -> list[Any]:
        return self._run(self._runner, *self.arguments)

    def inputs(self) -> list[Any]:
        """Copies of the module's own arguments. An empty array stands for each token."""
        runner = self._runner
        kept = [own for at, own in enumerate(self.arguments) if at in runner.kept_var_idx]
        with jax.transfer_guard("allow"):
            buffers = runner.in_handler([*kept, *(runner.mut.in_mut if runner.mut else ())])
            return [*(np.zeros(0, bool) for _ in runner.ordered_effects), *map(np.array, buffers)]

    @property
    def has_tokens(self) -> bool:
        return bool(self._runner.ordered_effects)

    @property
    def executable(self) -> Any:
        return self._runner.xla_executable

    @executable.setter
    def executable(self, other: Any) -> None:
        self._runner.xla_executable = other


class Observer(Protocol):
    def observe(self, call: Call) -> list[Any]:
        """Runs it."""

    def stays_on_the_slow_path(self, recall: Callable[[], None] | None) -> bool:
        """Asked after a call. If it leaves, `recall` brings it back."""


def intercept_dispatch(serve: Callable[[Compilation], tuple[Any, Observer | None]]) -> bool:
    """Has `serve` make every executable, and says whether this version of JAX allows that."""
    try:
        compiler, pjit, pxla = (import_module(f"jax._src.{name}") for name in ("compiler", "pjit", "interpreters.pxla"))
        replacements = [
            (compiler, "compile_or_get_cached", partial(_compiled, serve)),
            (pjit, "_pjit_call_impl_python", _with_arguments_shown),
            (pjit, "_get_fastpath_data", _fast_path),
            (pjit, "_need_to_rebuild_with_fdo", _asks_again),
            (pxla.ExecuteReplicated, "__call__", _observed),
        ]
        originals = [getattr(home, name) for home, name, _ in replacements]
        is_known = set(inspect.signature(originals[0]).parameters) >= _COMPILE_PARAMETERS
        if not (is_known and set(pxla.ExecuteReplicated.__slots__) >= _RUNNER_FIELDS and pjit._cpp_pjit):
            return False
    except xla.MOVED:
        return False
    for (home, name, replacement), original in zip(replacements, originals, strict=True):
        setattr(home, name, _around(original, replacement))
    return True


def _around(original: Callable[..., Any], replacement: Any) -> Callable[..., Any]:
    @wraps(original)
    def call(*args: Any, **keywords: Any) -> Any:
        return replacement(original, *args, **keywords)

    return call


def _compiled(serve: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    given = inspect.signature(original).bind(*args, **keywords).arguments
    executable, observer = serve(Compilation(original, given))
    _this_thread.compiled = (executable, observer) if observer and current_arguments() is not None else None
    return executable


def _with_arguments_shown(original: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    token = _arguments.set(args)
    try:
        return original(*args, **keywords)
    finally:
        _arguments.reset(token)
        _this_thread.compiled = None


def _observed(original: Callable[..., Any], runner: Any, /, *args: Any) -> Any:
    if (compiled := _this_thread.compiled) and compiled[0] is runner.xla_executable:
        _observers[runner], _this_thread.compiled = compiled[1], None
    observer = _observers.get(runner)
    return observer.observe(Call(runner, args, original)) if observer else original(runner, *args)


def _fast_path(original: Callable[..., Any], executable: Any, /, *rest: Any) -> Any:
    """JAX's C++ dispatch keeps what this returns, and then calls the executable without a word to Python."""
    runner, _this_thread.asks_again = getattr(executable, "unsafe_call", None), False
    if not (runner and (observer := _observers.get(runner))):
        return original(executable, *rest)
    executable.xla_executable = runner.xla_executable
    data = original(executable, *rest)  # None if the program has effects
    _this_thread.asks_again = data is not None and observer.stays_on_the_slow_path(_recall_of(sys._getframe(2)))
    return None if _this_thread.asks_again else data


def _asks_again(original: Callable[..., Any], /, *args: Any) -> Any:
    """Or else JAX would take one refusal of the fast path as final."""
    return _this_thread.asks_again or original(*args)


def _recall_of(caller: FrameType) -> Callable[[], None] | None:
    """All jitted forms of one function with the same options share their entries in the C++ cache."""
    with contextlib.suppress(*xla.MOVED):
        function, options = weakref.ref(caller.f_locals["fun"]), caller.f_locals["jit_info"]

        def recall() -> None:
            if (own := function()) is not None:
                import_module("jax._src.pjit")._cpp_pjit(own, options)._clear_cache()

        return recall
    return None
