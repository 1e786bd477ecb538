"""Saturates example programs, and records everything that the rules claim along the way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from egraph_xla.checking.cases import Case, graph_of
from egraph_xla.checking.coverage import Branch, Probe
from egraph_xla.ir.graph import PARAMETER
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.language.rounding import with_error_check
from egraph_xla.language.rules import Guard, Relation, Rule
from egraph_xla.language.schedule import EXPAND, EXTRACTED
from egraph_xla.language.terms import Reject, Term, cone, make
from egraph_xla.ops import ShapeError, evaluate
from egraph_xla.search.saturation.applier import Limits
from egraph_xla.search.saturation.claims import Claim
from egraph_xla.search.saturation.egraph import EGraph, ENode, lineage
from egraph_xla.search.saturation.runner import saturate

Values = dict[int, Array]  # by e-class


@dataclass
class Instance:
    """One claim: `left`, the nodes that matched, equals `right`; or, without `left`, `right` is true everywhere."""

    rule: Rule
    case: Case
    left: Term | None
    right: Term
    premises: tuple[Term, ...]  # the meanings of the facts that it matched, and its check
    lineage: frozenset[Rule] = frozenset()  # the rules that made what it matched
    branches: frozenset[Branch] = frozenset()

    @cached_property
    def parts(self) -> list[Term]:
        seen: set[Term] = set()
        return [part for term in (self.left, self.right) if term for part in term.new_parts(seen)]

    @cached_property
    def leaves(self) -> list[Term]:
        parts = [*self.parts, *(part for premise in self.premises for part in premise.new_parts(set()))]
        return [term for term in (self.right, *(arg for part in parts for arg in part.args)) if not term.op]


class Trial:
    def __init__(
        self,
        cases: Sequence[Case],
        rules: Sequence[Rule],
        limits: Limits,
        watched: Rule | None = None,
        probe: Probe | None = None,
    ) -> None:
        self._cases, self._taken = graph_of(cases), probe.taken if probe else set()
        self.instances: list[Instance] = []
        # A rule must be true whether or not it pays, and nothing may hide a node from the rule under test.
        afresh = Guard("", lambda _: self._taken.clear())
        running = {
            replace(
                searchable(r), guards=(afresh, *r.guards), worth=(), subsumes=r.subsumes and watched in (None, r)
            ): r
            for r in rules
        }
        self._originals, self._watched = running, watched
        saturation = saturate(self._cases.graph, list(running), limits, on_claim=self._record)
        self.records = {running[rule]: record for rule, record in saturation.records.items()}
        self._creators: dict[int, ENode] = {}
        for node in saturation.egraph.nodes:
            self._creators.setdefault(node.eclass, node)

    def fault_of(self, rule: Rule) -> str | None:
        """If the rule built something ill typed, a report of it."""
        record = self.records[rule]
        if not record.fault:
            return None
        program = self._cases.owners[record.fault_at.anchor].text[:600] if record.fault_at else ""
        return f"counterexample to `{rule.name}`: {record.fault}\n  program: {program}"

    def name_of(self, parameter: int) -> str:
        return self._cases.inputs[parameter]

    def parameters(self, instance: Instance) -> dict[int, TensorType]:
        """Those that the claim depends on."""
        pending, seen = [leaf.id for leaf in instance.leaves], set()
        while pending:
            eclass = pending.pop()
            if eclass not in seen:
                seen.add(eclass)
                pending += self._creators[eclass].args
        return {c: self._creators[c].type for c in sorted(seen) if self._creators[c].op == PARAMETER}

    def values(self, instance: Instance, inputs: Values) -> Values:
        """The claim's leaves and all that they are computed from, each by the first node of its class."""
        known = dict(inputs)

        def value(eclass: int) -> Array:
            if eclass not in known:
                node = self._creators[eclass]
                known[eclass] = evaluate(node.op, [value(arg) for arg in node.args], node.attrs)
            return known[eclass]

        for leaf in instance.leaves:
            value(leaf.id)
        return known

    def _record(self, claim: Claim, causes: tuple[ENode, ...], egraph: EGraph) -> None:
        rule = self._originals[claim.rule]
        if self._watched not in (None, rule):
            return
        match = _Match(causes, egraph)
        names = {atom.columns[0] for atom, node in zip(rule.atoms, causes, strict=False) if node.op}
        if len(match.nodes) < min(len(names), len({node for node in causes if node.op})):
            return  # two parts of the pattern fell into one class, so the left side cannot be told apart
        premises = tuple(
            match.fact(fact.relation, (*map(egraph.term, fact.classes), *fact.attrs))
            for fact in (cause.fact for cause in causes)
            if fact
        )
        if claim.relation:
            left, right = None, match.fact(claim.relation, claim.arguments)
        else:
            left, right, checks = match.sides(claim)
            premises += checks
        makers = frozenset(self._originals[maker] for maker in (lineage(causes) if self._watched else ()))
        pairs = [(left, right)]
        if left and left.type.parts:
            pairs = [(make("Part", left, at), make("Part", right, at)) for at in range(len(left.type.parts))]
        case = self._cases.owners[causes[0].anchor]
        self.instances += [Instance(rule, case, *pair, premises, makers, frozenset(self._taken)) for pair in pairs]


def searchable(rule: Rule) -> Rule:
    """A rule that is meant for the extracted program is tested in the search's last phase."""
    return replace(rule, ruleset=EXPAND) if rule.ruleset == EXTRACTED else rule


class _Match:
    """Spells terms out through the nodes that a rule matched, with equal parts shared.

    Earlier merges may hold only up to rounding, so every side of a claim must read a class through the same node.
    """

    def __init__(self, causes: tuple[ENode, ...], egraph: EGraph) -> None:
        self._egraph = egraph
        self._shared: dict[tuple[object, ...], Term] = {}
        self._opened: dict[int, Term] = {}
        self.nodes = {egraph.find(node.eclass): node for node in reversed(causes) if node.op}

    def sides(self, claim: Claim) -> tuple[Term, Term, tuple[Term, ...]]:
        """The left side, the right side as it runs, and the check under which it does, if it has one."""
        left, right = claim.arguments
        holds = None
        if right.op == "Checked":
            right, holds = right.args
        elif claim.regroups:
            right, holds = with_error_check(right, (), left.made)
        self._open_as_far_as(right)
        spell = partial(self._spelled, above=frozenset({left.id}))
        checks = (holds.fold(spell, self._term),) if holds else ()
        return left.fold(self._spelled, self._term), right.fold(spell, self._term), checks

    def _open_as_far_as(self, right: Term) -> None:
        """A helper may read further back than the pattern. The ops between are then part of the left side."""
        read = {self._egraph.term(arg.id) for part in right.new_parts(set()) for arg in part.args if not arg.op}
        near = {self._egraph.term(arg) for node in self.nodes.values() for arg in node.args}
        if not (far := read - near - {self._egraph.term(own) for own in self.nodes}):
            return
        for term in cone(near - read, lambda own: own not in read and bool(own.made.op)):
            if any(arg in far or arg.id in self._opened for arg in term.made.args):
                self._opened[term.id] = term.made

    def fact(self, relation: Relation, arguments: tuple[object, ...]) -> Term:
        try:
            meaning: Term = relation.meaning(dict(zip(relation.parameters, arguments, strict=True)))
        except Reject:
            raise ShapeError(f"`{relation.name}` has no meaning for these arguments") from None
        return meaning.fold(self._spelled, self._term)

    def _term(self, like: Term | ENode, args: tuple[Term, ...]) -> Term:
        return self._shared.setdefault((like.op, args, like.attrs), Term(like.type, like.op, args, like.attrs))

    def _spelled(self, leaf: Term, above: frozenset[int] = frozenset()) -> Term:
        leaf = self._egraph.term(leaf.id)
        node = self.nodes.get(leaf.id)
        if node is None and leaf.id not in above and (made := self._opened.get(leaf.id)):
            return self._term(made, tuple(self._spelled(arg, above | {leaf.id}) for arg in made.args))
        if node is None or leaf.id in above:
            return leaf
        return self._term(node, tuple(self._spelled(self._egraph.term(arg), above | {leaf.id}) for arg in node.args))
