"""One program through the optimizer."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from jax.extend.mlir import ir

from egraph_xla.costs.model import CostModel
from egraph_xla.errors import LockError, OptimizationError
from egraph_xla.ir.graph import OPAQUE, STRUCTURAL, WHILE, Graph
from egraph_xla.ir.types import Array
from egraph_xla.locking.entries import Entry
from egraph_xla.locking.pinning import entry_of, pinned, replay
from egraph_xla.locking.subjects import subject_of
from egraph_xla.lowering.native import machine
from egraph_xla.mlir.locations import Origin
from egraph_xla.mlir.program import Program
from egraph_xla.readers.function import read_function
from egraph_xla.report import ChangeReport, Report
from egraph_xla.search.outcome import CUT_SHORT, Difference, Outcome
from egraph_xla.search.settings import Settings
from egraph_xla.search.tried import transforms_for
from egraph_xla.system.garbage import collecting_seldom
from egraph_xla.system.interrupts import interruptible
from egraph_xla.system.pools import SEARCHERS
from egraph_xla.system.progress import progress_bar, show_step
from egraph_xla.transforms.masks import with_masks_as_selects
from egraph_xla.tuning.communication import without_more_communication
from egraph_xla.tuning.decision_cache import remembered
from egraph_xla.tuning.fixed import fixed_origins
from egraph_xla.tuning.job import Job
from egraph_xla.tuning.task import TuningResult, TuningTask
from egraph_xla.tuning.tuner import predicted_saving, tune

_WRITING_PER_READING = 1.5  # the time that is kept back from the search to write its result


@dataclass
class Optimized:
    program: Program
    report: Report
    graph: Graph | None = None  # of the input
    outcome: Outcome | None = None
    is_lasting: bool = False  # whether a later run would have no reason to decide again


@interruptible
def optimize_program(
    program: Program,
    settings: Settings,
    inputs: Sequence[Array] | None = None,
    strict: bool = False,
    is_a_call: bool = False,
    job: Job | None = None,
    entry: Entry | None = None,
) -> Optimized:
    """Leaves `program` as it is, and hands it back with the reason if anything goes wrong.

    `is_a_call` says that the program comes from `jit`, and `job` that it is running meanwhile. An `entry` decides all.
    """
    started = time.monotonic()
    result = Optimized(program, Report(program.name, settings.numerics, settings.target, warnings=[*program.warnings]))
    deadline = started + settings.time_limit + settings.tune_budget
    try:
        if not job:  # which would lose its share of a core to a child that may not be needed
            SEARCHERS.warm_up()
        with program.module.context, ir.Location.unknown(), collecting_seldom():
            _optimize(result, settings, inputs, deadline, is_a_call, job, entry)
    except LockError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, OptimizationError) else f"{type(error).__name__}: {error}"
        reason = reason.removeprefix("WorkerFailure: ")[:1000]
        if strict:
            raise OptimizationError(f"{program.name}: {reason}") from error
        result.program, result.outcome = program, None
        result.report.fallback = result.report.stop_reason = reason
    result.report.seconds = time.monotonic() - started
    return result


def _optimize(
    result: Optimized,
    settings: Settings,
    inputs: Sequence[Array] | None,
    deadline: float,
    is_a_call: bool,
    job: Job | None,
    entry: Entry | None,
) -> None:
    program, report, started = result.program, result.report, time.monotonic()
    graph, origins = _read(program, settings, deadline)
    result.graph = graph
    deadline -= _WRITING_PER_READING * (time.monotonic() - started)
    subject, fixed = subject_of(program, settings), fixed_origins(origins, settings.lines, program.name)
    if _wants_kernels(graph, settings) and (reason := machine.why_unavailable()):
        report.no_kernels, settings = reason, settings._replace(has_kernels=False)

    def decide() -> TuningResult:
        is_remembered = is_a_call or settings.measures
        decided, report.cached = remembered(task, _decide) if is_remembered else (_decide(task), False)
        return decided

    with progress_bar(f"optimizing {program.name}") as bar:
        on_step = partial(show_step, bar)
        task = TuningTask(program, graph, origins, settings, inputs, deadline, on_step, is_a_call, job, fixed)
        if entry:
            decided = replay(task, entry)
        else:
            decided = pinned(task, settings.lock, subject, decide) if settings.lock else decide()
    if job and report.cached:
        job.was_short = True
    result.outcome, result.is_lasting = decided.outcome, decided.lifetime == math.inf and not report.no_kernels
    result.program = program if decided.is_input else task.lowered(decided.outcome.graph)
    report.decided_by, report.tuning = decided.by, decided.log
    report.warnings += decided.warnings
    report.decisions = entry_of(task, subject, decided).to_dict()
    _fill_report(report, task, decided.outcome)


def _read(program: Program, settings: Settings, deadline: float) -> tuple[Graph, list[Origin]]:
    graph, origins = read_function(program, deadline)
    return graph if settings.numerics == "exact" else with_masks_as_selects(graph), origins


def prospects(program: Program, settings: Settings, has_had_a_round: bool) -> float:
    """The share of a call that might be saved."""
    deadline = time.monotonic() + settings.time_limit
    with program.module.context, ir.Location.unknown():
        graph, origins = _read(program, settings, deadline)
        if _wants_kernels(graph, settings) and machine.why_unavailable():
            settings = settings._replace(has_kernels=False)
        fixed = fixed_origins(origins, settings.lines, program.name)
        task = TuningTask(program, graph, origins, settings, None, deadline, fixed=fixed)
        return predicted_saving(task, has_had_a_round)


def _wants_kernels(graph: Graph, settings: Settings) -> bool:
    has_a_loop = any(node.op == OPAQUE and node.attrs[1].name == WHILE for node in graph.nodes)
    return (has_a_loop or settings.measures) and any(own.is_native for own in transforms_for(settings))


def _decide(task: TuningTask) -> TuningResult:
    is_sharded = any(scope.partitioned for scope in task.graph.scopes)
    return without_more_communication(task, tune) if is_sharded else tune(task)


def _count_ops(graph: Graph) -> int:
    inner = sum(_count_ops(node.attrs[0]) - 1 - len(node.type.parts) for node in graph.nodes if node.op == "Kernel")
    return inner + sum(node.op == OPAQUE or node.op not in STRUCTURAL for node in graph.nodes)


def _fill_report(report: Report, task: TuningTask, outcome: Outcome) -> None:
    graph, model = task.graph, CostModel(task.settings.constants)
    report.stop_reason, report.rounds, report.egraph_nodes = outcome.stop_reason, outcome.rounds, outcome.egraph_nodes
    report.ops_before, report.ops_after = _count_ops(graph), _count_ops(outcome.graph)
    report.opaque_ops = dict(Counter(node.attrs[1].name for node in graph.nodes if node.op == OPAQUE).most_common())
    report.work_before, report.work_after = outcome.work
    report.predicted_seconds_before, report.predicted_seconds_after = (model.price(work) / 1e9 for work in outcome.work)
    report.rules = outcome.rules

    def located(difference: Difference) -> ChangeReport:
        return replace(difference.change, source=task.source_of(difference.origin))

    report.changes, report.declined = (list(map(located, own)) for own in (outcome.differences, outcome.declined))
    report.warnings += [
        f"{r.file}: rule `{r.name}` was left out: {r.detail}" for r in outcome.rules if r.status == "failed"
    ]
    if outcome.stop_reason in CUT_SHORT:
        report.warnings.append(
            f"the search ended early ({outcome.stop_reason}); this is the best program found by then"
        )
