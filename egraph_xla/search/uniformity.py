"""Gives a function one form throughout a program, so that equal arguments give equal results.

The search and the timings choose a form where it pays. A rule with `:everywhere` then takes the remaining places too.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from egraph_xla.ir.graph import OPAQUE, WHILE, Graph, GraphBuilder, Node
from egraph_xla.ir.types import Literal
from egraph_xla.language.expressions import Bindings
from egraph_xla.language.helpers.known import is_known, known
from egraph_xla.language.rules import Rule, Variable, op_of
from egraph_xla.language.terms import Reject, Term, rows_of
from egraph_xla.ops import OPS, Trait, ops_with
from egraph_xla.ops.guards import Written
from egraph_xla.search.patches import Patch, patched
from egraph_xla.search.saturation.claims import claims_of
from egraph_xla.search.settings import Settings

_OPEN_REGIONS = (WHILE, "stablehlo.case", "stablehlo.if", "sdy.manual_computation")
_FOLDING = ops_with(Trait.ELEMENTWISE | Trait.VIEW)
_MOST_PLACES = 64  # for a large form, each of which adds to XLA's compile time


def usable(rules: Iterable[Rule], graph: Graph) -> list[Rule]:
    """Without the rules with `:everywhere` that could not take every place in this graph."""
    opaque = [node.attrs[1] for node in graph.nodes if node.op == OPAQUE]
    closed = {scope for op in opaque if op.name not in _OPEN_REGIONS for scope, _ in op.regions}
    closed |= {number for number, scope in enumerate(graph.scopes) if scope.partitioned}
    names, placed = {op.name for op in opaque}, list(zip(graph.nodes, graph.node_scopes(), strict=True))

    uniform = _splats(graph)

    def reaches_all(rule: Rule) -> bool:
        root = rule.atoms[0]
        places = [(node, scope) for node, scope in placed if node.op == op_of(root)]
        if op_of(root) in OPS and not names.isdisjoint(OPS[op_of(root)].mlir_names):
            return False
        if rule.expands and (len(places) > _MOST_PLACES or any(scope in closed for _, scope in places)):
            return False
        # Where it takes only a constant, a variable could have that value.
        splats = {atom.columns[0] for atom in rule.atoms if atom.table == "Splat"}
        fixed = [at for at, column in enumerate(root.columns[1 : root.terms]) if column in splats]
        return all(node.args[at] in uniform for node, _ in places for at in fixed)

    return [rule for rule in rules if not rule.is_everywhere or reaches_all(rule)]


def _splats(graph: Graph) -> set[int]:
    """The nodes that fold to one number."""
    found: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if node.attrs[0].is_splat if node.op == "Constant" else node.op in _FOLDING and found.issuperset(node.args):
            found.add(index)
    return found


def with_patches(graph: Graph, patches: Collection[Patch], settings: Settings) -> Graph:
    names = frozenset[str]().union(*(patch.everywhere for patch in patches))
    found = patched(graph, patches)
    rules = [rule for rule in settings.rules() if rule.name in names] if names else []
    return _applied(found, sorted(rules, key=lambda rule: rule.expands)) if rules else found


def _applied(graph: Graph, rules: Sequence[Rule]) -> Graph:
    rewriter, moved = _Rewriter(), list[int]()
    for node in graph.nodes:
        if node.op == "Guarded":
            written = _applied(Graph(*node.attrs[0]), rules)
            node = node._replace(attrs=(Written(written.nodes, written.results),))
        moved.append(rewriter.add(node._replace(args=tuple(moved[arg] for arg in node.args)), rules))
    results, effects = (tuple(moved[root] for root in roots) for roots in (graph.results, graph.effects))
    return replace(graph, nodes=tuple(rewriter.builder.nodes), results=results, effects=effects).pruned()


class _Rewriter:
    def __init__(self) -> None:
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
            if right := self._right_side(rule, index):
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
                if all(guard.holds(bindings) is not False for guard in rule.guards):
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
