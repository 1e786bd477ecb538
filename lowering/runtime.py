"""Compiles a module for one CPU or GPU, and runs it."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from egraph_xla.errors import OptimizationError
from egraph_xla.ir.types import Array
from egraph_xla.lowering.native import calls
from egraph_xla.mlir import xla
from egraph_xla.system import cache

_MOST_COPIES = 16  # in one timing, since they can take longer than its calls


def device_for(target: str) -> Any:
    try:
        return jax.local_devices(backend=target)[0]
    except RuntimeError:
        raise OptimizationError(f"JAX finds no {target.upper()} on this machine") from None


def to_device(arrays: Sequence[Array], device: Any) -> list[Any]:
    with jax.enable_x64():
        return [jax.device_put(array, device) for array in arrays]


class Precompiled(NamedTuple):
    """What another process runs already."""

    serialized: bytes
    options: Any
    arity: int  # later arguments are left out: they stand for constants that it holds itself
    compile_seconds: float
    kernels: Sequence[calls.Kernel]


class Executable:
    def __init__(
        self,
        module: str | bytes | Precompiled,
        device: Any,
        disabled_passes: str = "",
        callbacks: Sequence[Any] = (),
        kernels: Sequence[calls.Kernel] = (),
        donated: Sequence[int] = (),
    ) -> None:
        """Each call gets its own copies of the arguments that the module has `donated`."""
        self._donated = donated
        self._is_queued, self._has_run = device.platform != "cpu", False
        self._arity = module.arity if isinstance(module, Precompiled) else None
        if isinstance(module, Precompiled):
            if b"lapack" in module.serialized:
                xla.bind_lapack()
            calls.load(module.kernels)
            self._compiled = xla.load_executable(module.serialized, module.options, device, callbacks)
            self.compile_seconds = module.compile_seconds
            return
        if isinstance(module, bytes) or "lapack" in module:
            xla.bind_lapack()
        started = time.perf_counter()
        calls.load(kernels)
        self._compiled = xla.compile_module(module, [device], disabled_passes=disabled_passes, callbacks=callbacks)
        self.compile_seconds = time.perf_counter() - started

    @property
    def peak_bytes(self) -> int:
        memory = self._compiled.get_compiled_memory_stats()
        return int(memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes)

    @property
    def temporary_bytes(self) -> int:
        return int(self._compiled.get_compiled_memory_stats().temp_size_in_bytes)

    @property
    def hlo(self) -> str:
        return str(self._compiled.hlo_modules()[0].to_string())

    def fingerprint(self) -> str:
        """Equal for programs that XLA has compiled to the same thing."""
        return cache.digest(xla.compiled_text(self._compiled))

    def results(self, arguments: Sequence[Any]) -> list[Array]:
        with jax.enable_x64():
            return [np.asarray(result) for result in self._compiled.execute(self._to_give(arguments))]

    def _to_give(self, arguments: Sequence[Any]) -> list[Any]:
        with jax.enable_x64():
            copies = jax.block_until_ready(jax.device_put([arguments[at] for at in self._donated], may_alias=False))
        given = dict(enumerate(arguments)) | dict(zip(self._donated, copies, strict=True))
        return list(given.values())[: self._arity]

    def _seconds_with_copies(self, arguments: Sequence[Any]) -> float:
        given, started = self._to_give(arguments), time.perf_counter()
        results = jax.block_until_ready(self._compiled.execute(given))
        seconds = time.perf_counter() - started
        del results  # only now, since freeing them is no part of a call
        return seconds

    def seconds(self, arguments: Sequence[Any], count: int) -> float:
        """The mean time of a call. A GPU's are queued, so that the host's dispatch hides behind the device's work."""
        if self._donated:
            return statistics.fmean(self._seconds_with_copies(arguments) for _ in range(min(count, _MOST_COPIES)))
        arguments = arguments[: self._arity]
        if self._is_queued and not self._has_run:  # libraries load their kernels, and XLA records its graphs
            jax.block_until_ready(self._compiled.execute(arguments))
        self._has_run, started = True, time.perf_counter()
        for left in reversed(range(count)):
            results = self._compiled.execute(arguments)
            for result in () if self._is_queued and left else results:
                result.block_until_ready()
            del results
        return (time.perf_counter() - started) / count
