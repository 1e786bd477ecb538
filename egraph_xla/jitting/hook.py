"""Sees each module that JAX has finished lowering, and optimizes what is marked, or all of it under `install`."""

import functools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from egraph_xla.jitting import executables, nested, quick, worth
from egraph_xla.jitting.hot import Deferred, HotProgram
from egraph_xla.jitting.marks import Mark, read_mark, without_mark
from egraph_xla.jitting.optimizer import Optimizer, Warner
from egraph_xla.jitting.watching import Account, Watch
from egraph_xla.mlir import dispatch, xla
from egraph_xla.mlir.attributes import dict_of, tensor_type
from egraph_xla.mlir.program import Program
from egraph_xla.options import TARGET_OF_PLATFORM
from egraph_xla.readers.arguments import LARGEST_COPIED, argument_bytes, argument_types, arguments_among
from egraph_xla.readers.closures import closed_over
from egraph_xla.report import Report
from egraph_xla.system.interrupts import interruptible

xla.hide_from_tracebacks(__file__)

_SYMBOLIC = "it has symbolic shapes or is lowered for several platforms"
_lock = threading.Lock()


class Watcher:
    """An installation, as the hook knows it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.warner = optimizer, Warner()
        self.reports: list[Report] = []
        self.skipped: list[str] = []
        self.accounts: list[Account] | None = None  # a list, if somebody will read them
        self.has_acted = False


class _Lowered(NamedTuple):
    """What the compiling of a module needs to know from its lowering."""

    account: Account | None
    is_counted: bool
    deferred: Deferred | None
    quick_calls: int = 0  # that it makes before it is compiled in full


watchers: list[Watcher] = []  # the last one acts
_lowered = weakref.WeakKeyDictionary[Any, _Lowered]()  # by module


def is_switched_off() -> bool:
    return os.environ.get("EGRAPH_XLA_DISABLE", "").lower() not in ("", "0", "false", "no")


def attach() -> None:
    with _lock:
        _attach_once()


@functools.cache
def _attach_once() -> bool:
    """Whether compiles are seen. If only lowerings are, everything is optimized as it is lowered, with no kernels."""
    xla.rename_exports(without_mark)
    if xla.intercept_lowering(_lower):
        return dispatch.intercept_dispatch(_compile)
    message = "egraph_xla: this version of JAX lowers in an unknown way, so everything runs as under jax.jit"
    warnings.warn(message, RuntimeWarning, stacklevel=5)
    return False


def _compile(compilation: dispatch.Compilation) -> tuple[Any, dispatch.Observer | None]:
    compilation.finish = executables.with_kernels
    if not (known := _lowered.get(compilation.module)):
        return compilation.compile(), None
    if known.quick_calls:
        return quick.first_executable(compilation, known.quick_calls)
    if known.account and known.deferred:
        program = HotProgram(known.account, known.is_counted, compilation, known.deferred)
        return program.first_executable(), program
    executable = executables.compiled(compilation, executables.key_of(compilation))
    return executable, Watch(known.account, True) if known.account and known.is_counted else None


def _lower(name: str, lower: Callable[[str], xla.Lowering]) -> Any:
    lowering = lower(without_mark(name))
    with lowering.module.context, ir.Location.unknown():
        inner = nested.take_marks(lowering.module)
    mark, watcher = read_mark(name), next(reversed(watchers), None)
    if lowering.is_for_inspection or is_switched_off() or not (mark or inner or watcher):
        return lowering.module
    mark = mark.under(watcher.optimizer) if mark and watcher else mark
    if outer := mark or watcher:
        inner = {name: own.under(outer.optimizer) for name, own in inner.items()}
    program = Program(mark.name if mark else name.removeprefix("jit(").removesuffix(")"), lowering.module)
    program.is_compiled_here = _attach_once() and not lowering.is_for_export
    return _Module(lowering, program, watcher, mark, inner).optimized(dispatch.current_arguments())


class _Module:
    def __init__(
        self,
        lowering: xla.Lowering,
        program: Program,
        watcher: Watcher | None,
        mark: Mark | None,
        inner: dict[str, Mark],
    ) -> None:
        self._lowering, self._program, self._watcher, self._mark, self._inner = lowering, program, watcher, mark, inner
        self._reports: list[Report] = []

    @interruptible
    def optimized(self, arguments: Sequence[Any] | None) -> Any:
        """`arguments` are those of the call that it is lowered for, if any."""
        program, platform, started = self._program, self._lowering.platform, time.monotonic()
        if self._lowering.is_symbolic or self._lowering.failure:
            self._pass_through()
            return program.module
        with program.module.context, ir.Location.unknown():
            optimizer, module, deferred = self._optimizer(arguments), program.module, None
            if optimizer or self._inner:
                program.closed_over = closed_over(program, self._lowering.constants)
            inlined = nested.optimize_apart(program, self._inner, optimizer, platform, self._tell)
            marks = [self._mark, *inlined] if self._mark else inlined
            if optimizer and self._can_wait([optimizer, *(own.optimizer for own in inlined)], arguments):
                tell = functools.partial(_tell, self._watcher, marks=marks)
                seconds = worth.least_seconds(program, platform, self._lowering.longest_scan)
                deferred = Deferred(optimizer, platform, program.closed_over, nested.kept_apart(module), tell, seconds)
            elif optimizer:
                inputs = functools.partial(arguments_among, (self._lowering.constants, arguments), program)
                module, report = optimizer.optimize(
                    program, platform, inputs if arguments and self._is_copied() else None
                )
                self._tell(report, marks)
            noted = self._noted(deferred, time.monotonic() - started)
            _lowered[module] = noted if optimizer else noted._replace(quick_calls=self._quick_calls(arguments))
            return nested.reopened(module)

    def _optimizer(self, arguments: Sequence[Any] | None) -> Optimizer | None:
        program, watcher, lowering = self._program, self._watcher, self._lowering
        if self._mark or not watcher:
            return self._mark.optimizer if self._mark else None
        if self._can_wait([watcher.optimizer], arguments):
            is_wanted = not lowering.is_one_operation or worth.is_large(program)
        else:
            is_wanted = worth.is_worth_optimizing(program, lowering.platform, lowering.is_one_operation)
        watcher.skipped += [program.name] * (not is_wanted)
        watcher.has_acted |= is_wanted
        return watcher.optimizer if is_wanted else None

    def _quick_calls(self, arguments: Sequence[Any] | None) -> int:
        lowering, watcher = self._lowering, self._watcher
        if not (lowering.is_a_draw and lowering.platform == "cpu" and watcher):
            return 0
        if not self._can_wait([watcher.optimizer], arguments):
            return 0
        watcher.has_acted = True
        results = self._program.entry.attributes["function_type"].value.results
        return quick.quick_calls(argument_bytes(self._program) + sum(tensor_type(own).nbytes for own in results))

    def _is_copied(self) -> bool:
        """Whether a call's arguments serve its timing. A program on several devices gets none."""
        return argument_bytes(self._program) <= LARGEST_COPIED and self._program.devices == 1

    def _can_wait(self, optimizers: list[Optimizer], arguments: Sequence[Any] | None) -> bool:
        """Until it is hot. Devices and hosts would all have to swap at once."""
        program, platform = self._program, self._lowering.platform
        if arguments is None or any(own.when != "hot" for own in optimizers) or platform not in TARGET_OF_PLATFORM:
            return False
        is_shared = program.devices > 1 or xla.is_one_of_several_hosts()
        has_open_layouts = 'layout_mode = "auto"' in str(dict_of(program.entry).get("res_attrs"))  # XLA may choose anew
        return not (is_shared or has_open_layouts)

    def _noted(self, deferred: Deferred | None, seconds: float) -> _Lowered:
        accounts = self._watcher.accounts if self._watcher else None
        if not (deferred or (self._reports and accounts is not None)):
            return _Lowered(None, False, None)
        account = Account(self._program.name, self._lowering.source, list(map(str, argument_types(self._program))))
        account.report = min(self._reports, key=lambda own: (not own.fallback, not own.changes), default=None)
        account.bill.waited = seconds
        if accounts is not None:
            accounts.append(account)
        return _Lowered(account, accounts is not None, deferred)

    def _pass_through(self) -> None:
        platform, failure, mark = self._lowering.platform, self._lowering.failure, self._mark
        asked = [(own.optimizer, own.name, [own]) for own in filter(None, [mark, *self._inner.values()])]
        asked += [(self._watcher.optimizer, self._program.name, [])] if self._watcher and not mark else []
        for optimizer, name, marks in asked:
            if failure:
                self._tell(optimizer.failure(name, platform, failure), marks)
            else:
                self._tell(optimizer.fallback(name, platform, _SYMBOLIC), marks, quietly=True)
        self._noted(None, 0.0)

    def _tell(self, report: Report, marks: list[Mark], quietly: bool = False) -> None:
        self._reports.append(report)
        _tell(self._watcher, report, marks, quietly)


def _tell(watcher: Watcher | None, report: Report, marks: list[Mark], quietly: bool = False) -> None:
    for audience, name in {mark.audience: mark.name for mark in marks}.items():
        audience.tell(report if name == report.name else replace(report, name=f"{name} in {report.name}"))
    if watcher:
        watcher.reports.append(report)
        watcher.has_acted = True
    if not quietly:
        (marks[0].audience.warner if marks else watcher.warner if watcher else Warner()).warn(report)
