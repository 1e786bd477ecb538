"""A program timed against its optimized form."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from egraph_xla.display.tables import notebook_html, with_prefix
from egraph_xla.errors import Error
from egraph_xla.jitting.calls import Call
from egraph_xla.mlir.program import Program
from egraph_xla.pipeline import optimize_program
from egraph_xla.readers.arguments import check_arguments
from egraph_xla.readers.program import Source, load, target_of
from egraph_xla.report import Report
from egraph_xla.search.settings import PathLike, make_settings
from egraph_xla.system.progress import progress_bar, show_step
from egraph_xla.tuning.device import Device, describe
from egraph_xla.tuning.session import Session
from egraph_xla.tuning.timing import ratio
from egraph_xla.tuning.versions import versions

_OPTIONS = {*inspect.signature(make_settings).parameters, "strict"}


@dataclass
class Measurement:
    name: str
    status: str = "failed"  # "ok", "fallback", "wrong" or "failed"
    detail: str = ""
    speedup: float | None = None  # the median of interleaved ratios
    speedup_low: float | None = None  # a 95% interval for it
    speedup_high: float | None = None
    noise: float | None = None  # how far from 1 that interval reaches for the input against itself
    seconds_before: float | None = None
    seconds_after: float | None = None
    optimize_seconds: float | None = None
    compile_seconds_before: float | None = None
    compile_seconds_after: float | None = None
    peak_bytes_before: int | None = None
    peak_bytes_after: int | None = None
    error: float | None = None  # between the two programs
    float64_error_before: float | None = None
    float64_error_after: float | None = None
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    report: Report | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON or CSV, without the report."""
        values = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.name != "report"}
        return {name: None if value == math.inf else value for name, value in values.items()}

    def _repr_html_(self) -> str:
        def row(title: str, unit: str, *values: float | None) -> tuple[str, ...]:
            return title, *("-" if x is None else with_prefix(x, unit) if unit else f"{x:.0e}" for x in values)

        head = f"{self.name}: {self.status}{self.detail and ': '}{self.detail}"
        if self.speedup is None:
            return notebook_html(head)
        interval = f"95% interval {self.speedup_low:.2f} to {self.speedup_high:.2f}, noise {self.noise:.0%}"
        rows = [
            ("", "before", "after"),
            row("time", "s", self.seconds_before, self.seconds_after),
            row("XLA's compile time", "s", self.compile_seconds_before, self.compile_seconds_after),
            row("peak memory", "B", self.peak_bytes_before, self.peak_bytes_after),
            row("error against float64", "", self.float64_error_before, self.float64_error_after),
        ]
        return notebook_html(f"{head}\nmeasured {self.speedup:.2f}x ({interval}) on {self.device}", rows)


def bench(
    source: Source | Callable[..., Any],
    *args: Any,
    inputs: PathLike | Sequence[Any] | None = None,
    against: Source | Callable[..., Any] | None = None,
    rounds: int = 15,
    seconds: float = 2.0,
    float64: bool = True,
    **options: Any,
) -> Measurement:
    """Times `source` against its optimized form, or against the program `against`, for about `seconds`.

    Either may be a function, which is called with `args` and any keywords that are not options of `optimize`.
    Bad input raises; a program that cannot be run gives the status "failed".
    """
    if rounds < 1 or not seconds > 0:
        raise ValueError("rounds and seconds must be positive")
    if args and not callable(source):
        raise TypeError("only a function takes arguments; give those of a program as inputs=[...]")
    call = Call.of(source, args, options, _OPTIONS) if callable(source) else Call((), {}, options)
    strict = call.options.pop("strict", False)
    call.options["target"] = target_of(source, call.options.get("target"))

    def program_of(given: Source | Callable[..., Any]) -> Program:
        return call.program(given) if callable(given) else load(given)

    settings, program = make_settings(**call.options)._replace(has_kernels=True), program_of(source)
    arguments = check_arguments(program, inputs)
    measurement = Measurement(program.name, versions=versions())
    if against is None:
        optimized = optimize_program(program, settings, arguments, strict)
        other, measurement.report = optimized.program, optimized.report
        measurement.optimize_seconds = optimized.report.seconds
    else:
        other = program_of(against)
    try:
        measurement.device = describe(settings.target)
        with (
            progress_bar(f"timing {program.name}") as bar,
            Device(settings.target, settings.memory_limit, partial(show_step, bar)) as device,
        ):
            session = Session(program, device, arguments, settings.time_limit)
            _measure(measurement, session, other, rounds, seconds, float64)
    except Error as error:
        measurement.status, measurement.detail = "failed", f"cannot be run: {str(error)[:500]}"
    return measurement


def _measure(m: Measurement, session: Session, other: Program, rounds: int, seconds: float, float64: bool) -> None:
    if float64:
        session.compute_in_float64()
    session.add("other", session.text_of(other))
    m.compile_seconds_before, m.peak_bytes_before, *_ = session.compile("input")
    m.compile_seconds_after, m.peak_bytes_after, *_ = session.compile("other")
    before, after = session.check("input"), session.check("other")
    m.float64_error_before, m.float64_error_after = before.error_against_float64, after.error_against_float64
    m.error = after.error
    times, other_times, times_again = session.race(["input", "other", "input"], rounds, seconds)
    m.seconds_before, m.seconds_after = median(times), median(other_times)
    m.speedup, m.speedup_low, m.speedup_high = ratio(times, other_times)
    m.noise = max(abs(bound - 1) for bound in ratio(times, times_again))
    if not session.agrees("other"):
        m.status, m.detail = "wrong", f"the results differ by {after.error:.1e}"
    elif m.report and m.report.fallback:
        m.status, m.detail = "fallback", m.report.fallback
    else:
        m.status, m.detail = "ok", "" if before.finite else "the input's results are not all finite"
