"""Gives a function one form throughout a program, so that equal arguments give equal results.

The search and the timings choose a form where it pays. A rule with `:everywhere` then takes the remaining places too.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from egraph_xla.ir.graph import OPAQUE, WHILE, Graph, Node
from egraph_xla.language.rules import Rule, op_of
from egraph_xla.ops import OPS, Trait, ops_with
from egraph_xla.ops.guards import Written
from egraph_xla.search.patches import Patch, apply_patches
from egraph_xla.search.rewriting import rewrite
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
    found = apply_patches(graph, patches)
    rules = [rule for rule in settings.rules() if rule.name in names] if names else []
    return _applied(found, sorted(rules, key=lambda rule: rule.expands)) if rules else found


def _applied(graph: Graph, rules: Sequence[Rule]) -> Graph:
    def on_its_written_side(guarded: Node) -> Node:
        written = _applied(Graph(*guarded.attrs[0]), rules)
        return guarded._replace(attrs=(Written(written.nodes, written.results),))

    nodes = tuple(on_its_written_side(node) if node.op == "Guarded" else node for node in graph.nodes)
    return rewrite(replace(graph, nodes=nodes), rules, heeds_worth=False)
