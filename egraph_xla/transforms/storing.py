"""Stores values that XLA would fuse into their users at a loss."""

from collections import defaultdict
from itertools import islice

from egraph_xla.costs import regions
from egraph_xla.costs.fusion import fusion_of
from egraph_xla.ir.graph import FLOATING, Graph, Node
from egraph_xla.ops import OPS, Trait, ops_with
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.transform import RARELY_LOSES, Context, Transform

_VIEWS, _FUNCTIONS = ops_with(Trait.VIEW | Trait.GENERATOR), ops_with(Trait.APPROXIMATE)
# Of a store that is harmless without a race. A smaller one in a loop can keep XLA from compiling that loop whole.
_LEAST_BYTES_IN_A_LOOP, _MOST_BYTES = 16 << 10, 8 << 20
_LARGEST_CONE, _MOST_WAYS = 64, 256

Reads = dict[int, float]  # how many elements are computed, for each fusion and each way from there


def _with_repeated_work_stored(graph: Graph, context: Context) -> Graph | None:
    """XLA fuses a cheap op into each user, and within a fusion computes it anew for each place that reads it.

    A stencil of a stencil, or slices of concatenations of slices, thus multiply the work at each step.
    """
    if any(scope.partitioned for scope in graph.scopes):
        return None
    nodes, repeated = graph.nodes, sorted(_repeated(graph, _within_functions(graph, context.source)))
    weights, scopes = graph.scope_weights(), graph.node_scopes()

    def is_harmless(index: int) -> bool:
        return _LEAST_BYTES_IN_A_LOOP * (weights[scopes[index]] > 1) <= nodes[index].type.nbytes <= _MOST_BYTES

    fitting = (index for index in repeated if context.is_raced or is_harmless(index))
    if not (chosen := {index for index in fitting if context.sites.admit(nodes[index].origin)}):
        return None
    editor, moved = Editor(graph.scopes), list[int]()
    for index, node in enumerate(nodes):
        moved.append(editor.copy(node, [moved[arg] for arg in node.args]))
        if index in chosen:
            editor.origin = node.origin
            moved[-1] = editor.make("Materialize", [moved[-1]])
    return editor.finished(graph, moved)


REPEATED_WORK = Transform(
    "store-repeated-work",
    "Store the values that XLA would compute many times over.",
    _with_repeated_work_stored,
    RARELY_LOSES,
    is_for_xla=True,
)


def _is_fused(node: Node, is_stored: bool, scope: int) -> bool:
    return not (is_stored or node.op in _VIEWS or scope == FLOATING)


class _Cones:
    """Each node's ops since the last stored values. What is broadcast costs next to nothing."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._cones = graph.nodes, list[set[int]]()
        self._work = [regions.cheap_ops_to_fuse(node.op) for node in graph.nodes]

    def work_of_next(self, stored: list[bool]) -> int:
        """On each element of the next node in order, given which of the earlier ones are stored."""
        node, cone = self._nodes[len(self._cones)], {len(self._cones)}
        for arg in () if node.op == "BroadcastInDim" else node.args:
            cone |= self._cones[arg] if not stored[arg] and len(cone) < _LARGEST_CONE else set()
        self._cones.append(cone)
        return sum([self._work[at] for at in cone])


def _within_functions(graph: Graph, source: Graph) -> set[int]:
    """The inner steps of their forms. A store there changes which products fuse with sums, at that place only."""
    functions = {node.origin for node in source.nodes if node.op in _FUNCTIONS}
    results = {arg for node in graph.nodes if node.origin not in functions for arg in node.args}
    return {index for index, node in enumerate(graph.nodes) if node.origin in functions} - results


def _repeated(graph: Graph, unstorable: set[int]) -> set[int]:
    """A store spares less once an earlier one is made, as along the two words of a hash, so each is priced again."""
    stored, chosen = list(fusion_of(graph).stored), set[int]()
    repeats, cones = _candidates(graph, stored, unstorable), _Cones(graph)
    for index, node in enumerate(graph.nodes):
        work = cones.work_of_next(stored)
        if index in repeats and repeats[index] * work > regions.cheap_ops_to_store(node.type):
            stored[index] = True
            chosen.add(index)
    return chosen


def _candidates(graph: Graph, stored: list[bool], unstorable: set[int]) -> dict[int, float]:
    """From the results backwards. Each has the number of its elements that would be computed again."""
    cones, scopes, repeats = _Cones(graph), graph.node_scopes(), dict[int, float]()
    work = [cones.work_of_next(stored) for _ in graph.nodes]
    reads: dict[int, Reads] = defaultdict(dict)
    for index, node in reversed(list(enumerate(graph.nodes))):
        own, size = reads.pop(index, {}), node.type.size
        is_storable = index not in unstorable and _is_fused(node, stored[index], scopes[index])
        if is_storable and (again := sum(own.values()) - size) * work[index] > regions.cheap_ops_to_store(node.type):
            repeats[index] = again
        if stored[index] or index in repeats:
            own = {index: size}
        for at, arg in enumerate(node.args):
            if not stored[arg]:
                reads[arg] |= _passed_on(own, node, at, graph.nodes[arg].type.size)
    return repeats


def _passed_on(reads: Reads, node: Node, at: int, size: int) -> Reads:
    if node.op in ("Reshape", "BitcastConvert") or (node.op in OPS and OPS[node.op].elementwise):
        return reads
    # What a broadcast repeats is mostly hoisted out of the innermost loop.
    share = 1.0 if node.op == "Slice" else size / max(1, node.type.size)
    return {hash((way, node.op, node.attrs, at)): count * share for way, count in islice(reads.items(), _MOST_WAYS)}
