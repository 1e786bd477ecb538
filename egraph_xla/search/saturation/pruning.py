"""Keeps rewrites that cannot win out of the e-graph, since every stored node is matched again and again."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import STRUCTURAL
from egraph_xla.language.rules import Rule
from egraph_xla.language.terms import Term
from egraph_xla.ops import Trait, ops_with
from egraph_xla.search.saturation.egraph import EGraph, ENode
from egraph_xla.search.saturation.engine import Match

_HOPELESS_RATIO = 1.5
_VIEWS = ops_with(Trait.VIEW | Trait.ALIAS) | {"Constant"}
_CONTRACTIONS = ops_with(Trait.CONTRACTION)
_CROWD = 4
_EXPANDED_PER_CLASS = 2


class Pruner:
    def __init__(self, egraph: EGraph, model: CostModel) -> None:
        self._egraph, self._model = egraph, model
        self._uses = Counter(arg for node in egraph.graph.nodes for arg in set(node.args))
        self._estimates: dict[int, float] = {}  # the time to compute each class, split among its users
        self._dots: Counter[int] = Counter()
        self._node_estimates: dict[ENode, float] = {}
        self._expanded: dict[tuple[Rule, int], set[ENode]] = defaultdict(set)

    def _alone(self, node: ENode) -> float:
        if not node.op or node.op in STRUCTURAL:
            return self._model.store(node.type)
        return self._model.alone(node.op, self._egraph.types(node.args), node.attrs, node.type)

    def _share(self, eclass: int) -> float:
        return self._estimates[self._egraph.find(eclass)] / max(1, self._uses[eclass])

    def _catch_up(self) -> None:
        for node in self._egraph.nodes[len(self._node_estimates) :]:
            operands = self._egraph.types(node.args)
            own = 0.0 if node.op in STRUCTURAL else self._model.own(node.op, operands, node.attrs, node.type, False)
            estimate = self._node_estimates[node] = own + sum(map(self._share, node.args))
            for eclass in (node.eclass, self._egraph.find(node.eclass)):
                self._estimates[eclass] = min(estimate, self._estimates.get(eclass, estimate))
            self._dots[eclass] += node.op in _CONTRACTIONS

    def is_hopeless(self, terms: Sequence[Term], causes: Sequence[ENode]) -> bool:
        """Whether a new op costs far more than all that was matched, or is one more dot in a class that has better."""
        seen: set[Term] = set()
        parts = [part for term in terms for part in term.new_parts(seen)]
        # A view may cancel against another, so only computation counts.
        computing = [part for part in parts if part.op not in _VIEWS]
        if not computing:
            return False
        dearest = max([self._model.alone(part.op, part.operand_types, part.attrs, part.type) for part in computing])
        excess = dearest - self._model.small_kernel
        if excess > 0 and excess > _HOPELESS_RATIO * self._at_stake(parts, causes):
            return True
        if parts[-1].op not in _CONTRACTIONS:
            return False
        self._catch_up()
        eclass = self._egraph.find(causes[0].eclass)
        if self._dots[eclass] < _CROWD:
            return False
        estimates: dict[Term, float] = {}
        for part in parts:
            below = sum([estimates[arg] if arg.op else self._share(arg.id) for arg in part.args])
            estimates[part] = self._model.own(part.op, part.operand_types, part.attrs, part.type, False) + below
        return estimates[parts[-1]] >= self._estimates[eclass]

    def _at_stake(self, parts: Sequence[Term], causes: Sequence[ENode]) -> float:
        """The nodes that matched, and what gives their operands if a helper has read further back than those."""
        find, matched = self._egraph.find, sum(map(self._alone, causes))
        near = {find(own) for node in causes for own in (node.eclass, *node.args)}
        if all(arg.op or find(arg.id) in near for part in parts for arg in part.args):
            return matched
        self._catch_up()
        return max(matched, self._node_estimates.get(causes[0], 0.0))

    def most_promising_first(self, matches: Sequence[Match], written_only: bool) -> list[Match]:
        """Within each class, the matches of its oldest node and then those of its best."""
        self._catch_up()
        by_class: dict[int, dict[ENode, list[Match]]] = defaultdict(dict)
        for match in matches:
            node = self._egraph.rows[match[1]].node
            if not written_only or _is_as_written(node):
                by_class[self._egraph.find(node.eclass)].setdefault(node, []).append(match)
        ordered: list[Match] = []
        for own in by_class.values():
            oldest = next((node for node in own if node.subsumed_up_to < 0), None)
            nodes = sorted(own, key=lambda node: (node is not oldest, self._node_estimates.get(node, 0.0)))
            ordered += [match for node in nodes for match in own[node]]
        return ordered

    def may_expand(self, rule: Rule, node: ENode) -> bool:
        """A class often holds one op in many layouts, and each rule expands only the first few that it accepts."""
        done = self._expanded[rule, self._egraph.find(node.eclass)]
        return node in done or len(done) < _EXPANDED_PER_CLASS

    def note_expansion(self, rule: Rule, node: ENode) -> None:
        self._expanded[rule, self._egraph.find(node.eclass)].add(node)


def _is_as_written(node: ENode) -> bool:
    """Whether a node is one of the input's, at most brought into normal form."""
    while node.rule and node.rule.subsumes:
        node = node.causes[0]
    return node.rule is None
