"""A program timed against its optimized form."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from egraph_xla.errors import Error
from egraph_xla.measuring.device import Device, describe
from egraph_xla.measuring.session import Session, runnable_text
from egraph_xla.measuring.timing import ratio
from egraph_xla.measuring.versions import versions
from egraph_xla.mlir.program import Program
from egraph_xla.pipeline import optimize_program
from egraph_xla.readers.arguments import check_arguments
from egraph_xla.readers.program import Source, load
from egraph_xla.report import Report
from egraph_xla.search.settings import PathLike, make_settings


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


def bench(
    source: Source,
    *,
    inputs: PathLike | Sequence[Any] | None = None,
    against: Source | None = None,
    rounds: int = 15,
    seconds: float = 2.0,
    float64: bool = True,
    **options: Any,
) -> Measurement:
    """Times `source` against its optimized form, or against the program `against`, for about `seconds`.

    `options` are those of `optimize`. Bad input raises; a program that cannot be run gives the status "failed".
    """
    if rounds < 1 or not seconds > 0:
        raise ValueError("rounds and seconds must be positive")
    settings, program = make_settings(**options), load(source)
    arguments = check_arguments(program, inputs)
    measurement = Measurement(program.name, versions=versions())
    if against is None:
        optimized = optimize_program(program, settings, arguments)
        other, measurement.report = optimized.program, optimized.report
        measurement.optimize_seconds = optimized.report.seconds
    else:
        other = load(against)
    try:
        measurement.device = describe(settings.target)
        with Device(settings.target, settings.memory_limit) as device:
            session = Session(program, device, arguments, settings.time_limit)
            _measure(measurement, session, other, rounds, seconds, float64)
    except Error as error:
        measurement.status, measurement.detail = "failed", f"cannot be run: {str(error)[:500]}"
    return measurement


def _measure(m: Measurement, session: Session, other: Program, rounds: int, seconds: float, float64: bool) -> None:
    if float64:
        session.compute_in_float64()
    session.add("other", runnable_text(other))
    m.compile_seconds_before, m.peak_bytes_before, _ = session.compile("input")
    m.compile_seconds_after, m.peak_bytes_after, _ = session.compile("other")
    before, after = session.check("input"), session.check("other")
    m.float64_error_before, (m.error, m.float64_error_after, _) = before.error_against_float64, after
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
