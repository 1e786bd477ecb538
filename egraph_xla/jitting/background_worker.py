"""What the background child runs: it judges a hot program's prospects, or optimizes and compiles it."""

import contextlib
import time
from collections.abc import Sequence

from jax.extend.mlir import ir

from egraph_xla.ir.types import Array
from egraph_xla.jitting import executables, nested
from egraph_xla.jitting.rounds import Improvement, Parcel
from egraph_xla.lowering.formats import bytecode
from egraph_xla.lowering.native import calls
from egraph_xla.lowering.runtime import device_for
from egraph_xla.mlir import dispatch, xla
from egraph_xla.mlir.program import KEPT_APART, Program
from egraph_xla.mlir.symbols import symbols_of
from egraph_xla.pipeline import optimize_program, prospects
from egraph_xla.report import measured_speedup, undone
from egraph_xla.tuning import policy
from egraph_xla.tuning.job import Job


def _program(parcel: Parcel) -> Program:
    module = ir.Module.parse(parcel.module, xla.make_context())
    calls.remember(parcel.kernels)
    for name in parcel.kept_apart:
        symbols_of(module)[name].attributes[KEPT_APART] = ir.UnitAttr.get(module.context)
    return Program(parcel.name, module, closed_over=parcel.closed_over)


def predicted_saving(parcel: Parcel, has_had_a_round: bool) -> float:
    return prospects(_program(parcel), parcel.settings, has_had_a_round)


def improve(parcel: Parcel, inputs: Sequence[Array] | None, job: Job, options: object) -> Improvement:
    started = time.monotonic()
    optimized = optimize_program(_program(parcel), parcel.settings, inputs, is_a_call=True, job=job)
    report, module, executable = optimized.report, None, None
    if report.changes and (measured_speedup(report) or policy.LEAST_GAIN) >= policy.LEAST_GAIN:
        nested.reopened(optimized.program.module)
        finished = executables.with_kernels(optimized.program.module)
        with contextlib.suppress(Exception):  # only the job's process knows the custom calls that it registered
            executable = dispatch.compile_elsewhere(finished, options, device_for(report.target))
        module = None if executable else bytecode(optimized.program)
    else:
        report = undone(report)
    report.seconds = time.monotonic() - started
    return Improvement(
        report, executable, module, calls.kernels_in(optimized.program.module), job.was_short, optimized.is_lasting
    )
