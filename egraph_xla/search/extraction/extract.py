"""From a saturated e-graph to the cheapest graph in it."""

import math
import time
from typing import NamedTuple

from egraph_xla.costs.fusion import Peaks, interface_bytes, peaks_of
from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import Graph, Node
from egraph_xla.search.extraction.alignment import Extraction
from egraph_xla.search.extraction.greedy import needed
from egraph_xla.search.extraction.problem import Preferences, Problem
from egraph_xla.search.extraction.scopes import Classes
from egraph_xla.search.extraction.solver import solve
from egraph_xla.search.saturation.egraph import EGraph, ENode, lineage, written_as
from egraph_xla.system.limits import part_way

_MEMORY_GROWTH = 1.3
_LARGE_GAIN, _MEMORY_GROWTH_FOR_LARGE_GAIN = 2.0, 2.0
_SLACK = Peaks(in_order=1 << 24, eager=1 << 28)  # the second is a pessimist, and only guards against running out
_MEMORY_PRICES = (0.0, 0.3, 10.0, 1e3)
_NOTICEABLE_LOSS = 0.02
_SOLVER_SHARE = 0.6  # of the time; after it, choices are greedy


class Extracted(NamedTuple):
    extraction: Extraction | None  # None if nothing fitted in memory
    too_large: set[str]  # the rules that it would have used but for their memory
    hurried: bool  # with more time it might have been better


class _Price(NamedTuple):
    time: float
    memory: Peaks
    paging: float


def extract(egraph: EGraph, model: CostModel, preferences: Preferences, deadline: float = math.inf) -> Extracted:
    """The solver cannot see peak memory. If its choice needs much more, it chooses again with a price on memory."""
    source, classes = egraph.graph, Classes(egraph.graph, egraph.classes())
    interface, solver_deadline = interface_bytes(source), part_way(deadline, _SOLVER_SHARE)

    def price(graph: Graph) -> _Price:
        memory = peaks_of(graph)
        return _Price(sum(model.node_times(graph)), memory, model.paging(memory.in_order - interface))

    old, best, best_time, wanted, hurried = price(source), None, math.inf, set[str](), False
    for memory_price in _MEMORY_PRICES:
        started = time.monotonic()
        problem = Problem(egraph, classes, model, preferences._replace(memory_price=memory_price))
        found = cheapest(egraph, problem, solver_deadline)
        new, wanted = price(found.graph), wanted or _rules_of(found)
        growth = _MEMORY_GROWTH_FOR_LARGE_GAIN if new.time * _LARGE_GAIN < old.time else _MEMORY_GROWTH
        allowed = all(a <= growth * b + slack for a, b, slack in zip(new.memory, old.memory, _SLACK, strict=True))
        if allowed and new.time + new.paging < best_time:
            best, best_time = found, new.time + new.paging
        if allowed and new.paging - old.paging <= _NOTICEABLE_LOSS * new.time:
            break
        if hurried := time.monotonic() + 2 * (time.monotonic() - started) > deadline:
            break
    return Extracted(best, wanted - _rules_of(best) if best else wanted, hurried or time.monotonic() > solver_deadline)


def _rules_of(extraction: Extraction) -> set[str]:
    return {rule.name for rule in lineage(extraction.chosen)}


def cheapest(egraph: EGraph, problem: Problem, deadline: float) -> Extraction:
    choice = solve(problem.options, problem.roots, deadline)
    live = needed(choice, problem.roots)
    computed_in: dict[int, int] = {}
    nodes: dict[int, ENode] = {}
    for slot, option in choice.items():
        if slot in live and isinstance(option.source, ENode):
            computed_in[slot], nodes[slot] = slot, option.source
        elif slot in live:
            computed_in[slot] = computed_in[option.needs[0]]

    output, indices = _Output(egraph, problem), dict[int, int]()
    # Depth first from each of the input's nodes in turn, which keeps the order that the user wrote.
    pending = sorted(nodes, key=lambda slot: -nodes[slot].anchor)
    while pending:
        slot = pending[-1]
        needs = [computed_in[need] for need in choice[slot].needs]
        missing = [need for need in needs if need not in indices]
        if missing:
            pending += reversed(missing)
        else:
            args = [output.in_shape_of(arg, indices[need]) for arg, need in zip(nodes[slot].args, needs, strict=True)]
            indices[pending.pop()] = output.add(nodes[slot], tuple(args))
    source = egraph.graph
    roots = tuple(
        output.in_shape_of(egraph.find(root), indices[computed_in[slot]])
        for root, slot in zip(source.roots, problem.roots, strict=True)
    )
    graph = Graph(tuple(output.nodes), roots[: len(source.results)], source.scopes, roots[len(source.results) :])
    return Extraction(graph, tuple(output.chosen))


class _Output:
    def __init__(self, egraph: EGraph, problem: Problem) -> None:
        self._egraph, self._classes = egraph, problem.classes
        self.nodes: list[Node] = []
        self._indices: dict[tuple[Node, bool], int] = {}
        self.chosen: list[ENode] = []

    def add(self, node: ENode, args: tuple[int, ...]) -> int:
        origin = self._egraph.graph.nodes[written_as(node).anchor].origin
        bare = Node(node.op, args, node.attrs, node.type)
        index = self._indices.setdefault((bare, node.is_regrouped), len(self.nodes))
        if index == len(self.nodes):
            self.nodes.append(bare._replace(origin=origin))
            self.chosen.append(node)
        return index

    def in_shape_of(self, eclass: int, index: int) -> int:
        have, first = self.chosen[index], self._classes[eclass][0]
        if have.type == first.type:
            return index
        known = (node for node in self._classes[eclass] if node.op == "Reshape" and node.args == (have.eclass,))
        fresh = ENode("Reshape", (have.eclass,), (first.type.shape,), first.type, eclass, first.anchor, first.rule)
        return self.add(next(known, fresh), (index,))
