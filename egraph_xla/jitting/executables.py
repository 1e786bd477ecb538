"""Keeps what XLA has compiled, so that a later run need not compile it again."""

import contextlib
import os
import time
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from egraph_xla.lowering.native import calls
from egraph_xla.mlir import xla
from egraph_xla.mlir.dispatch import Compilation
from egraph_xla.system import cache
from egraph_xla.system.machine import processor

LARGEST_STORED = 16 << 20  # bytes. A larger program is mostly weights, and is quickly made again from its decisions.
_LEAST_COMPILE_SECONDS = 0.02  # storing takes a tenth of that
_FAILURES = (RuntimeError, ValueError, *xla.MOVED)  # this runs in the caller's thread, whose signals may raise others


def with_kernels(module: Any) -> Any:
    """The module with calls of its kernels, which are then loaded. If they do not load, it computes the same."""
    try:
        calls.load(calls.kernels_in(module))
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"egraph_xla: running without kernels of our own: {error}"[:500], RuntimeWarning, stacklevel=1)
        return module
    return calls.with_calls(module)


def key_of(compilation: Compilation) -> str | None:
    """Whoever asks XLA for a dump expects it to compile."""
    with contextlib.suppress(*_FAILURES):
        if cache.is_on() and "xla_dump" not in os.environ.get("XLA_FLAGS", "") and (key := compilation.key()):
            return cache.digest("executable", key, processor())
    return None


def loaded(compilation: Compilation, serialized: bytes | None, kernels: Sequence[calls.Kernel] = ()) -> Any:
    """None if it does not load."""
    with contextlib.suppress(*_FAILURES, OSError):  # the last from llvmlite
        calls.load(kernels)
        return compilation.load(serialized) if serialized else None
    return None


def serialized_form(key: str | None, executable: Any) -> bytes | None:
    """As it was stored, if it was. Once a program with a sort has run, XLA can no longer serialize it."""
    with contextlib.suppress(*_FAILURES):
        return (cache.get(key) if key else None) or (bytes(executable.serialize()) if executable else None)
    return None


def stored(compilation: Compilation, key: str | None) -> Any:
    return loaded(compilation, cache.get(key)) if key else None


def compiled(compilation: Compilation, key: str | None) -> Any:
    """Where JAX's own persistent cache is on, this leaves the work to it."""
    if key is None or jax.config.values["jax_compilation_cache_dir"]:
        return compilation.compile()
    if executable := stored(compilation, key):
        return executable
    started, executable = time.monotonic(), compilation.compile()
    if time.monotonic() - started >= _LEAST_COMPILE_SECONDS:
        with contextlib.suppress(*_FAILURES):
            if len(entry := executable.serialize()) <= LARGEST_STORED:
                cache.put(key, entry)
    return executable
