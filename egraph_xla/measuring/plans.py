"""Which restructurings to make of the program that the rules have left, and what they make of it."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from egraph_xla.costs.drift import asks_for_precision
from egraph_xla.costs.model import CostModel, total_work
from egraph_xla.errors import Error
from egraph_xla.ir.graph import Graph
from egraph_xla.measuring.subject import Subject
from egraph_xla.report import Change, Verdict
from egraph_xla.restructuring import catalogue
from egraph_xla.restructuring.catalogue import Circumstances, Restructuring, Step
from egraph_xla.restructuring.editor import simplified
from egraph_xla.restructuring.prices import Prices
from egraph_xla.search import caution
from egraph_xla.search.outcome import Choice, Difference, Outcome, Variation
from egraph_xla.search.patches import Patch
from egraph_xla.search.uniformity import with_patches

Plan = frozenset[str]  # the names of restructurings

_LEAST_SHARE = 0.05  # of the predicted time, that one must touch to be worth a race
_LENIENCY_IN_A_RACE = 0.5  # on the saving that makes one sure, where the whole is timed
_MOST_NODES = 20_000
# Rules that were refused for memory have room in a block.
_SEARCHED_AGAIN = ("reduce-pairs-in-blocks", catalogue.SUM_IN_BLOCKS)


class Option(NamedTuple):
    """A restructuring that could join a plan."""

    name: str
    share: float  # of the predicted time, that it touches


class Planner:
    def __init__(self, subject: Subject) -> None:
        self._subject, settings = subject, subject.settings
        self._prices = Prices(settings.constants, settings.target, asks_for_precision(subject.graph))
        self._available = [
            own
            for own in catalogue.selected(settings.disable, settings.enable)
            if (settings.target == "cpu" or not own.needs_a_cpu) and len(subject.graph.nodes) <= _MOST_NODES
        ]
        self._patched: dict[frozenset[Patch], Graph] = {}
        self._steps: dict[tuple[int, str, bool], tuple[Graph, Step | None]] = {}  # the graph keeps its id taken
        self._simple: dict[int, tuple[Graph, Graph]] = {}
        self.is_raced = False
        self.verdicts: dict[str, Verdict] = {}  # of those that had a race of their own

    def _start(self, choice: Choice) -> Graph:
        if (key := frozenset(choice.kept)) not in self._patched:
            self._patched[key] = with_patches(self._subject.graph, choice.kept, self._subject.settings)
        return self._patched[key]

    def _simplified(self, graph: Graph) -> Graph:
        if id(graph) not in self._simple:
            self._simple[id(graph)] = graph, simplified(graph)
        return self._simple[id(graph)][1]

    def _step(self, restructuring: Restructuring, graph: Graph) -> Step | None:
        if (key := (id(graph), restructuring.name, self.is_raced)) not in self._steps:
            given = Circumstances(self._prices, self._subject.settings.numerics, self.is_raced, self._subject.graph)
            step = catalogue.applied(restructuring, self._simplified(graph), given)
            if step and restructuring.name in _SEARCHED_AGAIN:
                step = step._replace(graph=self._searched(step.graph))
            self._steps[key] = graph, step
        return self._steps[key][1]

    def _searched(self, graph: Graph) -> Graph:
        with contextlib.suppress(Error):
            proposal = replace(self._subject, graph=graph).propose(Variation())
            choice = caution.cautious_choice(graph, proposal, CostModel(self._subject.settings.constants))
            return with_patches(graph, choice.kept, self._subject.settings)
        return graph

    def _walk(self, choice: Choice, plan: Plan) -> tuple[Graph, dict[Restructuring, Step]]:
        graph, steps = self._start(choice), {}
        for own in self._available:
            if own.name in plan and (step := self._step(own, graph)):
                graph, steps[own] = step.graph, step
        return graph, steps

    def graph(self, choice: Choice, plan: Plan) -> Graph:
        return self._walk(choice, plan)[0]

    def _added(self, choice: Choice, plan: Plan, restructuring: Restructuring) -> Step | None:
        earlier = plan & {own.name for own in self._available[: self._available.index(restructuring)]}
        return self._step(restructuring, self.graph(choice, earlier))

    def sure(self, choice: Choice) -> Plan:
        """Those that need no race of their own. Their prices are a CPU's, so elsewhere the whole must race."""
        plan, leniency = Plan(), _LENIENCY_IN_A_RACE if self.is_raced else 1.0
        for own in self._available if self.is_raced or self._subject.settings.target == "cpu" else ():
            if own.sure_saving is not None and (step := self._added(choice, plan, own)):
                plan |= {own.name} if step.saving >= own.sure_saving * leniency else set()
        return plan

    def making_room_for(self, name: str, choice: Choice) -> Choice | None:
        """`choice` without the rewrites in the way of a restructuring. None if it has too little to work on anyway."""
        plain = choice.without(choice.rewrites, "no clear gain")
        step = next((self._added(plain, Plan(), own) for own in self._available if own.name == name), None)
        if not step or step.share < _LEAST_SHARE:
            return None
        nodes = self._subject.graph.nodes
        inside = [
            patch for patch in choice.rewrites if any(nodes[old].origin in step.origins for old in patch.replaces)
        ]
        return choice.without(inside, "no clear gain")

    def could_change(self, choice: Choice) -> bool:
        """Whether a race would have anything to decide on."""
        was_raced, self.is_raced = self.is_raced, True
        options = self.options(choice, Plan())
        self.is_raced = was_raced
        return bool(options)

    def options(self, choice: Choice, plan: Plan) -> list[Option]:
        """Those that have had no race, the likeliest to matter first."""
        untried = [own for own in self._available if own.name not in plan and own.name not in self.verdicts]
        steps = {own: step for own in untried if (step := self._added(choice, plan, own))}
        shares = {own.name: step.saving if (own.sure_saving or 0) > 0 else step.share for own, step in steps.items()}
        options = [Option(name, share) for name, share in shares.items() if share >= _LEAST_SHARE]
        return sorted(options, key=lambda option: -option.share)

    def reported(self, outcome: Outcome, choice: Choice, plan: Plan) -> Outcome:
        """`outcome`, which is that of `choice` alone, with the plan carried out."""
        source, (graph, steps) = self._subject.graph, self._walk(choice, plan)
        refused = [own for own in self._available if own.name in self.verdicts and own.name not in plan]
        unmade = {own: step for own in refused if (step := self._added(choice, plan, own))}
        declined = [*outcome.declined, *(self._difference(own, step, source, None) for own, step in unmade.items())]
        if graph == outcome.graph:
            return outcome._replace(declined=declined)
        differences = [self._difference(own, step, source, graph) for own, step in steps.items()]
        places = _places_by_origin(graph)
        for own in outcome.differences:
            origins = {outcome.graph.nodes[index].origin for index in own.added}
            differences.append(own._replace(added=_nodes_from(places, origins)))
        differences.sort(key=lambda own: own.change.seconds_after - own.change.seconds_before)
        work = outcome.work[0], total_work(graph)
        return outcome._replace(graph=graph, differences=differences, declined=declined, work=work)

    def _difference(self, restructuring: Restructuring, step: Step, source: Graph, result: Graph | None) -> Difference:
        verdict = self.verdicts.get(restructuring.name, "predicted")
        before, after = (nanoseconds / 1e9 for nanoseconds in step.nanoseconds)
        change = Change("", restructuring.summary, [restructuring.name], before, after, 0.0, 0.0, verdict)
        added = _nodes_from(_places_by_origin(result), step.origins) if result else ()
        return Difference(_nodes_from(_places_by_origin(source), step.origins), added, step.origin, change)


def _places_by_origin(graph: Graph) -> dict[int, list[int]]:
    places: dict[int, list[int]] = {}
    for index, node in enumerate(graph.nodes):
        if node.args:
            places.setdefault(node.origin, []).append(index)
    return places


def _nodes_from(places: dict[int, list[int]], origins: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(index for origin in origins for index in places.get(origin, ())))
