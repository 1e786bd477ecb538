"""A program that starts as JAX compiled it, and is replaced between two calls once it has proved hot."""

import atexit
import dataclasses
import math
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from statistics import median
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from egraph_xla.errors import OptimizationError
from egraph_xla.ir.types import Literal
from egraph_xla.jitting import background, executables, rounds
from egraph_xla.jitting.optimizer import Optimizer
from egraph_xla.jitting.rounds import History, Improvement, Parcel
from egraph_xla.jitting.watching import Account, Watch
from egraph_xla.mlir import xla
from egraph_xla.mlir.dispatch import Call, Compilation
from egraph_xla.mlir.program import bytecode_of
from egraph_xla.options import TARGET_OF_PLATFORM
from egraph_xla.report import Report
from egraph_xla.system import cache
from egraph_xla.system.records import Codec

xla.hide_from_tracebacks(__file__)

_CODEC = Codec(History)
_WATCHED_CALLS = 24  # in a second, which costs the job less than 1%
_LEAST_REMEMBERED = 0.25  # seconds of use
_LARGEST_COPIED = 2 << 30  # bytes of arguments; past that, the timing makes its own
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


class _Replaced(NamedTuple):
    executable: Any
    seconds_a_call: float
    report: Report | None


class HotProgram(Watch):
    def __init__(self, account: Account, is_counted: bool, compilation: Compilation, deferred: Deferred) -> None:
        super().__init__(account, is_counted)
        self._compilation, self._deferred, self._key = compilation, deferred, executables.key_of(compilation)
        self._settings = deferred.optimizer.settings[TARGET_OF_PLATFORM[deferred.platform]]
        self._history, self._earlier_use = History(), 0.0
        self._pending: list[Future[Any]] = []  # at most one, which only one thread can take
        self._replaced: _Replaced | None = None
        self._stored: tuple[str, bytes | None] = "", None  # the report and the executable for a later run
        _programs.add(self)

    def first_executable(self) -> Any:
        """The best of an earlier run, or else the program as it is."""
        if self._key and cache.get(self._key_of_use()) and (entry := cache.get(self._key_of_entry())):
            history, report, serialized = _CODEC.unpack(entry)
            self._history, self._earlier_use = history, history.used
            if executable := executables.loaded(self._compilation, serialized):
                self._stored = report, serialized
                self._tell(dataclasses.replace(Report.from_json(report), cached=True, seconds=0.0))
                return executable
        started, executable = time.monotonic(), executables.compiled(self._compilation, self._key)
        self._history.compile_seconds = max(self._history.compile_seconds, time.monotonic() - started)
        return executable

    def _key_of_use(self) -> str:
        """Most programs have no entry, and are spared the work of its key."""
        return cache.digest("used", self._key)

    def _key_of_entry(self) -> str:
        from egraph_xla.tuning.decision_cache import key_of, known_values

        return key_of(b"", self._settings, self._key, *known_values(self._deferred.closed_over))

    def remember(self) -> None:
        usage, (report, serialized) = self.account.usage, self._stored
        if self._key and usage.seconds >= _LEAST_REMEMBERED:
            lasted = usage.last_call - usage.first_call + usage.seconds_a_call
            history = dataclasses.replace(self._history, used=self._used, lasted=lasted)
            if self.account.report and self.account.report.changes and not serialized:  # it must be made again
                history = dataclasses.replace(history, rounds=history.rounds - 1, next_round=0.0)
            cache.put(self._key_of_entry(), _CODEC.pack((history, report, serialized)))
            cache.put(self._key_of_use(), b"yes")

    @property
    def _used(self) -> float:
        return self._earlier_use + self.account.usage.seconds

    @property
    def _has_settled(self) -> bool:
        return self.account.is_too_small or (self._history.next_round == math.inf and not self._replaced)

    def stays_on_the_slow_path(self, recall: Callable[[], None] | None) -> bool:
        if self._has_settled:
            return super().stays_on_the_slow_path(recall)
        return self._replaced is not None or not self.account.usage.naps(_WATCHED_CALLS, recall)

    def observe(self, call: Call) -> list[Any]:
        try:
            self._advance(call)
        except Exception as error:
            self._history.next_round, optimizer = math.inf, self._deferred.optimizer
            self._deferred.tell(failure := optimizer.failure(self.account.name, self._deferred.platform, error))
            self.account.report = self.account.report or failure
        return super().observe(call)

    def _advance(self, call: Call) -> None:
        if self._replaced:
            self._judge(call, self._replaced)
        elif self._pending:
            for done in [own for own in self._pending if own.done() and self._take(own)]:
                self._adopt(call, done.result())
        elif background.is_free() and self._is_ripe() and not any(own._goes_before(self) for own in list(_programs)):
            self._start(call)

    def _take(self, done: Future[Any]) -> bool:
        try:
            self._pending.remove(done)
        except ValueError:
            return False
        return True

    def _is_ripe(self) -> bool:
        usage, history = self.account.usage, self._history
        if self._has_settled or self._pending or self._replaced or not (usage.samples or self._earlier_use):
            return False
        is_warm = history.predicted_saving is None and not history.rounds and self._used >= rounds.WARM_SECONDS
        is_too_late = history.ends_too_soon(time.monotonic() - usage.first_call)
        return (is_warm or history.repays_a_round(self._used)) and not is_too_late

    def _goes_before(self, other: "HotProgram") -> bool:
        is_running = time.monotonic() - self.account.usage.last_call < _RECENTLY
        return is_running and self._used > other._used and self._is_ripe()

    def _start(self, call: Call) -> None:
        history, deferred, used = self._history, self._deferred, self._used

        def parcel() -> Parcel:
            module = bytecode_of(self._compilation.module)
            return Parcel(self.account.name, module, deferred.closed_over, deferred.kept_apart, self._settings)

        def for_a_round() -> tuple[Any, ...]:
            from egraph_xla.tuning.job import Job

            is_copied = sum(getattr(own, "nbytes", 0) for own in call.arguments) <= _LARGEST_COPIED
            job = Job(history.rounds, history.budget(used), rounds.interference())
            return parcel(), call.inputs() if is_copied else None, job, self._compilation.options

        work = ("improve", for_a_round) if history.repays_a_round(used) else ("predicted_saving", lambda: (parcel(),))
        if started := background.start(
            *work, self._settings.target, self.account.usage.seconds_a_call, self.account.bill
        ):
            self._pending.append(started)

    def _adopt(self, call: Call, found: Improvement | float) -> None:
        if not isinstance(found, Improvement):
            self._history.predicted_saving = found
            return
        report, account, started = found.report, self.account, time.monotonic()
        if report.fallback:
            raise OptimizationError(report.fallback)
        self._history.note_a_round(self._used, is_final=not found.was_short and found.is_lasting)
        is_better = ((report.tuning or {}).get("speedup") or math.inf) > (account.speedup or 0)
        if report.changes and is_better and (executable := self._executable(found, call.executable)):
            samples = account.usage.samples.copy()
            self._replaced = _Replaced(call.executable, median(samples) if samples else math.inf, account.report)
            account.unoptimized_seconds = account.unoptimized_seconds if account.speedup else account.usage.seconds
            call.executable, is_small = executable, len(found.executable or b"") <= executables.LARGEST_STORED
            self._stored = report.to_json(), found.executable if is_small and not report.warnings else None
            account.usage.note_a_swap()
            self._tell(report)
        elif not account.report:
            self._tell(dataclasses.replace(report, changes=[]))
        self.remember()
        account.bill.waited += time.monotonic() - started

    def _executable(self, found: Improvement, present: Any) -> Any:
        """None if XLA chose other layouts for it, as it may where the user leaves them open."""
        if found.executable:
            new = self._compilation.load(found.executable)
        else:
            new = self._compilation.compile(ir.Module.parse(found.module, xla.make_context()))
        layouts = [(own.get_parameter_layouts(), own.get_output_layouts()) for own in (present, new)]
        return new if layouts[0] == layouts[1] else None

    def _judge(self, call: Call, replaced: _Replaced) -> None:
        """The job's own calls have the last word."""
        usage = self.account.usage
        if len(usage.samples) < _TRIAL_CALLS:
            return
        self._replaced = None
        if (fastest := min(usage.samples.copy())) > _SLOWDOWN * replaced.seconds_a_call:
            call.executable, self._stored, self.account.report = replaced.executable, ("", None), replaced.report
            usage.note_a_swap()
            if not (replaced.report and replaced.report.changes):
                reason = f"its optimized form ran at {replaced.seconds_a_call / fastest:.2f}x in the job"
                self._tell(self._deferred.optimizer.fallback(self.account.name, self._deferred.platform, reason))
            self.remember()

    def _tell(self, report: Report) -> None:
        self.account.report = report
        self._deferred.tell(report)


@atexit.register
def _remember_all() -> None:
    for program in list(_programs):
        program.account.usage.end_nap()
        program.remember()
