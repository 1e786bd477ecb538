"""Where in a program the nodes of an e-graph can run."""

from egraph_xla.ir.graph import FLOATING, STRUCTURAL, Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import OPS
from egraph_xla.saturation.egraph import EGraph, ENode


class Classes:
    """A saturated e-graph's classes, the scope of each, and the nodes that can run there."""

    def __init__(self, egraph: EGraph) -> None:
        self.nodes = egraph.classes()
        self.scopes = _class_scopes(egraph.graph, self.nodes)
        self.in_scope = [
            node
            for eclass, own in self.nodes.items()
            if eclass in self.scopes
            for node in own
            if _scope_of(egraph.graph, node, self.scopes) == self.scopes[eclass]
        ]


def is_local(op: str, operands: tuple[TensorType, ...], result: TensorType) -> bool:
    """Whether each device can compute its share of an op from its own, however the values are sharded."""
    if op == "Reshape":
        return [size for size in operands[0].shape if size != 1] == [size for size in result.shape if size != 1]
    return OPS[op].elementwise or op in ("BroadcastInDim", "Transpose")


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
