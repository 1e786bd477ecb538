"""A program that starts as JAX compiled it, and is replaced between two calls once it has proved hot."""

import atexit
import dataclasses
import math
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from egraph_xla.errors import OptimizationError
from egraph_xla.ir.types import Literal
from egraph_xla.jitting import background, executables
from egraph_xla.jitting.optimizer import Optimizer
from egraph_xla.jitting.rounds import History, Improvement, Pace, Parcel
from egraph_xla.jitting.watching import Account, Watch
from egraph_xla.lowering.native import calls
from egraph_xla.lowering.runtime import Precompiled
from egraph_xla.mlir import xla
from egraph_xla.mlir.dispatch import Call, Compilation
from egraph_xla.mlir.program import bytecode_of
from egraph_xla.options import TARGET_OF_PLATFORM
from egraph_xla.readers.arguments import LARGEST_COPIED
from egraph_xla.report import Report, measured_speedup, undone
from egraph_xla.system import cache
from egraph_xla.system.interrupts import interruptible
from egraph_xla.system.machine import age
from egraph_xla.system.records import Codec
from egraph_xla.tuning.policy import NEAR_IN_SIZE

xla.hide_from_tracebacks(__file__)

_CODEC = Codec(History, calls.Kernel)
_WATCHED_CALLS = 8  # in a second; each costs the job up to a millisecond
_LEAST_REMEMBERED = 0.25  # seconds of use
_RECENTLY = 2.0  # seconds, within which a rival must have run to go first
_TRIAL_CALLS, _SLOWDOWN = 5, 1.1  # a new form goes again if even its fastest call is that much slower than usual

_programs = weakref.WeakSet["HotProgram"]()


class Deferred(NamedTuple):
    """What the lowering knew of a module that it left as it was."""

    optimizer: Optimizer
    platform: str
    closed_over: dict[int, Literal]
    kept_apart: list[str]
    tell: Callable[[Report], None]
    least_seconds: float  # that a call is predicted to take, if it is one long loop


class _Form(NamedTuple):
    """Of the program, as it runs now."""

    report: Report | None = None
    serialized: bytes | None = None  # its executable, for a later run
    kernels: tuple[calls.Kernel, ...] = ()  # which that calls

    @property
    def is_optimized(self) -> bool:
        return bool(self.report and self.report.changes)


class _Replaced(NamedTuple):
    executable: Any
    seconds_a_call: float
    form: _Form


class HotProgram(Watch):
    def __init__(self, account: Account, is_counted: bool, compilation: Compilation, deferred: Deferred) -> None:
        super().__init__(account, is_counted)
        self._compilation, self._deferred, self._key = compilation, deferred, executables.key_of(compilation)
        self._settings = deferred.optimizer.settings[TARGET_OF_PLATFORM[deferred.platform]]
        self._history, self._earlier_use = History(call_seconds=deferred.least_seconds), 0.0
        self._pending: list[Future[Any]] = []  # at most one, which only one thread can take
        self._replaced: _Replaced | None = None
        self._form = _Form()
        _programs.add(self)

    def first_executable(self) -> Any:
        """The best of an earlier run, or else the program as it is."""
        if self._key and (stored := cache.get(self._key_of_history())):
            self._history = _CODEC.unpack(stored)
            self._earlier_use = self._history.used
        if self._history.rounds and (entry := cache.get(self._key_of_form())):
            report, serialized, kernels = _CODEC.unpack(entry)
            if executable := executables.loaded(self._compilation, serialized, kernels):
                known = dataclasses.replace(Report.from_json(report), cached=True, seconds=0.0)
                self._tell(_Form(known, serialized, kernels))
                return executable
        elif self._history.rounds:  # the last one's winner was not kept, so it must be found again
            self._history.rounds, self._history.next_round = self._history.rounds - 1, 0.0
        started, executable = time.monotonic(), executables.compiled(self._compilation, self._key)
        self._history.compile_seconds = max(self._history.compile_seconds, time.monotonic() - started)
        return executable

    def _key_of_history(self) -> str:
        fields = [field.name for field in dataclasses.fields(History)]
        return cache.digest(self._key, self._deferred.optimizer.digest, fields)

    def _key_of_form(self) -> str:
        """A run in which nothing is hot is spared these imports."""
        from egraph_xla.tuning.decision_cache import key_of, known_values

        deferred = self._deferred
        located = bytecode_of(self._compilation.module) if self._settings.lines else b""
        return key_of(located, self._settings, self._key, deferred.kept_apart, *known_values(deferred.closed_over))

    def remember_use(self) -> None:
        usage = self.account.usage
        if self._key and usage.seconds >= _LEAST_REMEMBERED:
            lasted = usage.last_call - usage.first_call + usage.seconds_a_call
            history = dataclasses.replace(
                self._history, used=self._used, lasted=lasted, call_seconds=usage.seconds_a_call
            )
            cache.put(self._key_of_history(), _CODEC.pack(history))

    def _remember_form(self) -> None:
        report, serialized, kernels = self._form
        if self._key and report and (serialized or not self._form.is_optimized):
            cache.put(self._key_of_form(), _CODEC.pack((report.to_json(), serialized, kernels)))
        self.remember_use()

    @property
    def _used(self) -> float:
        return max(self._earlier_use + self.account.usage.seconds, self._history.call_seconds)

    @property
    def _has_settled(self) -> bool:
        return self.account.is_too_small or (self._history.next_round == math.inf and not self._replaced)

    @property
    def _is_wanted(self) -> bool:
        return not self._has_settled or super()._is_wanted

    def stays_on_the_slow_path(self, recall: Callable[[], None] | None) -> bool:
        if self._has_settled:
            return super().stays_on_the_slow_path(recall)
        return self._replaced is not None or not self.account.usage.naps(_WATCHED_CALLS, recall)

    def observe(self, call: Call) -> list[Any]:
        usage, history = self.account.usage, self._history
        history.call_seconds, history.busy_cores = usage.seconds_a_call or history.call_seconds, usage.busy_cores
        if history.has_long_calls:
            self._attempt(partial(self._optimize_first, call))
        elif replaced := self._replaced:
            self._judge(call, replaced)
        elif self._pending:
            for done in [own for own in self._pending if own.done() and self._take(own)]:
                self._attempt(partial(self._adopt, call, done))
        elif background.is_free() and self._is_ripe() and not any(own._goes_before(self) for own in list(_programs)):
            self._attempt(partial(self._start, call))
        return super().observe(call)

    @interruptible
    def _attempt(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Exception as error:
            self._history.next_round, self._key, optimizer = math.inf, None, self._deferred.optimizer
            failure = optimizer.failure(self.account.name, self._deferred.platform, error)
            if not self._form.is_optimized:
                self._tell(_Form(failure))

    def _optimize_first(self, call: Call) -> None:
        started, bill = time.monotonic(), self.account.bill
        waited, slowed = bill.waited, bill.slowed
        while self._pending or (self._repays_work() and self._start(call)):
            for done in [own for own in self._pending if self._take(own)]:
                self._adopt(call, done)
        self._replaced, bill.waited, bill.slowed = None, waited + time.monotonic() - started, slowed

    def _take(self, done: Future[Any]) -> bool:
        try:
            self._pending.remove(done)
        except ValueError:
            return False
        return True

    def _repays_work(self) -> bool:
        history, used = self._history, self._used
        return (history.repays_asking(used) or history.repays_a_round(used)) and not self._has_settled

    def _is_ripe(self) -> bool:
        usage = self.account.usage
        if self._pending or self._replaced or not usage.samples:
            return False
        return self._repays_work() and not self._history.ends_too_soon(time.monotonic() - usage.first_call)

    def _goes_before(self, other: "HotProgram") -> bool:
        is_running = time.monotonic() - self.account.usage.last_call < _RECENTLY
        return is_running and self._used > other._used and self._is_ripe()

    def _speaks_for(self, other: "HotProgram") -> bool:
        """Whether it is another shape of that function, of about that size, that a whole search found little in."""
        ours, theirs = ((own.account.name, own.account.source, own._deferred.optimizer) for own in (self, other))
        short, long = sorted(own._history.call_seconds for own in (self, other))
        return ours == theirs and self._history.promises_little and long <= NEAR_IN_SIZE * short

    def _start(self, call: Call) -> bool:
        """Whether some work has started: a round if that pays, or else the question of what one might save."""
        history = self._history
        if history.repays_a_round(self._used):
            return self._in_the_background("improve", partial(self._for_a_round, call), history.pace)
        if twin := next((own for own in list(_programs) if own._speaks_for(self)), None):
            history.predicted_saving = twin._history.predicted_saving
            return history.repays_a_round(self._used) and self._start(call)
        pace = history.pace_of_asking(age())
        return self._in_the_background("predicted_saving", lambda: (self._parcel(), history.rounds > 0), pace)

    def _in_the_background(self, function: str, arguments: Callable[[], tuple[Any, ...]], pace: Pace) -> bool:
        queued_seconds = 0.0 if self._history.has_long_calls else self._history.call_seconds
        started = background.start(function, arguments, self._settings.target, queued_seconds, self.account.bill, pace)
        self._pending += [started] if started else []
        return bool(started)

    def _parcel(self) -> Parcel:
        module, deferred = self._compilation.module, self._deferred
        known = deferred.closed_over, deferred.kept_apart, self._settings, calls.kernels_in(module)
        return Parcel(self.account.name, bytecode_of(module), *known)

    def _for_a_round(self, call: Call) -> tuple[Any, ...]:
        from egraph_xla.tuning.job import Job

        history, is_copied = self._history, sum(getattr(own, "nbytes", 0) for own in call.arguments) <= LARGEST_COPIED
        inputs, budget = call.inputs() if is_copied else None, history.budget(self._used)
        job = Job(history.rounds, budget, history.pace.interference, history.call_seconds, history.has_long_calls)
        job.precompiled = None if inputs is None else self._precompiled(call, len(inputs))
        return self._parcel(), inputs, job, self._compilation.options

    def _precompiled(self, call: Call, arity: int) -> Precompiled | None:
        """It spares the child a compile, if the child can call it as it does its own."""
        compilation, is_plain = self._compilation, self._deferred.platform == "cpu" and not call.has_tokens
        original = None if self._form.is_optimized else call.executable
        if not (is_plain and (serialized := executables.serialized_form(self._key, original))):
            return None
        kernels = calls.kernels_in(compilation.module)
        return Precompiled(serialized, compilation.options, arity, self._history.compile_seconds, kernels)

    def _adopt(self, call: Call, done: Future[Improvement | float]) -> None:
        if not isinstance(found := done.result(), Improvement):
            self._history.predicted_saving = found
            return
        report, account, started = found.report, self.account, time.monotonic()
        if report.fallback:
            raise OptimizationError(report.fallback)
        self._history.note_a_round(self._used, found.was_short, was_disturbed=not found.is_lasting)
        if report.changes and (not self._form.is_optimized or (measured_speedup(report) or 1) > (account.speedup or 1)):
            samples = account.usage.samples.copy()
            self._replaced = _Replaced(call.executable, median(samples) if samples else math.inf, self._form)
            call.executable = self._executable(found)
            if not self._form.is_optimized:
                account.unoptimized_seconds = account.usage.seconds
            account.usage.note_a_swap()
            is_stored = len(found.executable or b"") <= executables.LARGEST_STORED and not report.warnings
            self._tell(_Form(report, found.executable if is_stored else None, found.kernels))
        elif not self._form.report:
            self._tell(_Form(report))
        self._remember_form()
        account.bill.waited += time.monotonic() - started

    def _executable(self, found: Improvement) -> Any:
        calls.remember(found.kernels)
        if found.executable:
            calls.load(found.kernels)
            return self._compilation.load(found.executable)
        return self._compilation.compile(ir.Module.parse(found.module, xla.make_context()))

    def _judge(self, call: Call, replaced: _Replaced) -> None:
        """The job's own calls have the last word."""
        usage = self.account.usage
        if len(usage.samples) < _TRIAL_CALLS:
            return
        self._replaced, report = None, self._form.report
        if report and (fastest := min(usage.samples.copy())) > _SLOWDOWN * replaced.seconds_a_call:
            call.executable = replaced.executable
            usage.note_a_swap()
            speedup = replaced.seconds_a_call / fastest
            tuning = report.tuning and report.tuning | {"winner": "input", "speedup": 1.0, "in_the_job": speedup}
            as_written = dataclasses.replace(undone(report), tuning=tuning)
            self._tell(replaced.form if replaced.form.is_optimized else _Form(as_written))
            self._remember_form()

    def _tell(self, form: _Form) -> None:
        self._form = form
        if form.report:
            self.account.report = form.report
            self._deferred.tell(form.report)


@atexit.register
def _remember_all() -> None:
    for program in list(_programs):
        program.account.usage.end_nap()
        program.remember_use()
