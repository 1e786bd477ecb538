"""A node without one of its axes, and with one more. Moving, cutting and stacking an axis are all made of these two."""

from collections.abc import Sequence
from typing import Any

from egraph_xla.ir import einsum
from egraph_xla.ir.graph import STRUCTURAL, Node
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import OPS
from egraph_xla.ops.batching import Batching, NewAxis, Unbatched, dropped
from egraph_xla.transforms.editor import Editor


def _rule(node: Node, operands: Sequence[TensorType]) -> Batching | None:
    rule = None if node.op in STRUCTURAL or not operands else OPS[node.op].batching
    return rule if rule and rule.fits(node.type.shape, operands[0].shape) else None


def unbatch(node: Node, operands: Sequence[TensorType], axis: int) -> Unbatched | None:
    """None unless the places of `axis` are computed apart, and alike."""
    rule = _rule(node, operands)
    return rule.unbatch(node.type.shape, [x.shape for x in operands], node.attrs, axis) if rule else None


def can_batch(node: Node, operands: Sequence[TensorType], varies: Sequence[bool]) -> bool:
    """`varies` says which operands have the new axis."""
    if not (rule := _rule(node, operands)) or not all(type.size for type in (node.type, *operands)):
        return False
    return rule.scalar is None or not varies[rule.scalar] or (node.op == "DynamicSlice" and node.attrs[1] == 1)


class Batcher:
    """Builds ops with a new axis of `length`, which is FIRST or LAST in each value that has it."""

    def __init__(self, editor: Editor, length: int, place: int) -> None:
        self._editor, self._new = editor, NewAxis(length, place)

    def spread(self, x: int) -> int:
        """A value that is the same at each place."""
        shape, new = self._editor.type_of(x).shape, self._new
        return self._editor.broadcast(x, new.shifted(range(len(shape))), new.added(shape, new.length))

    def make(self, op: str, args: Sequence[int], varies: Sequence[bool], attrs: tuple[Any, ...]) -> int:
        if not any(varies):
            return self.spread(self._editor.make(op, args, *attrs))
        if op == "DynamicSlice" and varies[1]:
            return self._rows(args, varies[0], attrs[0])
        rule = OPS[op].batching
        assert rule
        stays = [own or at == rule.scalar or not rule.spreads for at, own in enumerate(varies)]
        args = [arg if own else self.spread(arg) for arg, own in zip(args, stays, strict=True)]
        return self._editor.make(op, args, *rule.batch(self._new, varies, attrs))

    def _rows(self, args: Sequence[int], table_varies: bool, axis: int) -> int:
        """A slice of one row from a start that varies is a gather."""
        editor, new = self._editor, self._new
        own = tuple(range(editor.type_of(args[0]).rank - table_varies))
        spec = einsum.spec_of(new.added(own, "n") if table_varies else own, "n", new.added(dropped(own, axis), "n"))
        rows = editor.make("Gather", args, spec)
        shape, (at,) = editor.type_of(rows).shape, new.shifted([axis])
        return editor.reshape(rows, (*shape[:at], 1, *shape[at:]))
