"""The difference between the input and the extracted graph, split into separate changes."""

from typing import NamedTuple

import networkx as nx

from egraph_xla.ir.graph import NO_ORIGIN, Graph, Node
from egraph_xla.ops import OPS
from egraph_xla.search.outcome import Decision, Difference
from egraph_xla.search.saturation.egraph import EGraph, ENode, lineage


class Extraction(NamedTuple):
    graph: Graph
    chosen: tuple[ENode, ...]  # the e-node behind each node of the graph


def differences(egraph: EGraph, extraction: Extraction, times: tuple[list[float], list[float]]) -> list[Difference]:
    """Largest predicted saving first. `times` has each node's, before and after."""
    before, after, kept = egraph.graph, extraction.graph, set(extraction.chosen)
    old = {index: node for index, node in enumerate(egraph.nodes[: len(before.nodes)]) if node not in kept}
    new = {index: node for index, node in enumerate(extraction.chosen) if node.rule}
    unchanged = {node.eclass for node in kept if not node.rule}
    links = nx.Graph()
    for node in (*old.values(), *new.values()):
        links.add_node(node.eclass)
    # Constants and parameters are shared by unrelated parts, and would join them all.
    inner = {node.eclass for node in (*old.values(), *new.values()) if node.args} - unchanged
    links.add_edges_from((n.eclass, arg) for n in (*old.values(), *new.values()) for arg in n.args if arg in inner)
    # A new constant is no change by itself, so it goes with one of its users.
    fresh = {node.eclass for node in new.values() if not node.args} - {node.eclass for node in old.values()}
    links.add_edges_from({arg: n.eclass for n in new.values() for arg in n.args if arg in fresh}.items())
    part_of = {eclass: number for number, part in enumerate(nx.connected_components(links)) for eclass in part}
    parts: dict[int, tuple[list[int], list[int]]] = {}
    for side, nodes in enumerate((old, new)):
        for index, node in nodes.items():
            parts.setdefault(part_of[node.eclass], ([], []))[side].append(index)

    operations = [_flops(g) for g in (before, after)]
    # A node that stays can still get cheaper, such as one that is now stored.
    staying: dict[int, list[tuple[int, int]]] = {}
    for index, node in enumerate(extraction.chosen):
        if not node.rule and node.op != "Reshape" and node.eclass in part_of:
            staying.setdefault(part_of[node.eclass], []).append((node.anchor, index))
    found = []
    for part, (removed, added) in parts.items():
        touched = [[*own, *(pair[side] for pair in staying.get(part, ()))] for side, own in enumerate((removed, added))]
        dearest_first = [new[index] for index in sorted(added, key=lambda index: -times[1][index])]
        merged_away = [
            rule for index in removed if old[index].eclass in unchanged or not added for rule in old[index].rewritten_by
        ]
        rules = sorted(
            dict.fromkeys([*lineage(dearest_first), *merged_away]), key=lambda r: r.subsumes or r.states_facts
        )
        if rules:
            dearest = max(touched[0], key=times[0].__getitem__, default=None)
            found.append(
                Difference(
                    tuple(removed),
                    tuple(added),
                    NO_ORIGIN if dearest is None else before.nodes[dearest].origin,
                    tuple(rule.name for rule in rules),
                    rules[0].summary,
                    frozenset(Decision(node.rule.name, node.type) for node in dearest_first if node.rule),
                    (sum(times[0][i] for i in touched[0]), sum(times[1][i] for i in touched[1])),
                    (sum(operations[0][i] for i in removed), sum(operations[1][i] for i in added)),
                )
            )
    return sorted(found, key=lambda difference: difference.nanoseconds[1] - difference.nanoseconds[0])


def _flops(graph: Graph) -> list[float]:
    def flops(node: Node) -> int:
        record = OPS[node.op]
        return record.flops(node.type, *record.grouped([graph.nodes[arg].type for arg in node.args]), *node.attrs)

    weights = graph.scope_weights()
    return [
        weights[scope] * flops(node) if node.op in OPS else 0
        for node, scope in zip(graph.nodes, graph.node_scopes(), strict=True)
    ]
