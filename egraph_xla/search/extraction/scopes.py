"""Where in a program the nodes of an e-graph can run."""

from egraph_xla.ir.graph import FLOATING, STRUCTURAL, Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import OPS, Trait
from egraph_xla.search.saturation.egraph import ENode


class Classes:
    """An e-graph's classes, the scope of each, and the nodes that can run there."""

    def __init__(self, graph: Graph, nodes: dict[int, list[ENode]]) -> None:
        self._graph, self.nodes = graph, nodes
        self.scopes = _class_scopes(graph, nodes)
        self.in_scope = [
            node
            for eclass, own in nodes.items()
            if eclass in self.scopes
            for node in own
            if self.scope_of(node) == self.scopes[eclass]
        ]

    def scope_of(self, node: ENode) -> int | None:
        return _scope_of(self._graph, node, self.scopes)

    def without(self, unwanted: set[ENode]) -> "Classes":
        """Scopes are found again, since an unwanted node may be all that let its class leave a loop."""
        if not unwanted:
            return self
        return Classes(self._graph, {c: [n for n in own if n not in unwanted] for c, own in self.nodes.items()})


def is_local(op: str, operands: tuple[TensorType, ...], result: TensorType) -> bool:
    """Whether each device can compute its share of an op from its own, however the values are sharded."""
    if op == "Reshape":
        return [size for size in operands[0].shape if size != 1] == [size for size in result.shape if size != 1]
    return Trait.LOCAL in OPS[op].traits


def _scope_of(graph: Graph, node: ENode, scopes: dict[int, int]) -> int | None:
    """The outermost scope that sees all of a node's operands, if there is one."""
    if node.op in STRUCTURAL:
        return int(node.attrs[0])
    try:
        unseen = {scopes[arg] for arg in node.args} | {FLOATING}
    except KeyError:
        return None
    if len(unseen) <= 2:
        return max(unseen)
    scope = inner = max(unseen)
    while scope != FLOATING:
        unseen.discard(scope)
        scope = graph.scopes[scope].parent
    return inner if len(unseen) == 1 else None


def _class_scopes(graph: Graph, classes: dict[int, list[ENode]]) -> dict[int, int]:
    """The outermost scope in which each class can be computed."""
    scopes: dict[int, int] = {}
    users: dict[int, list[ENode]] = {}
    pending = [node for nodes in reversed(classes.values()) for node in nodes]
    for node in pending:
        for arg in node.args:
            users.setdefault(arg, []).append(node)
    while pending:
        node = pending.pop()
        scope = _scope_of(graph, node, scopes)
        if scope is not None and scope < scopes.get(node.eclass, len(graph.scopes)):
            scopes[node.eclass] = scope
            pending += users.get(node.eclass, ())
    return scopes
