"""Gives a long elementwise kernel long rows.

XLA loops over a last axis innermost. LLVM writes a short loop out and vectorises the one around it, but only if its
body is short too. So a hash or an inverse error function over rows of three runs one element at a time.
"""

import functools

from egraph_xla.costs import regions
from egraph_xla.costs.fusion import fusion_of
from egraph_xla.ir.graph import FLOATING, Graph
from egraph_xla.ir.types import Shape, TensorType
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.work import VECTOR
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.transform import RARELY_LOSES, Context, Transform

_EACH_ELEMENT = ops_with(Trait.ELEMENTWISE) | {"BitcastConvert"}
_SHORTEST_KERNEL, _MOST_WRITTEN_OUT = 50, 600  # instructions
_FEWEST_ELEMENTS, _LEAST_GAIN = 256, 0.2  # the latter as a share of the elements, that now run in vectors
_VECTOR_BYTES = 32


def _with_long_rows(graph: Graph, context: Context) -> Graph | None:
    if any(scope.partitioned for scope in graph.scopes):
        return None
    stored, scopes = fusion_of(graph).stored, graph.node_scopes()
    editor, moved, turned = Editor(graph.scopes), list[int](), set[int]()
    for index, node in enumerate(graph.nodes):
        args = [moved[arg] for arg in node.args]
        is_kernel = stored[index] and node.op in _EACH_ELEMENT and scopes[index] != FLOATING
        order = _better_order(node.type) if is_kernel else None
        if node.op == "Materialize" and node.args[0] in turned:
            moved.append(args[0])
        elif order and (kernel := _long_kernel(graph, stored, index)) and context.sites.admit(node.origin):
            moved.append(_turned(editor, graph, kernel, order, moved))
            turned.add(index)
        else:
            moved.append(editor.copy(node, args))
    return editor.finished(graph, moved) if turned else None


LONG_ROWS = Transform(
    "turn-long-kernels",
    "Run a long kernel over short rows, such as a random draw of vectors, along its longest axis.",
    _with_long_rows,
    RARELY_LOSES,
    is_for_xla=True,
)


def _row(shape: Shape) -> int:
    return next((size for size in reversed(shape) if size > 1), 1)


def _better_order(type: TensorType) -> Shape | None:
    if type.size < _FEWEST_ELEMENTS:
        return None
    lanes = min(8, max(1, _VECTOR_BYTES * type.size // type.nbytes))

    def share_left_over(length: int) -> float:
        return 1.0 if length < VECTOR and length % lanes else length % lanes / length

    longest = max(range(type.rank), key=type.shape.__getitem__)
    gain = share_left_over(_row(type.shape)) - share_left_over(type.shape[longest])
    return (*(axis for axis in range(type.rank) if axis != longest), longest) if gain >= _LEAST_GAIN else None


def _long_kernel(graph: Graph, stored: list[bool], root: int) -> list[int]:
    """The elementwise ops that fuse into `root`, in order; or none if they are few."""
    nodes, shape = graph.nodes, graph.nodes[root].type.shape
    found, pending = set[int](), [root]
    while pending:
        node = nodes[index := pending.pop()]
        is_inside = node.op in _EACH_ELEMENT and all(nodes[arg].type.shape == shape for arg in node.args)
        if is_inside and node.type.shape == shape and index not in found and (index == root or not stored[index]):
            found.add(index)
            pending += node.args
    length = sum(regions.instructions(nodes[index].op) for index in found)
    return sorted(found) if length >= _SHORTEST_KERNEL and length * _row(shape) > _MOST_WRITTEN_OUT else []


def _turned(editor: Editor, graph: Graph, kernel: list[int], order: Shape, moved: list[int]) -> int:
    new: dict[int, int] = {}
    operand = functools.cache(lambda arg: editor.make("Transpose", [moved[arg]], order))
    for index in kernel:
        node = graph.nodes[index]
        editor.origin = node.origin
        new[index] = editor.make(node.op, [new[arg] if arg in new else operand(arg) for arg in node.args], *node.attrs)
    back = tuple(order.index(axis) for axis in range(len(order)))
    return editor.make("Transpose", [editor.make("Materialize", [new[kernel[-1]]])], back)
