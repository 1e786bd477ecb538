"""For a rule that never matched: the term of a program that comes nearest to its pattern, and what differs."""

from typing import Any, NamedTuple

from egraph_xla.ir.graph import STRUCTURAL, Graph
from egraph_xla.language.printing import show_attribute, show_op
from egraph_xla.language.rules import Atom, Rule, Variable, op_of, roots_of
from egraph_xla.language.terms import rows_of

_MOST_NODES = 20_000


class _Fit(NamedTuple):
    score: float  # how much of the pattern agrees
    text: str  # the term, as deep as the pattern goes
    differences: tuple[str, ...]


def nearest_term(rule: Rule, graph: Graph) -> str:
    """Empty if nothing in the program resembles the pattern."""
    fits = [
        _Comparison(rule, graph).fit(root, index, {})
        for root in roots_of(rule)[:1]
        for index, node in enumerate(graph.nodes[:_MOST_NODES])
        if node.op not in STRUCTURAL
    ]
    best = max(fits, key=lambda fit: (not fit.differences, fit.score), default=None)
    if not best or best.score <= 0:
        return ""
    if best.differences:
        return f"nearest is {best.text}, which has {best.differences[0]}"
    if facts := [atom.table.rpartition(":")[2] for atom in rule.atoms if not op_of(atom)]:
        return f"{best.text} fits, but no rule shows the fact {' or '.join(dict.fromkeys(facts))}"
    return f"{best.text} fits a part of the pattern"


class _Comparison:
    def __init__(self, rule: Rule, graph: Graph) -> None:
        self._nodes = graph.nodes
        self._atoms = {atom.columns[0].name: atom for atom in rule.atoms if op_of(atom)}

    def fit(self, name: str, index: int, bound: dict[str, Any]) -> _Fit:
        node, atom = self._nodes[index], self._atoms.get(name)
        if name in bound or not atom:
            is_same = bound.setdefault(name, index) == index
            return _Fit(0, self._leaf(index), () if is_same else (f"two values where the pattern has `{name}` twice",))
        bound[name] = index
        if atom.table == "Splat" and node.op == "BroadcastInDim" and self._nodes[node.args[0]].op == "Constant":
            node = self._nodes[index := node.args[0]]
        if node.op in STRUCTURAL:
            return _Fit(0, self._leaf(index), (f"{self._leaf(index)} where the pattern has {op_of(atom)}",))
        rows: list[Any] = [row[1:] for row in rows_of(node.op, node.args, node.attrs) if row[0] == atom.table]
        ways = [(self._way(atom, index, row, own := dict(bound)), own) for row in rows or [None]]
        best, own = max(ways, key=lambda way: (not way[0].differences, way[0].score))
        bound |= own
        return best

    def _way(self, atom: Atom, index: int, row: Any, bound: dict[str, Any]) -> _Fit:
        """Without a row the op is another, and its operands may still agree."""
        node = self._nodes[index]
        args, attrs = row or (node.args, ())
        fits = [self.fit(own.name, arg, bound) for own, arg in zip(atom.columns[1 : atom.terms], args, strict=False)]
        texts = {arg: fit.text for arg, fit in zip(args, fits, strict=False)}
        text = show_op(node.op, [texts.get(arg, self._leaf(arg)) for arg in node.args], node.attrs)
        differences = [] if row else [f"{node.op} where the pattern has {op_of(atom)}"]
        for column, value in zip(atom.columns[atom.terms :], attrs, strict=False):
            wanted = bound.setdefault(column.name, value) if isinstance(column, Variable) else column
            if repr(wanted) != repr(value):
                differences.append(f"{show_attribute(value)} where the pattern has {show_attribute(wanted)}")
        score = bool(row) * (1 - 0.25 * bool(differences)) + sum(fit.score for fit in fits)
        return _Fit(score, text, (*differences, *(own for fit in fits for own in fit.differences)))

    def _leaf(self, index: int) -> str:
        node = self._nodes[index]
        return show_op(node.op, (), node.attrs) if node.op == "Constant" else f"v{index}:{node.type}"
