"""Applies rules to a graph directly, from its arguments to its results, with no search and no costs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from egraph_xla.ir.graph import Graph, GraphBuilder, Node
from egraph_xla.ir.types import Literal
from egraph_xla.language.expressions import Bindings
from egraph_xla.language.helpers.known import is_known, known
from egraph_xla.language.rules import Rule, Variable, op_of
from egraph_xla.language.terms import VIEWS, Reject, Term, rows_of
from egraph_xla.ops import OPS
from egraph_xla.search.saturation.claims import claims_of

Filter = Callable[[Rule, Node], bool]  # asked last, for a match that is true


def rewrite(graph: Graph, rules: Sequence[Rule], heeds_worth: bool, is_wanted: Filter = lambda *_: True) -> Graph:
    """The first rule that matches a node replaces it, and the others then see the new nodes."""
    rewriter, moved = _Rewriter(heeds_worth, is_wanted), list[int]()
    for node in graph.nodes:
        moved.append(rewriter.add(node._replace(args=tuple(moved[arg] for arg in node.args)), rules))
    results, effects = (tuple(moved[root] for root in roots) for roots in (graph.results, graph.effects))
    return replace(graph, nodes=tuple(rewriter.builder.nodes), results=results, effects=effects).pruned()


class _Rewriter:
    def __init__(self, heeds_worth: bool, is_wanted: Filter) -> None:
        self._heeds_worth, self._is_wanted = heeds_worth, is_wanted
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
                conditions = (*rule.guards, *(rule.worth if self._heeds_worth else ()))
                if all(own.holds(bindings) is not False for own in conditions):
                    right: Term = claims_of(rule, bindings, ())[0].arguments[1]
                    return right
            except Reject:
                continue
        return None

    def _extended(self, bindings: Bindings, table: str, columns: Sequence[Variable]) -> Iterable[Bindings]:
        """The ways in which one atom matches the node that is bound to its first column."""
        term = bindings[columns[0].name]
        node = self.builder.nodes[term.id]
        if table == "Splat" and node.args and is_known(term):  # the search would have folded it
            value = known(term).array
            if (value == value.flat[0]).all():
                node = Node("Constant", (), (Literal(node.type, value.flat[0].tobytes()),), node.type)
        for own, args, attrs in rows_of(node.op, node.args, node.attrs) if node.op in OPS else ():
            found, values = dict(bindings), (*(self._terms[arg] for arg in args), *attrs)
            pairs = zip(columns[1:], values, strict=False)
            if own == table and all(
                (found.setdefault(c.name, x) if isinstance(c, Variable) else c) == x for c, x in pairs
            ):
                yield found
