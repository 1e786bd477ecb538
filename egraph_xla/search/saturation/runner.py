"""Rounds of matching and applying, bounded by counts so that a run can be repeated."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import Graph
from egraph_xla.language.rules import Rule
from egraph_xla.search.saturation.applier import Applier, Limits, Observer, RuleRecord
from egraph_xla.search.saturation.egraph import EGraph
from egraph_xla.search.saturation.engine import Engine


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
    rules = sorted(rules, key=lambda rule: not rule.subsumes)
    with closing(Engine(rules)) as engine:
        egraph = EGraph(graph, engine)
        applier = Applier(egraph, rules, limits, model, on_claim)
        result = Saturation(egraph, applier.records)
        while True:
            merges, matches = engine.search()
            for pair in merges:
                egraph.merge(*pair)
            if not matches:
                break
            reason = "round limit" if result.rounds == limits.rounds else applier.exhausted()
            if reason:
                result.stop_reason = reason
                for record in applier.still_growing:
                    record.limited = True
                break
            applier.apply_all(matches)
            result.rounds += 1
            on_round(result.rounds)
        _, matches = engine.search(late=True)
        egraph.engine = None
        applier.apply_all(matches)
        for rule, seconds in zip(rules, engine.seconds, strict=True):
            result.records[rule].seconds += seconds
    if applier.ran_out_of_time:
        result.stop_reason = "time limit"
    elif result.stop_reason == "saturated" and any(record.limited for record in result.records.values()):
        result.stop_reason = "node limit" if len(egraph.nodes) > limits.nodes else "rule limit"
    return result
