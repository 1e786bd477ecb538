"""The part of a program that some patches change, with what XLA would fuse it with, as a program of its own."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from egraph_xla.costs.fusion import ALIASES, IN_PLACE, KERNELS, fusion_of
from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.ir.graph import FLOATING, PARAMETER, ROOT, STRUCTURAL, Graph, GraphBuilder, Node, behind
from egraph_xla.ops import Trait, ops_with
from egraph_xla.search.patches import Overlay, Patch
from egraph_xla.tuning import policy
from egraph_xla.tuning.synthetic_inputs import SMALL_INTEGERS

_LIBRARIES, _VIEWS = ops_with(Trait.LIBRARY), ops_with(Trait.VIEW)


class Cutout(NamedTuple):
    before: Graph
    after: Graph
    runs: float  # in one call of the program


class Cutter:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._scopes, self._weights = graph, graph.node_scopes(), graph.scope_weights()
        self._stored, self._roots = fusion_of(graph).stored, set(graph.roots)
        self._users: list[list[int]] = [[] for _ in graph.nodes]
        for index, node in enumerate(graph.nodes):
            for arg in node.args:
                self._users[arg].append(index)

    def cut(self, before: Overlay, after: Overlay, differing: Sequence[Patch]) -> Cutout | None:
        """None if the two differ in nothing that can run alone. Raises CycleError."""
        nodes, overlays = self._graph.nodes, (before, after)
        removed = {old for patch in differing for old in patch.removed if nodes[old].op not in STRUCTURAL}
        replaced = sorted(removed & {old for patch in differing for old in patch.replaces})
        scopes = [*(self._scopes[old] for old in removed), *(s for patch in differing for s in patch.scopes.values())]
        runs = max((self._weights[scope] for scope in scopes), default=1.0)
        ends = {*replaced, *self._users_in_fusion(replaced, removed, overlays)}
        region = removed | ends
        outputs = [
            old
            for old in sorted(ends)
            if (old in self._roots or not region.issuperset(self._users[old]))
            and not (nodes[old].type.parts or self._is_rare(self._scopes[old], runs))
        ]
        read = [arg for old in sorted(region) for arg in nodes[old].args]
        read += [arg for patch in differing for node in patch.nodes.values() for arg in node.args if arg >= 0]
        region |= self._operands_in_fusion(read, region, runs)
        if not outputs:
            return None
        return Cutout(self._built(before, region, outputs, runs), self._built(after, region, outputs, runs), runs)

    def _is_rare(self, scope: int, runs: float) -> bool:
        return scope != FLOATING and self._weights[scope] * policy.RARE <= runs

    def _users_in_fusion(self, replaced: list[int], removed: Collection[int], overlays: Sequence[Overlay]) -> set[int]:
        nodes, found = self._graph.nodes, set[int]()
        pending = deque(old for old in replaced if nodes[old].type.parts or not _is_from_kernel(old, overlays))
        while pending:
            old = pending.popleft()
            # XLA folds a transpose into the product that reads it.
            is_view = any(overlay.node(overlay.resolve(old)).op in _VIEWS for overlay in overlays)
            for user in self._users[old]:
                op = nodes[user].op
                fuses = op not in STRUCTURAL and op not in IN_PLACE and (is_view or op not in _LIBRARIES)
                has_room = len(found) < policy.MOST_NEIGHBOURS and self._scopes[user] == self._scopes[old]
                if user not in removed and user not in found and (op == "Part" or (fuses and has_room)):
                    found.add(user)
                    if nodes[user].type.parts or not (self._stored[user] or op == "Part"):
                        pending.append(user)
        return found

    def _operands_in_fusion(self, read: Iterable[int], region: Collection[int], runs: float) -> set[int]:
        nodes, found, pending = self._graph.nodes, set[int](), deque(read)
        while pending and len(found) < policy.MOST_NEIGHBOURS:
            old = pending.popleft()
            node = nodes[old]
            if old in region or old in found or node.op in STRUCTURAL or node.op in KERNELS or node.op == "Part":
                continue
            if node.op in _VIEWS or not (self._stored[old] or self._is_rare(self._scopes[old], runs)):
                found.add(old)
                pending += node.args
        return found

    def _built(self, overlay: Overlay, region: Collection[int], outputs: list[int], runs: float) -> Graph:
        def is_given(number: int) -> bool:
            node = overlay.node(number)
            scope = overlay.new_scopes[number] if number < 0 else self._scopes[number]
            if node.op in STRUCTURAL or node.op == "ClosedOver":
                return True
            if node.op == "Constant":
                return (
                    is_inexact(node.type.dtype)
                    and node.type.size > policy.LARGEST_INLINE
                    and not node.attrs[0].is_splat
                )
            if node.type.parts or scope == FLOATING:
                return False
            return (self._is_rare(scope, runs) and node.op != "BroadcastInDim") or not (number < 0 or number in region)

        builder, places, parameters = GraphBuilder(), dict[int, int](), 0
        roots = [overlay.resolve(old) for old in outputs]
        for number in overlay.postorder(roots, lambda number: () if is_given(number) else overlay.operands(number)):
            node = overlay.node(number)
            if is_given(number):
                places[number] = builder.add(Node(PARAMETER, (), (ROOT, parameters), node.type))
                parameters += 1
            else:
                places[number] = builder.add(node._replace(args=tuple(places[x] for x in overlay.operands(number))))
        # What is only reshaped would be copied to be a result.
        results = dict.fromkeys(behind(builder.nodes, places[root], ("Reshape",)) for root in roots)
        return Graph(tuple(builder.nodes), tuple(results)).pruned()


def _is_from_kernel(old: int, overlays: Sequence[Overlay]) -> bool:
    def source(overlay: Overlay) -> str:
        number = overlay.resolve(old)
        while overlay.node(number).op in ALIASES:
            number = overlay.operands(number)[0]
        return overlay.node(number).op

    return all(source(overlay) in KERNELS for overlay in overlays)


def index_bound(graphs: Sequence[Graph]) -> int:
    """The length of the shortest axis that is indexed."""
    lengths = []
    for graph in graphs:
        for node in graph.nodes:
            if node.op in ("Gather", "Scatter", "ScatterAdd", "ScatterEach"):
                labels, result = node.attrs[0].split(",")[0], node.attrs[0].split("->")[1]
                shape = graph.nodes[node.args[0]].type.shape
                lengths += [size for label, size in zip(labels, shape, strict=True) if label not in result]
            elif node.op in ("GatherPoints", "GatherBlocks", "ScatterBlocks"):
                lengths.append(max(graph.nodes[node.args[0]].type.shape))
    return max(1, min(lengths, default=SMALL_INTEGERS))
