"""What was changed and what was not, in the report's words."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from egraph_xla.costs.model import total_work
from egraph_xla.ir.graph import Graph
from egraph_xla.report import ChangeReport, RuleReport
from egraph_xla.search.outcome import Difference, Outcome, Proposal
from egraph_xla.search.patches import Overlay, Patch
from egraph_xla.transforms.transform import Part, Transform
from egraph_xla.tuning.change import Change, Config, Status, patches_of
from egraph_xla.tuning.replay import record_of
from egraph_xla.tuning.space import Space
from egraph_xla.tuning.task import TuningResult

_NOT_SEARCHED = Proposal([], [], "not searched", 0, 0, 0.0, {})


def result_of(space: Space, config: Config, is_input: bool) -> TuningResult:
    return TuningResult(_outcome_of(space, config), record_of(space, config, is_input))


def _outcome_of(space: Space, config: Config) -> Outcome:
    source, proposal = space.task.graph, next(iter(space.proposals), _NOT_SEARCHED)
    (graph, steps), (patched, places) = (
        space.walk(config, space.transforms),
        Overlay(source, patches_of(config)).built(),
    )
    old, new = _places_by_origin(source), _places_by_origin(graph)

    def added_by(patch: Patch) -> tuple[int, ...]:
        own = tuple(places[number] for number in patch.nodes if number in places)
        return own if graph == patched else _nodes_from(new, {patched.nodes[index].origin for index in own})

    made = [_of_patch(patch, own.support, added_by(patch)) for patch, own in patches_of(config).items() if patch.rules]
    supports = {(own.parameters, own.site): own.support for own in config}
    for transform, step in steps.items():
        made += [_of_part(transform, part, supports[transform, site], old, new) for site, part in step.parts.items()]
    declined = [found for own in space.changes if own not in config and (found := _declined(space, own, old))]
    for differences in (made, declined):
        differences.sort(key=lambda own: own.change.seconds_after - own.change.seconds_before)
    later = {own.name: own for transform in space.transforms if (own := transform.rule_report())}
    rules, work = (
        _with_statuses([later.get(own.name, own) for own in proposal.rules], made, declined),
        (total_work(source), total_work(graph)),
    )
    made, declined = ([own for own in differences if own.matters] for differences in (made, declined))
    return Outcome(graph, made, declined, rules, proposal.stop_reason, proposal.rounds, proposal.egraph_nodes, work)


def matters(patch: Patch) -> bool:
    """One that only tidies up, and saves nothing, is not worth a line. A user will want to see those of their rules."""
    is_idle = patch.is_plain and patch.nanoseconds[0] <= patch.nanoseconds[1] and patch.flops[0] <= patch.flops[1]
    return bool(patch.rules) and (not is_idle or patch.is_forced or bool(patch.foreign_rules))


def _declined(space: Space, change: Change, old: Mapping[int, list[int]]) -> Difference | None:
    if not change.refusal:
        return None
    if isinstance(change.parameters, Transform):
        return _of_part(change.parameters, space.parts[change], change.refusal, old, {})
    return _of_patch(change.parameters, change.refusal, ()) if change.parameters.rules else None


def _of_patch(patch: Patch, status: Status, added: tuple[int, ...]) -> Difference:
    before, after = (nanoseconds / 1e9 for nanoseconds in patch.nanoseconds)
    report = ChangeReport("", patch.summary, list(patch.rules), before, after, *patch.flops, *status)
    return Difference(patch.removed, added, patch.origin, report, matters(patch))


def _of_part(
    transform: Transform, part: Part, status: Status, old: Mapping[int, list[int]], new: Mapping[int, list[int]]
) -> Difference:
    before, after = (nanoseconds / 1e9 for nanoseconds in part.nanoseconds)
    report = ChangeReport("", transform.summary, [transform.name], before, after, 0.0, 0.0, *status)
    return Difference(_nodes_from(old, part.origins), _nodes_from(new, part.origins), part.origin, report)


def _with_statuses(rules: list[RuleReport], made: list[Difference], declined: list[Difference]) -> list[RuleReport]:
    statuses: dict[str, str] = {name: own.change.verdict or "" for own in declined for name in own.change.rules}
    statuses |= {name: "used" for own in made for name in own.change.rules}
    statuses |= {rule.name: rule.status for rule in rules if rule.status in ("failed", "stopped by a limit")}
    return [replace(rule, status=statuses.get(rule.name, rule.status)) for rule in rules]


def _places_by_origin(graph: Graph) -> dict[int, list[int]]:
    places = defaultdict(list)
    for index, node in enumerate(graph.nodes):
        if node.args:
            places[node.origin].append(index)
    return places


def _nodes_from(places: Mapping[int, list[int]], origins: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(index for origin in origins for index in places.get(origin, ())))
