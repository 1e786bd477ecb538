"""What happens to each match: its guards run, and its claims enter the e-graph, within the limits."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import Graph
from egraph_xla.language.expressions import Bindings
from egraph_xla.language.rules import Guard, Rule
from egraph_xla.language.schedule import Phase
from egraph_xla.language.terms import Reject, Term
from egraph_xla.search.rule_records import RuleRecord, fault_of
from egraph_xla.search.saturation.claims import Claim, claims_of
from egraph_xla.search.saturation.egraph import EGraph, ENode, Fact, Row
from egraph_xla.search.saturation.engine import Match
from egraph_xla.search.saturation.pruning import Pruner
from egraph_xla.search.saturation.slicing import SliceTravel

_LARGEST_GROUP = 64


class Limits(NamedTuple):
    rounds: float  # of each phase, if fewer than the schedule's
    nodes: int
    nodes_per_rule: int
    deadline: float = math.inf
    final_deadline: float = math.inf

    @staticmethod
    def for_graph(graph: Graph) -> "Limits":
        """In proportion to the program, so that its last layers get as much as its first."""
        return Limits(math.inf, nodes=8000 + 12 * len(graph.nodes), nodes_per_rule=2000 + 3 * len(graph.nodes))


Observer = Callable[[Claim, tuple[ENode, ...], EGraph], None]  # also given the nodes that matched


class Applier:
    def __init__(
        self,
        egraph: EGraph,
        rules: Sequence[Rule],
        limits: Limits,
        model: CostModel | None,
        on_claim: Observer | None,
    ) -> None:
        self.egraph, self.records = egraph, {rule: RuleRecord() for rule in rules}
        self._rules, self._limits, self._on_claim = rules, limits, on_claim
        self._pruner = Pruner(egraph, model) if model else None
        self._travel = SliceTravel(egraph.graph) if model else None
        self.still_growing: list[RuleRecord] = []
        self.ran_out_of_time = False
        self._current: ENode | None = None
        self._seen: set[Match] = set()
        self._fan_outs: Counter[tuple[Rule, ENode]] = Counter()

    def exhausted(self, is_final: bool = False) -> str:
        if time.monotonic() > (self._limits.final_deadline if is_final else self._limits.deadline):
            self.ran_out_of_time = True
            return "time limit"
        return "node limit" if not is_final and len(self.egraph.nodes) > self._limits.nodes else ""

    def apply_all(self, matches: Iterable[Match], phase: Phase) -> None:
        self.still_growing = []
        for number, own in groupby(matches, itemgetter(0)):
            rule, started = self._rules[number], time.perf_counter()
            record = self.records[rule]
            added = record.added
            try:
                self._apply_rule(rule, record, [match for match in own if match not in self._seen], phase)
            except Exception as error:  # the rule's fault, so the rest of the run goes on without it
                record.fault_at = self._current
                record.fault = fault_of(error)
            record.seconds += time.perf_counter() - started
            self.still_growing += [record] * (record.added > added)

    def _apply_rule(self, rule: Rule, record: RuleRecord, matches: list[Match], phase: Phase) -> None:
        self._seen.update(matches)
        # The final phases run only a few rounds, on forms of many nodes.
        budget = self._limits.nodes_per_rule * (20 if phase.is_final else 1)
        rationed = self._pruner if rule.expands else None
        if rationed:
            matches = rationed.most_promising_first(matches, written_only=rule.group is not None)
        groups: dict[Any, list[tuple[Bindings, tuple[ENode, ...]]]] = defaultdict(list)
        for match in () if record.fault else matches:
            rows = [self.egraph.rows[number] for number in match[1:]]
            causes = tuple([row.node for row in rows])
            if self._is_spent(causes, rule) or (rationed and not rationed.may_expand(rule, causes[0])):
                continue
            if self._travel and not (rule.layer or phase.is_final) and self._travel.is_too_far(causes):
                continue
            if record.added > budget or record.matches > 20 * budget or self.exhausted(phase.is_final):
                record.limited = True
                break
            record.matches += 1
            self._current = causes[0]
            bindings = self._bind(rule, rows)
            if not _hold(rule.guards, bindings, record.failed_guards):
                continue
            if rule.worth and not _hold(rule.worth, dict(bindings), record.unworthy):
                continue
            if rationed:
                rationed.note_expansion(rule, causes[0])
            if rule.group is None:
                self._act(rule, record, bindings, causes)
            else:
                # Classes of equal depth cannot depend on each other.
                depth = self.egraph.depths[self.egraph.find(causes[0].eclass)]
                groups[depth, *(bindings[name] for name in rule.group)].append((bindings, causes))
        for members in groups.values():
            for start in range(0, len(members) - 1, _LARGEST_GROUP):
                self._act_together(rule, record, members[start : start + _LARGEST_GROUP])

    def _is_spent(self, nodes: Iterable[ENode], rule: Rule) -> bool:
        """A node that is its own operand, such as x * 1 once it is known to be x, offers nothing new."""
        find = self.egraph.find
        return any(
            n.subsumed_up_to >= rule.layer or find(n.eclass) in map(find, n.args) or self._undoes_a_factor(n)
            for n in nodes
        )

    def _undoes_a_factor(self, node: ENode) -> bool:
        """Once x is known to be (x / 2) * 2, regrouping that would bring forth every power of 2."""
        find, term = self.egraph.find, self.egraph.term
        below = (inner.id for arg in node.args for inner in term(arg).made.args)
        return node.op == "Multiply" and find(node.eclass) in map(find, below)

    def _bind(self, rule: Rule, rows: list[Row]) -> Bindings:
        term = self.egraph.term
        bindings: Bindings = {
            name: term(rows[atom].classes[at]) if is_term else rows[atom].attrs[at]
            for name, atom, at, is_term in rule.variables
        }
        for name in rule.operand_lists:
            bindings[name] = tuple(map(term, bindings[name]))
        return bindings

    def _act_together(self, rule: Rule, record: RuleRecord, members: list[tuple[Bindings, tuple[ENode, ...]]]) -> None:
        bindings = {
            name: value if name in (rule.group or ()) else tuple(member[name] for member, _ in members)
            for name, value in members[0][0].items()
        }
        self._act(rule, record, bindings, tuple(cause for _, causes in members for cause in causes))

    def _act(self, rule: Rule, record: RuleRecord, bindings: Bindings, causes: tuple[ENode, ...]) -> None:
        if rule.fan_out is not None and self._fan_outs[rule, causes[-1]] >= rule.fan_out:
            return
        try:
            claims = claims_of(rule, bindings, causes)
        except Reject:
            record.failed_guards["a helper on the right-hand side"] += 1
            return
        if self._pruner and not (rule.expands or rule.subsumes or rule.is_tried):
            terms = [term for claim in claims for term in claim.arguments if isinstance(term, Term) and term.op]
            if terms and self._pruner.is_hopeless(terms, causes):
                record.too_costly += 1
                return
        before = len(self.egraph.nodes)
        for claim in claims:
            if self._on_claim:
                self._on_claim(claim, causes, self.egraph)
            record.added += self._commit(claim, causes)
        record.applied += 1
        record.added += len(self.egraph.nodes) - before
        if rule.subsumes:
            causes[0].is_forced_out |= rule.is_forced
            causes[0].subsumed_up_to = max(causes[0].subsumed_up_to, rule.layer)
        if rule.fan_out is not None:
            self._fan_outs[rule, causes[-1]] += 1

    def _commit(self, claim: Claim, causes: tuple[ENode, ...]) -> bool:
        """Returns whether a new fact was stored."""
        egraph, (rule, relation, arguments, regroups) = self.egraph, claim
        if relation:
            classes = tuple([egraph.add_term(term, rule, causes) for term in arguments[: relation.terms]])
            return egraph.add_fact(Fact(relation, classes, arguments[relation.terms :]), rule, causes)
        left = egraph.add_term(arguments[0], rule, causes)
        regroups |= any(cause.is_regrouped for cause in causes)
        if egraph.union(left, egraph.add_term(arguments[1], rule, causes, left, regroups)):
            causes[0].rewritten_by.append(rule)
        return False


def _hold(guards: Sequence[Guard], bindings: Bindings, refusals: Counter[str]) -> bool:
    for guard in guards:
        try:
            if guard.holds(bindings) is not False:
                continue
        except Reject:
            pass
        refusals[guard.text] += 1
        return False
    return True
