"""What the search proposes, and what is made of it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from egraph_xla.costs.model import total_work
from egraph_xla.ir.graph import Graph
from egraph_xla.report import Change, RuleReport, Verdict
from egraph_xla.search.patches import Decision, Overlay, Patch

CUT_SHORT = ("time limit", "memory limit", "crash")  # reasons to stop that another run may not meet


class Variation(NamedTuple):
    """A way to extract something other than the model's first choice."""

    premium: float | None = None
    constants: tuple[tuple[str, float], ...] = ()
    banned: frozenset[Decision] = frozenset()
    may_communicate: bool = False  # whether rewrites of sharded values may move data between devices
    serial: int = 0  # keeps the new nodes of one proposal apart from those of another


class Proposal(NamedTuple):
    patches: list[Patch]  # the largest predicted saving first
    rules: list[RuleReport]  # none is "used" yet
    stop_reason: str
    rounds: int
    egraph_nodes: int
    extraction_seconds: float  # about what another proposal would take


class Ruling(NamedTuple):
    verdict: Verdict
    speedup: float | None = None  # of a cut-out


class Choice(NamedTuple):
    kept: dict[Patch, Ruling]
    declined: dict[Patch, Ruling]

    def without(self, patches: Iterable[Patch], verdict: Verdict) -> "Choice":
        dropped = {patch: Ruling(verdict) for patch in patches}
        return Choice({p: ruling for p, ruling in self.kept.items() if p not in dropped}, self.declined | dropped)

    @property
    def rewrites(self) -> list[Patch]:
        """The kept patches that are more than plain."""
        return [patch for patch in self.kept if not patch.is_plain]


class Difference(NamedTuple):
    removed: tuple[int, ...]  # nodes of the input
    added: tuple[int, ...]  # nodes of the output
    origin: int
    change: Change  # without its source line, which may move while the program stays the same


class Outcome(NamedTuple):
    graph: Graph
    differences: list[Difference]
    declined: list[Difference]
    rules: list[RuleReport]
    stop_reason: str
    rounds: int
    egraph_nodes: int
    work: tuple[dict[str, float], dict[str, float]]


def outcome_of(source: Graph, proposal: Proposal, choice: Choice) -> Outcome:
    graph, places = Overlay(source, choice.kept).built()

    def differences(rulings: dict[Patch, Ruling]) -> list[Difference]:
        found = []
        for patch in sorted(rulings, key=lambda patch: patch.nanoseconds[1] - patch.nanoseconds[0]):
            before, after = (nanoseconds / 1e9 for nanoseconds in patch.nanoseconds)
            change = Change("", patch.summary, list(patch.rules), before, after, *patch.flops, *rulings[patch])
            added = tuple(places[number] for number in patch.nodes if number in places)
            found += [Difference(patch.removed, added, patch.origin, change)] if patch.rules else []
        return found

    statuses: dict[str, str] = {rule: r.verdict for patch, r in choice.declined.items() for rule in patch.rules}
    statuses |= {rule: "used" for patch in choice.kept for rule in patch.rules}
    rules = [
        rule
        if rule.status in ("failed", "stopped by a limit")
        else replace(rule, status=statuses.get(rule.name, rule.status))
        for rule in proposal.rules
    ]
    return Outcome(
        graph,
        differences(choice.kept),
        differences(choice.declined),
        rules,
        proposal.stop_reason,
        proposal.rounds,
        proposal.egraph_nodes,
        (total_work(source), total_work(graph)),
    )
