"""Gathers and scatters of blocks, as those of one axis"""

import math
from typing import Any

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import integer_range
from egraph_xla.ir.types import Shape, TensorType
from egraph_xla.language.helpers.builders import Labels, arrange, convert, flatten, index, reorder, reshape
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term, make, splat
from egraph_xla.ops.blocks import Blocks

_MERGED = "merged"


def _merged_axes(x: Term, blocks: Blocks, array: Shape) -> tuple[Shape, Shape]:
    """The axes of `x` that a block takes only a part of, and the labels of `x` once those are one."""
    sizes = blocks.sizes(x.type.rank, array)
    partial = [
        axis
        for axis, size in enumerate(x.type.shape)
        if axis in blocks.collapsed or (axis not in blocks.batching and sizes[axis] < size)
    ]
    if not partial or math.prod(x.type.shape[axis] for axis in partial) >= 2**31:
        raise Reject
    return tuple(partial), tuple(axis for axis in range(x.type.rank) if axis not in partial[1:])


@helper()
def merged_for_blocks(x: Term, blocks: Any, array: Shape) -> Term:
    """`x` with one axis for all that its blocks take only a part of. `array` is the shape of the blocks."""
    partial, labels = _merged_axes(x, Blocks(*blocks), array)
    return flatten(x, tuple(range(x.type.rank)), *(partial if axis in partial else (axis,) for axis in labels))


@helper()
def split_for_blocks(merged: Term, x: Term, blocks: Any, array: Shape) -> Term:
    """The inverse of `merged-for-blocks`, to the shape of `x`."""
    partial, labels = _merged_axes(x, Blocks(*blocks), array)
    order = tuple(own for axis in labels for own in (partial if axis in partial else (axis,)))
    return reorder(reshape(merged, tuple(x.type.shape[axis] for axis in order)), order, tuple(range(x.type.rank)))


@helper()
def places_of_blocks(x: Term, starts: Term, blocks: Any, array: Shape, drops: bool) -> tuple[Term, str]:
    """The indices into `merged-for-blocks` of the blocks' elements, and their spec. A block that does not fit is
    clamped, or with `drops` gets -1."""
    blocks = Blocks(*blocks)
    partial, merged = _merged_axes(x, blocks, array)
    sizes, outer = blocks.sizes(x.type.rank, array), blocks.of_starts(len(array))
    counted = dict(zip(blocks.kept(x.type.rank), blocks.window, strict=True))
    counted |= {axis: outer[other] for axis, other in zip(blocks.batching, blocks.starts_batching, strict=True)}
    # Blocks come before their elements, which is the order in which a scatter applies them.
    labels = (*outer, *(counted[axis] for axis in partial if axis in counted))
    shape = tuple(array[label] for label in labels)
    steps = {axis: math.prod(x.type.shape[own] for own in partial[at + 1 :]) for at, axis in enumerate(partial)}
    first, fits = (splat(value, TensorType(own, starts.type.shape[:-1])) for value, own in ((0, "s32"), (1, "pred")))
    for at, axis in enumerate(blocks.indexed):
        start = index(starts, (starts.type.rank - 1,), (at,))
        last = min(x.type.shape[axis] - sizes[axis], integer_range(start.type.dtype)[1])
        inside = make("Minimum", make("Maximum", start, 0), last)
        fits = make("And", fits, make("Compare", inside, start, "EQ"))
        first = make("Add", first, make("Multiply", convert(inside, "s32"), steps.get(axis, 0)))
    places = arrange(first, outer, labels, shape)
    for axis in einsum.among(partial, list(counted)):
        places = make(
            "Add", places, make("Multiply", make("Iota", "s32", shape, labels.index(counted[axis])), steps[axis])
        )
    if drops:
        places = make("Select", arrange(fits, outer, labels, shape), places, -1)
    own: Labels = tuple(_MERGED if axis in partial else counted[axis] for axis in merged)
    return places, einsum.spec_of(own, labels, range(len(array)))
