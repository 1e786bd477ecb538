"""Folds a long leading axis before it is reduced. Some versions of XLA reduce such an axis at half speed."""

import functools

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.graph import Graph, Node
from egraph_xla.restructuring.editor import Editor

_FEWEST_ELEMENTS, _SHORTEST_AXIS, _SHORTEST_ROW = 1 << 15, 64, 32
_FOLDS = (8, 10, 12, 7, 9, 11, 6, 5)


def with_reductions_folded(graph: Graph) -> Graph | None:
    if any(scope.partitioned for scope in graph.scopes):
        return None
    editor, moved, changed = Editor(graph.scopes), list[int](), False
    for node in graph.nodes:
        args = [moved[arg] for arg in node.args]
        folded = _folded(editor, node, args[0]) if node.op == "Reduce" else None
        changed |= folded is not None
        moved.append(editor.copy(node, args if folded is None else [folded]))
    return editor.finished(graph, moved) if changed else None


def _folded(editor: Editor, node: Node, x: int) -> int | None:
    (combiner, over), type = node.attrs, editor.type_of(x)
    is_wanted = over and type.rank - 1 not in over and type.size >= _FEWEST_ELEMENTS and DTYPES[type.dtype].bits >= 32
    if not is_wanted or type.shape[-1] < _SHORTEST_ROW:
        return None
    axis = max(over, key=type.shape.__getitem__)
    length = type.shape[axis]
    folds = next((count for count in _FOLDS if length % count == 0), None)
    if length < _SHORTEST_AXIS or not folds:
        return None
    editor.origin, rows = node.origin, length // folds

    def part(start: int) -> int:
        starts = tuple(start * (own == axis) for own in range(type.rank))
        limits = (*type.shape[:axis], start + rows, *type.shape[axis + 1 :])
        return editor.make("Slice", [x], starts, limits, (1,) * type.rank)

    whole = functools.reduce(lambda a, b: editor.make(combiner, [a, b]), map(part, range(0, length, rows)))
    return editor.make("Materialize", [whole])
