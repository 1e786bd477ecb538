"""Applies rules to a graph directly, from its arguments to its results, with no search and no costs."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from egraph_xla.ir.graph import Graph, GraphBuilder, Node
from egraph_xla.ir.types import Literal
from egraph_xla.language.expressions import Bindings
from egraph_xla.language.helpers.known import is_known, known
from egraph_xla.language.rules import Guard, Rule, Variable, op_of
from egraph_xla.language.terms import VIEWS, Reject, Term, rows_of
from egraph_xla.ops import OPS
from egraph_xla.search.rule_records import RuleRecord, fault_of
from egraph_xla.search.saturation.claims import claims_of

Filter = Callable[[Rule, Node], bool]  # asked last, for a match that is true


def rewrite(
    graph: Graph,
    rules: Sequence[Rule],
    heeds_worth: bool,
    is_wanted: Filter = lambda *_: True,
    record: RuleRecord | None = None,
) -> Graph:
    """The first rule that matches a node replaces it, and the others then see the new nodes.

    A `record` is told what they did, and takes their errors.
    """
    rewriter, moved = _Rewriter(heeds_worth, is_wanted, record), list[int]()
    for node in graph.nodes:
        moved.append(rewriter.add(node._replace(args=tuple(moved[arg] for arg in node.args)), rules))
    results, effects = (tuple(moved[root] for root in roots) for roots in (graph.results, graph.effects))
    return replace(graph, nodes=tuple(rewriter.builder.nodes), results=results, effects=effects).pruned()


class _Rewriter:
    def __init__(self, heeds_worth: bool, is_wanted: Filter, record: RuleRecord | None) -> None:
        self._heeds_worth, self._is_wanted, self._takes_errors = heeds_worth, is_wanted, bool(record)
        self._record = record or RuleRecord()
        self.builder = GraphBuilder()
        self._terms: list[Term] = []

    def add(self, node: Node, rules: Sequence[Rule]) -> int:
        index = self.builder.add(node)
        if index == len(self._terms):
            self._terms.append(Term(node.type, id=index))
            if node.op in OPS:
                self._terms[index].first = Term(
                    node.type, node.op, tuple(self._terms[x] for x in node.args), node.attrs
                )
        for rule in rules:
            may_match = op_of(rule.atoms[0]) in (node.op, *VIEWS) and node.type.size
            if may_match and (right := self._right_side(rule, index)) and self._is_wanted(rule, node):
                self._record.applied += 1
                return self._add_term(right, node.origin, [other for other in rules if other is not rule])
        return index

    def _add_term(self, term: Term, origin: int, rules: Sequence[Rule]) -> int:
        def add(part: Term, args: tuple[int, ...]) -> int:
            return self.add(Node(part.op, args, part.attrs, part.type, origin), rules)

        return term.fold(lambda leaf: leaf.id, add)

    def _right_side(self, rule: Rule, index: int) -> Term | None:
        matches: list[Bindings] = [{rule.atoms[0].columns[0].name: self._terms[index]}]
        for atom in rule.atoms:
            matches = [found for own in matches for found in self._extended(own, atom.table, atom.columns)]
        for bindings in matches:
            try:
                if self._passes(rule.guards, bindings, self._record.failed_guards) and (
                    not self._heeds_worth or self._passes(rule.worth, bindings, self._record.unworthy)
                ):
                    right: Term = claims_of(rule, bindings, ())[0].arguments[1]
                    return right
            except Reject:
                continue
            except Exception as error:
                if not self._takes_errors:
                    raise
                self._record.fault = fault_of(error)
        return None

    @staticmethod
    def _passes(conditions: Sequence[Guard], bindings: Bindings, refusals: Counter[str]) -> bool:
        for condition in conditions:
            with contextlib.suppress(Reject):
                if condition.holds(bindings) is not False:
                    continue
            refusals[condition.text] += 1
            return False
        return True

    def _extended(self, bindings: Bindings, table: str, columns: Sequence[Variable]) -> Iterable[Bindings]:
        """The ways in which one atom matches the node that is bound to its first column."""
        term = bindings[columns[0].name]
        node = self.builder.nodes[term.id]
        if table == "Splat" and node.args and is_known(term):  # the search would have folded it
            value = known(term).array
            if (value == value.flat[0]).all():
                node = Node("Constant", (), (Literal(node.type, value.flat[0].tobytes()),), node.type)
        for own, args, attrs in rows_of(node.op, node.args, node.attrs) if node.op in OPS else ():
            if OPS[node.op].is_variadic and own == node.op:  # its first attribute is the list of operands
                attrs = (tuple(self._terms[arg] for arg in attrs[0]), *attrs[1:])
            found, values = dict(bindings), (*(self._terms[arg] for arg in args), *attrs)
            pairs = zip(columns[1:], values, strict=False)
            if own == table and all(
                (found.setdefault(c.name, x) if isinstance(c, Variable) else c) == x for c, x in pairs
            ):
                yield found
