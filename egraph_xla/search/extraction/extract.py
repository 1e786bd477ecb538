"""From a saturated e-graph to the graph that is handed to XLA."""

import math
import time
from typing import NamedTuple

from egraph_xla.costs.fusion import Peaks, interface_bytes, peaks_of
from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import Graph, GraphBuilder, Node
from egraph_xla.search.extraction.changes import Extraction, differences
from egraph_xla.search.extraction.greedy import needed
from egraph_xla.search.extraction.problem import Preferences, Problem
from egraph_xla.search.extraction.scopes import Classes
from egraph_xla.search.extraction.solver import solve
from egraph_xla.search.outcome import Difference
from egraph_xla.search.saturation.egraph import EGraph, ENode, written_as
from egraph_xla.system.limits import part_way

_MEMORY_GROWTH = 1.3
_LARGE_GAIN, _MEMORY_GROWTH_FOR_LARGE_GAIN = 4.0, 2.0
_SLACK = Peaks(in_order=1 << 18, eager=1 << 28)  # the second is a pessimist, and only guards against running out
_MEMORY_PRICES = (0.3, 10.0, 1e3, 1e3)
_ATTEMPTS = len(_MEMORY_PRICES)
_NOTICEABLE_LOSS = 0.02
_SOLVER_SHARE = 0.6  # of the time; after it, choices are greedy


class Extracted(NamedTuple):
    graph: Graph
    differences: list[Difference]
    hurried: bool = False  # with more time it might have been better


class _Price(NamedTuple):
    node_times: list[float]
    time: float
    memory: Peaks
    paging: float


def extract(egraph: EGraph, model: CostModel, preferences: Preferences, deadline: float = math.inf) -> Extracted:
    """Never predicted to be slower than the input, nor to need much more memory.

    The solver can only estimate recomputation and cannot see peak memory. So its choice is priced again as a
    whole graph, and if that shows a loss, it chooses again without what lost, or with a price on memory.
    """
    source, prices, classes = egraph.graph, iter(_MEMORY_PRICES), Classes(egraph.graph, egraph.classes())
    interface, solver_deadline = interface_bytes(source), part_way(deadline, _SOLVER_SHARE)

    def price(graph: Graph) -> _Price:
        times, memory = model.node_times(graph), peaks_of(graph)
        return _Price(times, sum(times), memory, model.paging(memory.in_order - interface))

    old = price(source)
    best, best_time = Extracted(source, []), math.nextafter(old.time + old.paging, math.inf)
    for attempt in range(_ATTEMPTS):
        started = time.monotonic()
        found = cheapest(egraph, Problem(egraph, classes, model, preferences), solver_deadline)
        new = price(found.graph)
        changes = differences(egraph, found, (old.node_times, new.node_times))
        growth = _MEMORY_GROWTH_FOR_LARGE_GAIN if new.time * _LARGE_GAIN < old.time else _MEMORY_GROWTH
        allowed = all(a <= growth * b + slack for a, b, slack in zip(new.memory, old.memory, _SLACK, strict=True))
        if allowed and new.time <= old.time and new.time + new.paging < best_time:
            best, best_time = Extracted(found.graph, changes), new.time + new.paging
        fits = allowed and new.paging - old.paging <= _NOTICEABLE_LOSS * new.time
        noticeable = 0.0 if new.time > old.time else _NOTICEABLE_LOSS * new.time
        losses = [c.decisions for c in changes if c.nanoseconds[1] - c.nanoseconds[0] > noticeable and c.decisions]
        if fits and (not losses or (attempt and new.time <= old.time)):
            break
        if time.monotonic() + 2 * (time.monotonic() - started) > deadline:
            return best._replace(hurried=True)
        preferences = preferences._replace(
            banned=preferences.banned.union(*losses), memory_price=preferences.memory_price if fits else next(prices)
        )
    return best._replace(hurried=time.monotonic() > solver_deadline)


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
    graph = Graph(
        tuple(output.builder.nodes), roots[: len(source.results)], source.scopes, roots[len(source.results) :]
    )
    return Extraction(graph, tuple(output.chosen))


class _Output:
    def __init__(self, egraph: EGraph, problem: Problem) -> None:
        self._egraph, self._classes = egraph, problem.classes
        self.builder = GraphBuilder()
        self.chosen: list[ENode] = []

    def add(self, node: ENode, args: tuple[int, ...]) -> int:
        origin = self._egraph.graph.nodes[written_as(node).anchor].origin
        index = self.builder.add(Node(node.op, args, node.attrs, node.type, origin))
        if index == len(self.chosen):
            self.chosen.append(node)
        return index

    def in_shape_of(self, eclass: int, index: int) -> int:
        have, first = self.chosen[index], self._classes[eclass][0]
        if have.type == first.type:
            return index
        known = (node for node in self._classes[eclass] if node.op == "Reshape" and node.args == (have.eclass,))
        fresh = ENode("Reshape", (have.eclass,), (first.type.shape,), first.type, eclass, first.anchor, first.rule)
        return self.add(next(known, fresh), (index,))
