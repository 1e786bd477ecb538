"""From a graph to patches that should speed it up: saturation, then extraction. The worker process runs this."""

import gc
import math
import time
from typing import NamedTuple

from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import Graph
from egraph_xla.language.library import short_path
from egraph_xla.language.rules import Rule
from egraph_xla.report import RuleReport
from egraph_xla.search.extraction.changes import patches_of
from egraph_xla.search.extraction.extract import extract
from egraph_xla.search.extraction.problem import Preferences
from egraph_xla.search.nearest import nearest_term
from egraph_xla.search.outcome import Proposal, Variation
from egraph_xla.search.saturation.applier import Limits, RuleRecord
from egraph_xla.search.saturation.runner import Saturation, saturate
from egraph_xla.search.settings import Settings
from egraph_xla.system.limits import part_way
from egraph_xla.system.worker import send_progress

# Shares of the time. Extraction takes longer than saturation did, and is of no use unless it ends.
_ROUNDS_SHARE, _SATURATION_SHARE = 0.25, 0.35


class _Saturated(NamedTuple):
    graph: Graph
    settings: Settings
    saturation: Saturation


_kept_for_variations: list[_Saturated] = []


def search(
    graph: Graph, settings: Settings, variation: Variation, deadline: float = math.inf, rounds: int | None = None
) -> Proposal:
    # The e-graph is millions of long-lived objects and no garbage, so collecting meanwhile only costs time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        saturation = _saturate(graph, settings, deadline, rounds)
        send_progress("extracting")
        return _extract(saturation, settings, variation, deadline)
    finally:
        if collecting:
            gc.enable()


def _saturate(graph: Graph, settings: Settings, deadline: float, rounds: int | None) -> Saturation:
    if _kept_for_variations and _kept_for_variations[0][:2] == (graph, settings):
        return _kept_for_variations[0].saturation
    limits = Limits.for_graph(graph)._replace(
        deadline=part_way(deadline, _ROUNDS_SHARE), final_deadline=part_way(deadline, _SATURATION_SHARE)
    )
    limits = limits if rounds is None else limits._replace(rounds=rounds)
    saturation = saturate(graph, settings.rules(), limits, CostModel(settings.constants), send_progress)
    _kept_for_variations[:] = [_Saturated(graph, settings, saturation)] if settings.measures else []
    return saturation


def _extract(saturation: Saturation, settings: Settings, variation: Variation, deadline: float) -> Proposal:
    egraph, started = saturation.egraph, time.monotonic()
    model = CostModel(settings.constants | dict(variation.constants))
    preferences = Preferences(
        premium=variation.premium or Preferences().premium,
        banned=variation.banned,
        may_communicate=variation.may_communicate,
        numerics=settings.numerics,
        target=settings.target,
    )
    found, too_large, hurried = extract(egraph, model, preferences, deadline)
    return Proposal(
        patches=patches_of(egraph, found, CostModel(settings.constants), variation.serial) if found else [],
        rules=[
            _rule_report(rule, own, rule.name in too_large, egraph.graph) for rule, own in saturation.records.items()
        ],
        stop_reason="time limit" if hurried else saturation.stop_reason,
        rounds=saturation.rounds,
        egraph_nodes=len(egraph.nodes),
        extraction_seconds=time.monotonic() - started,
    )


def _rule_report(rule: Rule, record: RuleRecord, too_large: bool, graph: Graph) -> RuleReport:
    matches = record.applied + record.too_costly
    statuses = {
        "failed": record.fault,
        "stopped by a limit": record.limited,
        "refused for memory": too_large,
        "lost on cost": matches,
        "not worth it": record.unworthy,
    }
    status = next((status for status, holds in statuses.items() if holds), "never matched")
    refusals = [f":worth {condition} refused {count}" for condition, count in record.unworthy.most_common(3)]
    refusals += [f"{guard} refused {count}" for guard, count in record.failed_guards.most_common(3 - len(refusals))]
    if rule.layer and status == "never matched" and not refusals:
        refusals = [nearest_term(rule, graph)]
    where = f"{short_path(rule.path)}:{rule.source.line}"
    return RuleReport(rule.name, where, status, matches, record.seconds, record.fault or "; ".join(refusals))
