"""Shrinks a cut-out that is too large or too slow to time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from egraph_xla.ir.graph import PARAMETER, Graph, Node
from egraph_xla.ir.types import Literal
from egraph_xla.ops import ShapeError, infer
from egraph_xla.tuning import policy
from egraph_xla.tuning.cutouts import Cutout


def scaled_down(cutout: Cutout, is_too_large: Callable[[Graph], bool]) -> Cutout | None:
    """Halves the longest axis that both forms allow, until they are small enough. None if they never are."""
    while is_too_large(cutout.before) or is_too_large(cutout.after):
        sizes = {size for node in cutout.before.nodes if node.op == PARAMETER for size in node.type.shape}
        for size in sorted((size for size in sizes if size >= policy.SHORTEST_HALVED), reverse=True):
            try:
                cutout = Cutout(_halved(cutout.before, size), _halved(cutout.after, size), cutout.runs)
                break
            except ShapeError:
                continue
        else:
            return None
    return cutout


def _halved(graph: Graph, size: int) -> Graph:
    def shrunk(value: Any) -> Any:
        if isinstance(value, Literal):
            type = shrunk(value.type)
            if type != value.type and not value.is_splat:
                raise ShapeError("a constant has the axis")
            return Literal(type, value.data)
        if isinstance(value, tuple):
            parts = map(shrunk, value)
            return value._make(parts) if hasattr(value, "_make") else tuple(parts)
        return value // size * (size // 2) if isinstance(value, int) and value and value % size == 0 else value

    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op == PARAMETER:
            nodes.append(node._replace(type=shrunk(node.type)))
        else:
            attrs = shrunk(node.attrs)
            type = infer(node.op, tuple(nodes[arg].type for arg in node.args), attrs)
            nodes.append(node._replace(attrs=attrs, type=type))
    return replace(graph, nodes=tuple(nodes))
