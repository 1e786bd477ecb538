"""The nodes behind egglog's integers: their ops, types and provenance."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from egraph_xla.costs.fusion import is_strided
from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.ir.graph import STRUCTURAL, Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.language.rules import Relation, Rule
from egraph_xla.language.terms import Term, rows_of, spellings
from egraph_xla.ops import Trait, ops_with
from egraph_xla.search.saturation.engine import Engine

_CONTRACTIONS = ops_with(Trait.CONTRACTION)


class Fact(NamedTuple):
    relation: Relation
    classes: tuple[int, ...]
    attrs: tuple[Any, ...]


@dataclass(slots=True, eq=False)
class ENode:
    op: str
    args: tuple[int, ...]
    attrs: tuple[Any, ...]
    type: TensorType
    eclass: int
    anchor: int  # the node of the input that this one descends from
    rule: Rule | None = None  # None for a node of the input
    causes: tuple["ENode", ...] = ()  # the nodes that the rule matched
    fact: Fact | None = None  # a node without an op only records where this came from
    is_regrouped: bool = False  # it belongs to a form that is right only if its check of accuracy holds
    subsumed_up_to: int = -1  # the last layer of rules that no longer match it
    is_forced_out: bool = False  # a rule with `:force` has replaced it
    rewritten_by: list[Rule] = field(default_factory=list)


def _operator(node: ENode) -> str | tuple[str, int]:
    """A regrouped node equals only those of its own site. The same op elsewhere would go without the check."""
    return (node.op, node.anchor) if node.is_regrouped else node.op


def lineage(nodes: Iterable[ENode]) -> list[Rule]:
    """The rules that made these nodes, then those that made what they matched, and so on."""
    queue = list(dict.fromkeys(nodes))
    seen = set(queue)
    for node in queue:
        fresh = [cause for cause in dict.fromkeys(node.causes) if cause.rule and cause not in seen]
        seen.update(fresh)
        queue += fresh
    return [node.rule for node in queue if node.rule]


def written_as(node: ENode) -> ENode:
    """The oldest node of the same op that this one descends from, which is `node` itself if there is none."""
    while twin := next((cause for cause in node.causes if cause.op == node.op), None):
        node = twin
    return node


class Row(NamedTuple):
    """What one atom of a pattern matched: a view of a node, or a fact (which has a node for its provenance)."""

    node: ENode
    classes: tuple[int, ...]
    attrs: tuple[Any, ...]


class EGraph:
    """Class `i` starts as node `i` of the input. egglog decides which classes are equal; this follows it."""

    def __init__(self, graph: Graph, engine: Engine | None) -> None:
        self.graph, self.engine = graph, engine
        self.nodes: list[ENode] = []
        self.rows: list[Row] = []
        self.terms: list[Term] = []
        self.strided: list[bool] = []
        self.depths: list[int] = []  # how many contractions lie between a class and the parameters
        self._parents: list[int] = []
        self._empty: set[int] = set()
        self._known: dict[tuple[Any, ...], int] = {}
        for index, node in enumerate(graph.nodes):
            self._add(ENode(node.op, node.args, node.attrs, node.type, -1, index))

    def find(self, eclass: int) -> int:
        parents = self._parents
        while parents[eclass] != eclass:
            parents[eclass] = eclass = parents[parents[eclass]]
        return eclass

    def term(self, eclass: int) -> Term:
        return self.terms[self.find(eclass)]

    def merge(self, a: int, b: int) -> bool:
        """Records that two classes are one. The older keeps its number."""
        a, b = self.find(a), self.find(b)
        self._parents[max(a, b)] = min(a, b)
        return a != b

    def union(self, a: int, b: int) -> bool:
        changed = self.merge(a, b)
        if changed and self.engine:
            self.engine.add_union(a, b)
        return changed

    def add_term(
        self, term: Term, rule: Rule, causes: tuple[ENode, ...], into: int = -1, is_regrouped: bool = False
    ) -> int:
        """The class of `term`. If its root is new, it joins the class `into` when one is given."""
        if not term.op:
            return self.find(term.id)
        classes: dict[Term, int] = {}
        for part in term.new_parts(set()):
            args = tuple([self.find(classes.get(arg, arg.id)) for arg in part.args])
            node = ENode(
                part.op, args, part.attrs, part.type, into if part is term else -1, causes[0].anchor, rule, causes
            )
            node.is_regrouped = is_regrouped and bool(args) and is_inexact(part.type.dtype)
            known = self._known.get((_operator(node), args, part.attrs))
            classes[part] = self._add(node) if known is None else known
        return self.find(classes[term])

    def add_fact(self, fact: Fact, rule: Rule, causes: tuple[ENode, ...]) -> bool:
        """Returns whether it is new."""
        key, subject = (fact.relation.table, fact.classes, fact.attrs), fact.classes[0]
        if key in self._known:
            return False
        self._known[key] = subject
        witness = ENode("", (), (), self.terms[subject].type, subject, causes[0].anchor, rule, causes, fact)
        self._add_row(fact.relation.table, Row(witness, fact.classes, fact.attrs))
        return True

    def _add(self, node: ENode) -> int:
        if node.eclass < 0:
            node.eclass = self._add_class(node)
        self.nodes.append(node)
        if node.op in STRUCTURAL:
            return node.eclass
        # Rules never see an empty tensor, so none needs a guard against one.
        visible = node.eclass not in self._empty and self._empty.isdisjoint(node.args)
        for args, attrs in spellings(node.op, node.args, node.attrs):
            self._known.setdefault((_operator(node), args, attrs), node.eclass)
            if args and self.engine:
                self.engine.add_application(node.eclass, (_operator(node), attrs), args)
        for table, args, attrs in rows_of(node.op, node.args, node.attrs) if visible else ():
            self._add_row(table, Row(node, (node.eclass, *args), attrs))
        return node.eclass

    def _add_row(self, table: str, row: Row) -> None:
        if self.engine and self.engine.is_matched(table):
            self.engine.add_row(table, len(self.rows), row.classes, row.attrs)
            self.rows.append(row)

    def _add_class(self, first: ENode) -> int:
        number = len(self.terms)
        self.terms.append(Term(first.type, id=number))
        if first.op not in STRUCTURAL:
            self.terms[-1].first = Term(first.type, first.op, tuple(map(self.term, first.args)), first.attrs)
        self._parents.append(number)
        if 0 in first.type.shape:
            self._empty.add(number)
        self.strided.append(is_strided(first.op, self.types(first.args), [self.strided[arg] for arg in first.args]))
        self.depths.append(max([self.depths[arg] for arg in first.args], default=0) + (first.op in _CONTRACTIONS))
        if self.engine:
            self.engine.add_class(number)
        return number

    def types(self, classes: Sequence[int]) -> tuple[TensorType, ...]:
        return tuple([self.terms[eclass].type for eclass in classes])

    def classes(self) -> dict[int, list[ENode]]:
        """The distinct nodes of each class, oldest first, with their operands brought up to date."""
        found: dict[int, dict[tuple[Any, ...], ENode]] = {}
        for node in self.nodes:
            node.eclass, node.args = self.find(node.eclass), tuple([self.find(arg) for arg in node.args])
            found.setdefault(node.eclass, {}).setdefault((_operator(node), node.args, node.attrs), node)
        return {eclass: list(nodes.values()) for eclass, nodes in found.items()}
