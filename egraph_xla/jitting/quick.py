"""An eager draw of random numbers, which is compiled quickly until it proves frequent.

LLVM's later passes take up to two seconds over a hash function that then runs once, for a fraction of a millisecond.
"""

import itertools
from collections.abc import Callable
from typing import Any

from egraph_xla.jitting import executables
from egraph_xla.mlir import xla
from egraph_xla.mlir.dispatch import Call, Compilation

xla.hide_from_tracebacks(__file__)

_QUICK_BYTES = 32 << 20  # that a program draws in all before the full compile would have paid
_BYTES_OF_A_CALL = 256 << 10  # as which its own cost counts, on JAX's slow path


def quick_calls(size: int) -> int:
    """How many calls a draw that reads and gives so many bytes makes before it is compiled in full."""
    return _QUICK_BYTES // (size + _BYTES_OF_A_CALL)


class QuickProgram:
    def __init__(self, compilation: Compilation, calls: int) -> None:
        self._compilation: Compilation | None = compilation
        self._calls_left = itertools.count(calls, -1)

    def observe(self, call: Call) -> list[Any]:
        if next(self._calls_left) == 0 and (compilation := self._compilation):
            call.executable = executables.compiled(compilation, executables.key_of(compilation))
            self._compilation = None
        return call.run()

    def stays_on_the_slow_path(self, recall: Callable[[], None] | None) -> bool:
        return self._compilation is not None


def first_executable(compilation: Compilation, calls: int) -> tuple[Any, QuickProgram | None]:
    if full := executables.stored(compilation, executables.key_of(compilation)):
        return full, None
    quick = compilation.with_less_optimization()
    return executables.compiled(quick, executables.key_of(quick)), QuickProgram(compilation, calls)
