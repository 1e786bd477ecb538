"""An op without one of its axes, and with one more. Moving, cutting and stacking an axis are all made of these two."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from egraph_xla.ir import einsum
from egraph_xla.ir.graph import STRUCTURAL, Node
from egraph_xla.ir.types import Shape, TensorType
from egraph_xla.ops import OPS
from egraph_xla.restructuring.editor import Editor

FIRST, LAST = 0, -1

# What each attribute is, for the ops that need no more said: an "axis" or the "axes" of the first operand, or a list
# with an item for each axis, given here by the item for an axis that the op leaves alone.
_WHOLE = "whole"  # that item is the axis's length
_ATTRIBUTES: dict[str, tuple[Any, ...]] = {
    "Slice": (0, _WHOLE, 1),
    "Pad": (0, 0, 0),
    "Reverse": ("axes",),
    "Concatenate": ("axis",),
    "DynamicSlice": ("axis", None),
    "DynamicUpdateSlice": ("axis",),
    "Reduce": (None, "axes"),
    "ArgMax": ("axis", None),
    "ArgMin": ("axis", None),
    "Materialize": (),
}
_SCALAR_OPERAND = {"Pad": 1, "DynamicSlice": 1, "DynamicUpdateSlice": 2}
_REDUCING = ("Reduce", "ArgMax", "ArgMin")
_LABELLED = ("DotGeneral", "WideDot", "Gather")


class Slab(NamedTuple):
    """What an op does at each place of one axis of its result."""

    axes: tuple[int | None, ...]  # where each operand has that axis, if it does
    attrs: tuple[Any, ...]


def _is_elementwise(node: Node, operands: Sequence[TensorType]) -> bool:
    return OPS[node.op].elementwise or (node.op == "BitcastConvert" and node.type.shape == operands[0].shape)


def _dropped(items: Sequence[Any], at: int) -> tuple[Any, ...]:
    return (*items[:at], *items[at + 1 :])


def slab(node: Node, operands: Sequence[TensorType], axis: int) -> Slab | None:
    """None unless the places of `axis` are computed apart, and alike."""
    if node.op in STRUCTURAL or node.type.parts or not operands:
        return None
    shape, x = node.type.shape, operands[0].shape
    if _is_elementwise(node, operands):
        return Slab((axis,) * len(operands), node.attrs)
    if node.op in ("BroadcastInDim", "Transpose", "Reshape"):
        return _slab_of_view(node, x, axis)
    if node.op in _LABELLED:
        *own, result = einsum.parse(node.attrs[0])
        axes = tuple(labels.index(result[axis]) if result[axis] in labels else None for labels in own)
        spec = einsum.spec_of(*(einsum.without(labels, [result[axis]]) for labels in (*own, result)))
        return Slab(axes, (spec, *node.attrs[1:]))
    if node.op not in _ATTRIBUTES:
        return None
    kinds = _ATTRIBUTES[node.op]
    named = [a for kind, attr in zip(kinds, node.attrs, strict=True) for a in _axes_in(kind, attr)]
    source = einsum.without(range(len(x)), named)[axis] if node.op in _REDUCING else axis
    attrs = []
    for kind, attr in zip(kinds, node.attrs, strict=True):
        if kind in ("axis", "axes"):
            lowered = tuple(own - (own > source) for own in _axes_in(kind, attr))
            attr = lowered if kind == "axes" else lowered[0]
        elif kind is not None:
            if attr[source] != (x[source] if kind == _WHOLE else kind):
                return None
            attr = _dropped(attr, source)
        attrs.append(attr)
    if source in named or x[source] != shape[axis]:
        return None
    return Slab(tuple(None if at == _SCALAR_OPERAND.get(node.op) else source for at in range(len(operands))), (*attrs,))


def _axes_in(kind: Any, attr: Any) -> Shape:
    return tuple(attr) if kind == "axes" else (attr,) if kind == "axis" else ()


def _slab_of_view(node: Node, x: Shape, axis: int) -> Slab | None:
    shape, rest = node.type.shape, _dropped(node.type.shape, axis)
    if node.op == "Transpose":
        source = node.attrs[0][axis]
        return Slab((source,), (tuple(own - (own > source) for own in _dropped(node.attrs[0], axis)),))
    if node.op == "BroadcastInDim":
        source = node.attrs[0].index(axis) if axis in node.attrs[0] else None
        if source is not None and x[source] != shape[axis]:
            return None
        return Slab((source,), (tuple(own - (own > axis) for own in node.attrs[0] if own != axis), rest))
    before = node.type.with_shape(shape[:axis]).size
    same = (at for at, size in enumerate(x) if size == shape[axis] and node.type.with_shape(x[:at]).size == before)
    return next((Slab((source,), (rest,)) for source in same), None)


def can_batch(node: Node, operands: Sequence[TensorType], varies: Sequence[bool]) -> bool:
    """`varies` says which operands have the new axis."""
    if node.op in STRUCTURAL or node.type.parts or not all(type.size for type in (node.type, *operands)):
        return False
    if node.op in _SCALAR_OPERAND and varies[_SCALAR_OPERAND[node.op]]:
        return node.op == "DynamicSlice" and node.attrs[1] == 1
    views = ("BroadcastInDim", "Transpose", "Reshape")
    return node.op in (*_ATTRIBUTES, *_LABELLED, *views) or _is_elementwise(node, operands)


class Batcher(NamedTuple):
    """Builds ops with a new axis of `length`, which is FIRST or LAST in each value that has it."""

    editor: Editor
    length: int
    place: int

    def _with(self, items: Sequence[Any], item: Any) -> tuple[Any, ...]:
        return (item, *items) if self.place == FIRST else (*items, item)

    def _shifted(self, axes: Sequence[int]) -> Shape:
        return tuple(axis + (self.place == FIRST) for axis in axes)

    def _new_axis(self, rank: int) -> int:
        return 0 if self.place == FIRST else rank

    def spread(self, x: int) -> int:
        """A value that is the same at each place."""
        shape = self.editor.type_of(x).shape
        return self.editor.broadcast(x, self._shifted(range(len(shape))), self._with(shape, self.length))

    def make(self, op: str, args: Sequence[int], varies: Sequence[bool], attrs: tuple[Any, ...]) -> int:
        editor = self.editor
        if not any(varies):
            return self.spread(editor.make(op, args, *attrs))
        rank = editor.type_of(args[0]).rank - varies[0]
        if op in _LABELLED:
            *own, result = einsum.parse(attrs[0])
            labels = [self._with(labels, 0) if has else labels for labels, has in zip(own, varies, strict=True)]
            return editor.make(op, args, einsum.spec_of(labels[0], labels[1], self._with(result, 0)), *attrs[1:])
        if op == "DynamicSlice" and varies[1]:
            return self._rows(args, varies[0], rank, attrs[0])
        if op == "Reshape":
            return editor.reshape(args[0], self._with(attrs[0], self.length))
        if op == "Transpose":
            return editor.make(op, args, self._with(self._shifted(attrs[0]), self._new_axis(rank)))
        if op == "BroadcastInDim":
            axes = self._with(self._shifted(attrs[0]), self._new_axis(len(attrs[1])))
            return editor.broadcast(args[0], axes, self._with(attrs[1], self.length))
        scalar = _SCALAR_OPERAND.get(op)
        args = [arg if varies[at] or at == scalar else self.spread(arg) for at, arg in enumerate(args)]
        kinds = _ATTRIBUTES.get(op, (None,) * len(attrs))
        return editor.make(op, args, *(self._attribute(kind, attr) for kind, attr in zip(kinds, attrs, strict=True)))

    def _attribute(self, kind: Any, attr: Any) -> Any:
        if kind in ("axis", "axes"):
            return self._shifted(attr) if kind == "axes" else self._shifted([attr])[0]
        return attr if kind is None else self._with(attr, self.length if kind == _WHOLE else kind)

    def _rows(self, args: Sequence[int], table_varies: bool, rank: int, axis: int) -> int:
        """A slice of one row from a start that varies is a gather."""
        own = tuple(range(rank))
        spec = einsum.spec_of(self._with(own, "n") if table_varies else own, "n", self._with(_dropped(own, axis), "n"))
        rows = self.editor.make("Gather", args, spec)
        shape, at = self.editor.type_of(rows).shape, self._shifted([axis])[0]
        return self.editor.reshape(rows, (*shape[:at], 1, *shape[at:]))
