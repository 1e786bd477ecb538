"""Computes the coordinates of points apart, so that no array has an axis of two to four places."""

import functools
from collections.abc import Callable

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.graph import Node
from egraph_xla.transforms.batching import unbatch
from egraph_xla.transforms.editor import Editor

_MOST_COMPONENTS = 4
_DEEPEST = 100


class Components:
    def __init__(self, editor: Editor, is_inside: Callable[[int], bool]) -> None:
        self._editor, self._is_inside = editor, is_inside
        self._known: dict[tuple[int, int, int], int] = {}

    def of_reduction(self, index: int) -> int:
        """The reduction with no short axis in its operand. Any other node is left as it is."""
        editor, node = self._editor, self._editor.nodes[index]
        if node.op != "Reduce" or DTYPES[node.type.dtype].bits < 32:
            return index
        (x,), (combiner, over), shape = node.args, node.attrs, editor.type_of(node.args[0]).shape
        axis = next((axis for axis, size in enumerate(shape) if 1 < size <= _MOST_COMPONENTS), None)
        if axis is None:
            return index
        parts = [self._component(x, axis, at, 0) for at in range(shape[axis])]
        rest = tuple(own - (own > axis) for own in over if own != axis)
        if axis in over:
            total = functools.reduce(lambda a, b: editor.make(combiner, [a, b]), parts)
            return editor.make("Reduce", [total], combiner, rest) if rest else total
        place = axis - sum(own < axis for own in over)
        column = (*node.type.shape[:place], 1, *node.type.shape[place + 1 :])
        columns = [editor.reshape(editor.make("Reduce", [part], combiner, rest), column) for part in parts]
        return functools.reduce(lambda a, b: editor.make("Concatenate", [a, b], place), columns)

    def _component(self, index: int, axis: int, at: int, depth: int) -> int:
        if (index, axis, at) not in self._known:
            editor, node = self._editor, self._editor.nodes[index]
            can_split = depth < _DEEPEST and self._is_inside(index)
            if can_split and (found := unbatch(node, [editor.type_of(arg) for arg in node.args], axis)):
                pairs = zip(node.args, found.axes, strict=True)
                args = [arg if own is None else self._component(arg, own, at, depth + 1) for arg, own in pairs]
                self._known[index, axis, at] = self._made(node, args, found.attrs)
            else:
                self._known[index, axis, at] = editor.index(index, axis, at)
        return self._known[index, axis, at]

    def _made(self, node: Node, args: list[int], attrs: tuple[object, ...]) -> int:
        self._editor.origin = node.origin
        return self._editor.make(node.op, args, *attrs)
