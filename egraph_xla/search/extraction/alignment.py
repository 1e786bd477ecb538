"""Which nodes of an extracted graph the input already has, and what takes the place of the others."""

from typing import NamedTuple

from egraph_xla.ir.graph import STRUCTURAL, Graph, Node
from egraph_xla.search.saturation.egraph import EGraph, ENode


class Extraction(NamedTuple):
    graph: Graph
    chosen: tuple[ENode, ...]  # the e-node behind each node of the graph


class Alignment:
    """Both graphs in one numbering: the input's nodes by their index, and new nodes below zero.

    A new node reads a value that the input has through the input's node. So it holds whether or not that is replaced.
    """

    def __init__(self, egraph: EGraph, extraction: Extraction, serial: int) -> None:
        before, after = egraph.graph, extraction.graph
        old_scopes, new_scopes = before.node_scopes(), after.node_scopes()
        targets, unchanged = _targets(egraph, extraction)
        staying: dict[int, int] = {}
        standing_for: dict[int, int] = {}
        for old, new in targets.items():
            if old_scopes[old] == new_scopes[new]:
                standing_for.setdefault(new, old)
                if old in unchanged:
                    staying.setdefault(new, old)
        numbers = [staying.get(new, -1 - new - (serial << 32)) for new in range(len(after.nodes))]
        read_as = [staying.get(new, standing_for.get(new, number)) for new, number in enumerate(numbers)]

        self.replaces = {old: numbers[new] for old, new in targets.items() if numbers[new] != old}
        chosen = zip(numbers, extraction.chosen, strict=True)
        self.regrouped = {number: node.anchor for number, node in chosen if node.is_regrouped}  # and what each replaces
        self.dead = set(range(len(before.nodes))) - set(targets)
        self.places = targets | {number: new for new, number in enumerate(numbers)}  # in the extracted graph
        self.nodes: dict[int, Node] = dict(enumerate(before.nodes))
        self.scopes = dict(enumerate(old_scopes))
        for number, node, scope in zip(numbers, after.nodes, new_scopes, strict=True):
            if number < 0:
                self.nodes[number] = node._replace(args=tuple([read_as[arg] for arg in node.args]))
                self.scopes[number] = scope


def _targets(egraph: EGraph, extraction: Extraction) -> tuple[dict[int, int], set[int]]:
    """The new node with each old node's value, if there is one, and the old nodes that are computed as they were."""
    before, after = egraph.graph, extraction.graph
    by_form = {node[:3]: index for index, node in enumerate(after.nodes) if not extraction.chosen[index].is_regrouped}
    by_class: dict[int, int] = {}
    # A class can be computed in two ways. What a region or the caller reads must be the one that they were given.
    required = dict(zip(before.roots, after.roots, strict=True))
    structural: dict[int, int] = {}
    for index, (node, chosen) in enumerate(zip(after.nodes, extraction.chosen, strict=True)):
        by_class.setdefault(egraph.find(chosen.eclass), index)
        if node.op in STRUCTURAL:
            structural[chosen.anchor] = index
            required.update(zip(before.nodes[chosen.anchor].args, node.args, strict=True))
    targets, unchanged = dict[int, int](), set[int]()
    for index, node in enumerate(before.nodes):
        form = (node.op, tuple([targets.get(arg, -1) for arg in node.args]), node.attrs)
        twin = structural.get(index, by_form.get(form, -1))
        target = structural.get(index, required.get(index, twin if twin >= 0 else by_class.get(egraph.find(index), -1)))
        if target >= 0:
            targets[index] = target
            if target == twin:
                unchanged.add(index)
    return targets, unchanged
