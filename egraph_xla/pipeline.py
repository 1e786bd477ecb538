"""One program through the optimizer."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxlib.mlir import ir

from egraph_xla.costs.drift import asks_for_precision
from egraph_xla.costs.model import CostModel
from egraph_xla.errors import OptimizationError
from egraph_xla.ir.graph import NO_ORIGIN, OPAQUE, STRUCTURAL, Graph
from egraph_xla.ir.types import Array
from egraph_xla.lowering.function import write_module
from egraph_xla.lowering.shields import shielded
from egraph_xla.lowering.workarounds import with_plain_vector_products
from egraph_xla.measuring.communication import best_without_more_communication
from egraph_xla.measuring.tuner import Candidate, tune
from egraph_xla.mlir.locations import Origin, source_line
from egraph_xla.mlir.program import Program
from egraph_xla.readers.function import read_function
from egraph_xla.report import Change, Report
from egraph_xla.search.outcome import Outcome, Variation
from egraph_xla.search.settings import Settings
from egraph_xla.search.supervisor import run_search
from egraph_xla.system.pools import SEARCHERS
from egraph_xla.system.progress import progress_bar, show_step

_WRITING_PER_READING = 1.5  # the time that is kept back from the search to write its result


@dataclass
class Optimized:
    program: Program
    report: Report
    graph: Graph | None = None  # of the input
    outcome: Outcome | None = None


def optimize_program(
    program: Program, settings: Settings, inputs: Sequence[Array] | None = None, strict: bool = False
) -> Optimized:
    """Leaves `program` as it is, and hands it back with the reason if anything goes wrong."""
    started = time.monotonic()
    result = Optimized(program, Report(program.name, settings.numerics, settings.target, warnings=[*program.warnings]))
    SEARCHERS.warm_up()
    try:
        with program.module.context, ir.Location.unknown():
            _optimize(result, settings, inputs, started + settings.time_limit + settings.tune_budget)
    except Exception as error:
        reason = str(error) if isinstance(error, OptimizationError) else f"{type(error).__name__}: {error}"
        reason = reason.removeprefix("WorkerFailure: ")[:1000]
        if strict:
            raise OptimizationError(f"{program.name}: {reason}") from error
        result.program, result.outcome = program, None
        result.report.fallback = result.report.stop_reason = reason
    result.report.seconds = time.monotonic() - started
    return result


def _optimize(result: Optimized, settings: Settings, inputs: Sequence[Array] | None, deadline: float) -> None:
    program, started = result.program, time.monotonic()
    graph, origins = read_function(program.entry, program.module, program.count("partitions") > 1, deadline)
    result.graph = graph
    deadline -= _WRITING_PER_READING * (time.monotonic() - started)

    def search(variation: Variation) -> Candidate:
        with progress_bar(f"optimizing {program.name}") as bar:
            outcome = run_search(graph, settings, variation, deadline, partial(show_step, bar))
        return Candidate(lowered(outcome.graph, graph, origins, program, settings), outcome, variation)

    best = search(Variation())
    if any(scope.partitioned for scope in graph.scopes):
        best = best_without_more_communication(program, best, search, result.report)
    if settings.tune_budget:
        best = tune(program, graph, best, search, settings, inputs, result.report)
    result.program, result.outcome = best.program, best.outcome
    _fill_report(result.report, graph, origins, best.outcome, CostModel(settings.constants))


def lowered(found: Graph, source: Graph, origins: Sequence[Origin], program: Program, settings: Settings) -> Program:
    """`program`, which was read as `source`, with `found` as its body."""
    if settings.target == "cpu" and not asks_for_precision(source):
        found = with_plain_vector_products(found)
    found = found if settings.numerics == "fast" else shielded(found, source, settings.numerics == "exact")
    return replace(program, module=write_module(found, origins, program.entry, program.module, settings.target))


def _count_ops(graph: Graph) -> int:
    return sum(node.op == OPAQUE or node.op not in STRUCTURAL for node in graph.nodes)


def _fill_report(report: Report, graph: Graph, origins: Sequence[Origin], outcome: Outcome, model: CostModel) -> None:
    report.stop_reason, report.rounds, report.egraph_nodes = outcome.stop_reason, outcome.rounds, outcome.egraph_nodes
    report.ops_before, report.ops_after = _count_ops(graph), _count_ops(outcome.graph)
    report.opaque_ops = dict(Counter(node.attrs[1].name for node in graph.nodes if node.op == OPAQUE).most_common())
    report.work_before, report.work_after = outcome.work
    report.predicted_seconds_before, report.predicted_seconds_after = (model.price(work) / 1e9 for work in outcome.work)
    report.rules = outcome.rules
    report.changes = [
        Change(
            report.name if change.origin == NO_ORIGIN else source_line(origins[change.origin], report.name),
            change.summary,
            list(change.rules),
            change.nanoseconds[0] / 1e9,
            change.nanoseconds[1] / 1e9,
            *change.flops,
        )
        for change in outcome.differences
    ]
    report.warnings += [
        f"{r.file}: rule `{r.name}` was left out: {r.detail}" for r in outcome.rules if r.status == "failed"
    ]
    if outcome.stop_reason in ("time limit", "memory limit", "crash"):
        report.warnings.append(
            f"the search ended early ({outcome.stop_reason}); this is the best program found by then"
        )
