"""Sees each module that JAX has finished lowering, and optimizes what is marked, or all of it under `install`."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from jax.extend.mlir import ir

from egraph_xla.ir.types import Array
from egraph_xla.jitting import nested
from egraph_xla.jitting.marks import Mark, read_mark, without_mark
from egraph_xla.jitting.optimizer import Optimizer, Warner
from egraph_xla.jitting.worth import is_worth_optimizing
from egraph_xla.mlir import xla
from egraph_xla.mlir.program import Program
from egraph_xla.readers.arguments import arguments_among
from egraph_xla.readers.closures import closed_over
from egraph_xla.report import Report
from egraph_xla.system.interrupts import interruptible

xla.hide_from_tracebacks(__file__)

_SYMBOLIC = "it has symbolic shapes or is lowered for several platforms"
_arguments: ContextVar[Any] = ContextVar("arguments", default=None)
_lock = threading.Lock()


class Watcher:
    """An installation, as the hook knows it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.warner = optimizer, Warner()
        self.reports: list[Report] = []
        self.skipped: list[str] = []


watchers: list[Watcher] = []  # the last one acts


def is_switched_off() -> bool:
    return os.environ.get("EGRAPH_XLA_DISABLE", "").lower() not in ("", "0", "false", "no")


@contextlib.contextmanager
def showing_arguments(arguments: Any) -> Iterator[None]:
    token = _arguments.set(arguments)
    try:
        yield
    finally:
        _arguments.reset(token)


def attach() -> None:
    with _lock:
        _attach_once()


@functools.cache
def _attach_once() -> None:
    xla.rename_exports(without_mark)
    if not xla.intercept_lowering(_lower):
        message = "egraph_xla: this version of JAX lowers in an unknown way, so everything runs as under jax.jit"
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _lower(name: str, lower: Callable[[str], xla.Lowering]) -> Any:
    lowering = lower(without_mark(name))
    with lowering.module.context, ir.Location.unknown():
        inner = nested.take_marks(lowering.module)
    mark, watcher = read_mark(name), next(reversed(watchers), None)
    if lowering.is_for_inspection or is_switched_off() or not (mark or inner or watcher):
        return lowering.module
    program = Program(mark.name if mark else name.removeprefix("jit(").removesuffix(")"), lowering.module)
    shown = _arguments.get() if mark else None
    arguments = arguments_among((lowering.constants, shown), program) if shown else None
    return _Module(lowering, program, watcher).optimized(mark, inner, arguments)


class _Module:
    def __init__(self, lowering: xla.Lowering, program: Program, watcher: Watcher | None) -> None:
        self._lowering, self._program, self._watcher = lowering, program, watcher

    @interruptible
    def optimized(self, mark: Mark | None, inner: dict[str, Mark], arguments: list[Array] | None) -> Any:
        program, platform, watcher = self._program, self._lowering.platform, self._watcher
        if self._lowering.is_symbolic or self._lowering.failure:
            self._pass_through(mark, inner)
            return program.module
        with program.module.context, ir.Location.unknown():
            optimizer = mark.optimizer if mark else None
            if watcher and not mark:
                if is_worth_optimizing(program, platform, self._lowering.is_one_operation):
                    optimizer = watcher.optimizer
                else:
                    watcher.skipped.append(program.name)
            if optimizer or inner:
                program.closed_over = closed_over(program, self._lowering.constants)
            module, inlined = program.module, nested.optimize_apart(program, inner, optimizer, platform, self._tell)
            if optimizer:
                module, report = optimizer.optimize(program, platform, arguments)
                self._tell(report, [mark, *inlined] if mark else inlined)
            return nested.reopened(module)

    def _pass_through(self, mark: Mark | None, inner: dict[str, Mark]) -> None:
        platform, failure = self._lowering.platform, self._lowering.failure
        asked = [(own.optimizer, own.name, [own]) for own in filter(None, [mark, *inner.values()])]
        asked += [(self._watcher.optimizer, self._program.name, [])] if self._watcher and not mark else []
        for optimizer, name, marks in asked:
            if failure:
                self._tell(optimizer.failure(name, platform, failure), marks)
            else:
                self._tell(optimizer.fallback(name, platform, _SYMBOLIC), marks, quietly=True)

    def _tell(self, report: Report, marks: list[Mark], quietly: bool = False) -> None:
        for audience, name in {mark.audience: mark.name for mark in marks}.items():
            audience.tell(report if name == report.name else replace(report, name=f"{name} in {report.name}"))
        if self._watcher:
            self._watcher.reports.append(report)
        if not quietly:
            (marks[0].audience.warner if marks else self._watcher.warner if self._watcher else Warner()).warn(report)
