"""How far a slice is moved towards the arguments.

Where most of a value is never read, the slice goes as far as it can, since each step saves work. Where all of it is
read anyway, a slice gains only by meeting the concatenation or pad that it undoes, and that is near or nowhere.
"""

from collections.abc import Sequence

from egraph_xla.ir.graph import Graph
from egraph_xla.search.saturation.egraph import ENode

_MOSTLY_READ = 0.8
_STEPS_THAT_SAVE_NOTHING = 3
_PICKING = ("Slice", "Gather", "DynamicSlice")
_SUMMING = ("Reduce", "DotGeneral")  # a few rows of the result need only a few of the larger operand


def shares_read(graph: Graph) -> list[float]:
    """For each node, roughly the share of its elements that the results depend on."""
    passed_on, picked = [0.0] * len(graph.nodes), [0.0] * len(graph.nodes)
    shares = [1.0] * len(graph.nodes)
    for root in graph.roots:
        passed_on[root] = 1.0
    for index, node in reversed(list(enumerate(graph.nodes))):
        share = shares[index] = min(1.0, passed_on[index] + picked[index])
        for at, arg in enumerate(node.args):
            size = graph.nodes[arg].type.size
            if node.op in _PICKING and not at and size:
                picked[arg] += share * node.type.size / size
            else:
                passed_on[arg] = max(passed_on[arg], share if node.type.size >= size or node.op in _SUMMING else 1.0)
    return shares


class SliceTravel:
    def __init__(self, graph: Graph) -> None:
        self._shares = shares_read(graph)
        self._steps: dict[ENode, int] = {}

    def _idle_steps(self, causes: Sequence[ENode]) -> int:
        """How many steps that saved nothing the slice at the root of a match will have taken."""
        if len(causes) < 2 or causes[0].op != "Slice":
            return 0
        root = causes[0]
        if root not in self._steps:
            self._steps[root] = self._idle_steps(root.causes)
        return self._steps[root] + (self._shares[causes[1].anchor] >= _MOSTLY_READ)

    def is_too_far(self, causes: Sequence[ENode]) -> bool:
        return self._idle_steps(causes) > _STEPS_THAT_SAVE_NOTHING
