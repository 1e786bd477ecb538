"""Follows an array's elements through views by their strides, so that no array is built, however large."""

from collections.abc import Iterable, Sequence

from egraph_xla.ir.graph import Node
from egraph_xla.ir.types import Shape
from egraph_xla.ops.services import need

# A number for each element, in row-major order, as nested loops: the length and the step of each, outermost first.
Numbering = list[tuple[int, int]]


def numbered(shape: Shape, axes: Shape) -> Numbering:
    """Each element's place among those of `axes`."""
    steps, step = [0] * len(shape), 1
    for axis in reversed(axes):
        steps[axis], step = step, step * shape[axis]
    return _merged(zip(shape, steps, strict=True))


def viewed(numbering: Numbering, operand: Shape, view: Node) -> Numbering:
    """That of a view's result, from that of its operand. Raises Unmodelled if loops cannot express it."""
    if view.op == "Reshape":
        return numbering
    by_axis = _by_axis(numbering, operand)
    if view.op == "Transpose":
        return _merged(loop for axis in view.attrs[0] for loop in by_axis[axis])
    need(view.op == "BroadcastInDim")
    given = {axis: loops for axis, loops in zip(view.attrs[0], by_axis, strict=True) if loops}
    return _merged(loop for axis, size in enumerate(view.type.shape) for loop in given.get(axis, [(size, 0)]))


def _merged(loops: Iterable[tuple[int, int]]) -> Numbering:
    """The fewest loops, so that equal numberings are equal lists."""
    merged: Numbering = []
    for length, step in loops:
        if merged and merged[-1][1] == length * step:
            merged[-1] = merged[-1][0] * length, step
        elif length != 1:
            merged.append((length, step))
    return merged


def _by_axis(numbering: Numbering, shape: Shape) -> Sequence[Numbering]:
    need(all(shape))
    left, found = numbering[::-1], []
    for size in shape:
        loops = []
        while size > 1:
            length, step = left.pop()
            taken = min(length, size)
            need(length % taken == size % taken == 0)
            loops.append((taken, step * length // taken))
            left += [(length // taken, step)] if taken < length else []
            size //= taken
        found.append(loops)
    return found
