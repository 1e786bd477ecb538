"""From a graph to patches that should speed it up: saturation, then extraction. The worker process runs this."""

import gc
import math
import time
from typing import NamedTuple

from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import Graph
from egraph_xla.language import library
from egraph_xla.search.extraction.changes import patches_of
from egraph_xla.search.extraction.extract import extract
from egraph_xla.search.extraction.problem import Preferences
from egraph_xla.search.outcome import CUT_SHORT, Proposal, Variation
from egraph_xla.search.patches import CycleError, Patch, apply_patches
from egraph_xla.search.repeats import Part, copied_patches, repeated_parts
from egraph_xla.search.rule_records import rule_report, summed
from egraph_xla.search.saturation.applier import Limits
from egraph_xla.search.saturation.runner import Saturation, saturate
from egraph_xla.search.settings import Settings
from egraph_xla.search.uniformity import usable
from egraph_xla.system.limits import part_way
from egraph_xla.system.worker import send_progress

# Shares of the time. Extraction takes longer than saturation did, and is of no use unless it ends.
_ROUNDS_SHARE, _SATURATION_SHARE = 0.25, 0.35


class _Saturated(NamedTuple):
    graph: Graph
    settings: Settings
    parts: list[Part]  # none if the graph was searched as a whole
    saturations: list[Saturation]


_kept_for_variations: list[_Saturated] = []


def prepare() -> None:
    """A worker does this while its first program is being read."""
    library.all_rules()


def search(
    graph: Graph, settings: Settings, variation: Variation, deadline: float = math.inf, rounds: int | None = None
) -> Proposal:
    # The e-graph is millions of long-lived objects and no garbage, so collecting meanwhile only costs time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        saturated = _saturate(graph, settings, deadline, rounds)
        send_progress("extracting")
        return _extract(saturated, variation, deadline)
    finally:
        if collecting:
            gc.enable()


def _saturate(graph: Graph, settings: Settings, deadline: float, rounds: int | None) -> _Saturated:
    if _kept_for_variations and _kept_for_variations[0][:2] == (graph, settings):
        return _kept_for_variations[0]
    parts, saturations = repeated_parts(graph), []
    rules = usable(settings.rules(), graph)
    last_round, end = part_way(deadline, _ROUNDS_SHARE), part_way(deadline, _SATURATION_SHARE)
    for own in [part.graph for part in parts] or [graph]:
        limits = Limits.for_graph(own)._replace(deadline=last_round, final_deadline=end)
        limits = limits if rounds is None else limits._replace(rounds=rounds)
        saturations.append(saturate(own, rules, limits, CostModel(settings.constants), send_progress))
    saturated = _Saturated(graph, settings, parts, saturations)
    _kept_for_variations[:] = [saturated] if settings.measures else []
    return saturated


def _extract(saturated: _Saturated, variation: Variation, deadline: float) -> Proposal:
    (graph, settings, parts, saturations), started = saturated, time.monotonic()
    model = CostModel(settings.constants | dict(variation.constants))
    preferences = Preferences(
        premium=variation.premium or Preferences().premium,
        banned=frozenset(variation.banned),
        wanted=variation.wanted,
        may_communicate=variation.may_communicate,
        numerics=settings.numerics,
        target=settings.target,
    )
    extracted = [extract(own.egraph, model, preferences, deadline) for own in saturations]
    patches = [
        patches_of(own.egraph, found.extraction, CostModel(settings.constants), variation.serial)
        if found.extraction
        else []
        for own, found in zip(saturations, extracted, strict=True)
    ]
    too_large = set[str]().union(*(found.too_large for found in extracted))
    reasons = ["time limit" for found in extracted if found.hurried] + [own.stop_reason for own in saturations]
    return Proposal(
        patches=_for_the_whole(saturated, patches, variation.serial) if parts else patches[0],
        rules=[
            rule_report(rule, summed([own.records[rule] for own in saturations]), graph, rule.name in too_large)
            for rule in saturations[0].records
        ],
        stop_reason=min(reasons, key=lambda reason: (reason not in CUT_SHORT, reason == "saturated")),
        rounds=max(own.rounds for own in saturations),
        egraph_nodes=sum(len(own.egraph.nodes) for own in saturations),
        extraction_seconds=time.monotonic() - started,
        to_try={
            r.name: r.prior for own in saturations for r, record in own.records.items() if r.is_tried and record.applied
        },
    )


def _for_the_whole(saturated: _Saturated, own: list[list[Patch]], serial: int) -> list[Patch]:
    """A rule with `:group` joins ops that are independent within a part, but one may need the other by way of a cut."""
    patches = copied_patches(saturated.graph, list(zip(saturated.parts, own, strict=True)), serial)
    joining = {rule.name for rule in saturated.saturations[0].records if rule.group is not None}
    apart = [patch for patch in patches if joining.isdisjoint(patch.rules)]
    try:
        if len(apart) < len(patches):
            apply_patches(saturated.graph, patches)
    except CycleError:
        return apart
    return patches
