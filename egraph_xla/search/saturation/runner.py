"""The schedule's rounds of matching and applying, bounded by counts so that a run can be repeated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import Graph
from egraph_xla.language.rules import Rule
from egraph_xla.language.schedule import Phase, schedule
from egraph_xla.search.rule_records import RuleRecord
from egraph_xla.search.saturation.applier import Applier, Limits, Observer
from egraph_xla.search.saturation.egraph import EGraph
from egraph_xla.search.saturation.engine import Engine, Match, engine_for

# A fact or a slice moves one op in each round, so a deep program needs many rounds that add little. Those are quick.
_SHARE_OF_A_QUIET_ROUND, _GROWTH_IN_A_FULL_ROUND = 1 / 16, 0.02


@dataclass
class Saturation:
    egraph: EGraph
    records: dict[Rule, RuleRecord]
    rounds: int = 0
    stop_reason: str = "saturated"


def saturate(
    graph: Graph,
    rules: Sequence[Rule],
    limits: Limits,
    model: CostModel | None = None,
    on_round: Callable[[int], None] = lambda _: None,
    on_claim: Observer | None = None,
) -> Saturation:
    """Without a cost model, no rewrite is left out for its cost."""
    rules = sorted(rules, key=lambda rule: (not rule.is_forced, not rule.subsumes))
    with engine_for(rules) as engine:
        egraph = EGraph(graph, engine)
        applier = Applier(egraph, rules, limits, model, on_claim)
        result = Saturation(egraph, applier.records)
        searching = [phase for phase in schedule().phases if not phase.is_final]
        for phase in searching:
            _search(engine, applier, result, phase, limits.rounds, phase is searching[-1], on_round)
        _finish(engine, applier, rules)
        egraph.engine = None
        for rule, seconds in zip(rules, engine.seconds, strict=True):
            result.records[rule].seconds += seconds
    if applier.ran_out_of_time:
        result.stop_reason = "time limit"
    elif result.stop_reason == "saturated" and any(record.limited for record in result.records.values()):
        result.stop_reason = "node limit" if len(egraph.nodes) > limits.nodes else "rule limit"
    return result


def _matches(engine: Engine, egraph: EGraph, phase: Phase) -> list[Match]:
    merges, matches = engine.search(phase.rulesets)
    for pair in merges:
        egraph.merge(*pair)
    return matches


def _search(
    engine: Engine,
    applier: Applier,
    result: Saturation,
    phase: Phase,
    most_rounds: float,
    is_last: bool,
    on_round: Callable[[int], None],
) -> None:
    """What a phase leaves undone is for the next. Only the last can be cut short."""
    rounds = 0.0
    while True:
        on_round(int(rounds))
        reason = "round limit" if rounds >= min(most_rounds, phase.rounds) else applier.exhausted()
        if reason and not is_last:
            return
        matches = _matches(engine, result.egraph, phase)
        if not matches:
            return
        if reason:
            result.stop_reason = reason
            for record in applier.still_growing:
                record.limited = True
            return
        nodes = len(result.egraph.nodes)
        applier.apply_all(matches, phase)
        result.rounds += 1
        growth = (len(result.egraph.nodes) - nodes) / max(1, nodes)
        rounds += min(1, max(_SHARE_OF_A_QUIET_ROUND, growth / _GROWTH_IN_A_FULL_ROUND))


def _finish(engine: Engine, applier: Applier, rules: Sequence[Rule]) -> None:
    rounds = [phase for phase in schedule().phases if phase.is_final for _ in range(phase.rounds)]
    settled = None
    for number, phase in enumerate(rounds, 1):
        matches = [] if phase is settled else _matches(engine, applier.egraph, phase)
        settled = None if matches else phase
        still_to_run = {ruleset for later in rounds[number:] for ruleset in later.rulesets}
        engine.only_for(rule for rule in rules if rule.ruleset in still_to_run)
        applier.apply_all(matches, phase)
