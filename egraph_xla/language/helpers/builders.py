"""Terms in their simplest form"""

import math
from collections.abc import Hashable
from functools import reduce

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Number, Shape
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Operator, Term, make, make_elementwise
from egraph_xla.ops import OPS

Labels = tuple[Hashable, ...]
_STACK_DEPTH = 4  # how many elementwise ops `parts` looks through


@helper()
def reshape(x: Term, shape: Shape) -> Term:
    """Like `Reshape`, but `x` itself if nothing changes. The other lower-case builders do likewise."""
    x = x.args[0] if x.op == "Reshape" else x
    return x if x.type.shape == shape else make("Reshape", x, shape)


@helper()
def squeeze(x: Term) -> Term:
    """`x` without its axes of size 1."""
    return reshape(x, tuple([size for size in x.type.shape if size != 1]))


def without_units(x: Term, labels: Labels) -> tuple[Term, Labels]:
    return squeeze(x), tuple([label for label, size in zip(labels, x.type.shape, strict=True) if size != 1])


@helper()
def arrange(x: Term, have: Labels, want: Labels, shape: Shape) -> Term:
    """`x`, whose axes are labelled `have`, transposed and broadcast to the labels `want` and to `shape`."""
    x, have = without_units(x, have)
    kept = [(label, size) for label, size in zip(want, shape, strict=True) if size != 1]
    want = tuple([label for label, _ in kept])
    ordered = einsum.among(want, have)
    if ordered != have:
        x = make("Transpose", x, einsum.positions(ordered, have))
    if ordered != want:
        x = make("BroadcastInDim", x, einsum.positions(ordered, want), tuple([size for _, size in kept]))
    return reshape(x, shape)


@helper()
def reorder(x: Term, have: Labels, want: Labels) -> Term:
    """`x`, whose axes are labelled `have`, with them in the order `want`."""
    return transpose(x, einsum.positions(want, have))


@helper()
def transpose(x: Term, order: Shape) -> Term:
    """`Transpose`."""
    return arrange(x, tuple(range(x.type.rank)), order, tuple([x.type.shape[axis] for axis in order]))


@helper()
def broadcast(x: Term, axes: Shape, shape: Shape) -> Term:
    """`BroadcastInDim`."""
    return arrange(x, axes, tuple(range(len(shape))), shape)


@helper()
def convert(x: Term, dtype: str) -> Term:
    """`Convert`."""
    return x if x.type.dtype == dtype else make("Convert", x, dtype)


@helper()
def widen(x: Term) -> Term:
    """`x` in f32 if it is a narrower float, so that it can be accumulated."""
    dtype = DTYPES[x.type.dtype]
    return convert(x, "f32") if dtype.kind == "float" and dtype.bits < 32 else x


@helper()
def elementwise(operator: Operator, *operands: Term) -> Term:
    """An elementwise op, computed without axes of size 1."""
    return reshape(make_elementwise(operator, *map(squeeze, operands)), operands[0].type.shape)


@helper()
def combine(operator: Operator, terms: tuple[Term, ...]) -> Term:
    """The terms joined from left to right by a binary op."""
    return reshape(reduce(lambda a, b: make_elementwise(operator, a, b), map(squeeze, terms)), terms[0].type.shape)


@helper()
def reduce_(x: Term, combiner: str, axes: Shape) -> Term:
    """`Reduce`."""
    shape = tuple([size for axis, size in enumerate(x.type.shape) if axis not in axes])
    x, labels = without_units(x, tuple(range(x.type.rank)))
    reduced = einsum.positions(einsum.among(labels, axes), labels)
    return reshape(make("Reduce", x, combiner, reduced) if reduced else x, shape)


@helper("slice")
def slice_(x: Term, starts: Shape, sizes: Shape, strides: Shape) -> Term:
    """`Slice`, given the result's `sizes` in place of the limits."""
    if sizes == x.type.shape and not any(starts):
        return x
    strides = tuple([step if size > 1 else 1 for size, step in zip(sizes, strides, strict=True)])
    limits = tuple([start + (size - 1) * step + 1 for start, size, step in zip(starts, sizes, strides, strict=True)])
    return make("Slice", x, starts, limits, strides)


@helper()
def slice_axes(x: Term, labels: Labels, cut: Labels, starts: Shape, sizes: Shape, strides: Shape) -> Term:
    """`x`, whose axes are `labels`, sliced along those that are in `cut`. The bounds go with `cut`."""
    bounds = dict(zip(cut, zip(starts, sizes, strides, strict=True), strict=True))
    own = [bounds.get(label, (0, size, 1)) for label, size in zip(labels, x.type.shape, strict=True)]
    return slice_(x, *zip(*own, strict=True)) if own else x


@helper()
def index(x: Term, axes: Shape, at: Shape) -> Term:
    """`x` at the indices `at` of `axes`, which are dropped."""
    ones = (1,) * len(axes)
    part = slice_axes(x, tuple(range(x.type.rank)), axes, at, ones, ones)
    return reshape(part, tuple([size for axis, size in enumerate(x.type.shape) if axis not in axes]))


@helper()
def parts(x: Term, axis: int) -> tuple[Term, ...]:
    """`x` at each index of `axis`. What is computed from a stack is computed from its parts."""
    return tuple(_part(x, axis, at) for at in range(x.type.shape[axis]))


def _is_of_a_stack(x: Term, axis: int, depth: int = _STACK_DEPTH) -> bool:
    made = x.made
    if made.op and OPS[made.op].elementwise:
        return depth > 0 and any(_is_of_a_stack(arg, axis, depth - 1) for arg in made.args)
    return (made.op, made.attrs) == ("Concatenate", (axis,))


def _part(x: Term, axis: int, at: int) -> Term:
    made = x.made
    if made.op == "Concatenate" and made.attrs == (axis,):
        seam = made.args[0].type.shape[axis]
        return _part(made.args[at >= seam], axis, at - seam * (at >= seam))
    return (
        make(made.op, *(_part(arg, axis, at) for arg in made.args), *made.attrs)
        if _is_of_a_stack(x, axis)
        else index(x, (axis,), (at,))
    )


@helper()
def pad(x: Term, fill: Term | Number, low: Shape, high: Shape, interior: Shape) -> Term:
    """`Pad`."""
    return make("Pad", x, fill, low, high, interior) if any(low) or any(high) or any(interior) else x


@helper()
def concatenate(terms: tuple[Term, ...], axis: int) -> Term:
    """`Concatenate` of a list."""
    half = len(terms) // 2
    return (
        make("Concatenate", concatenate(terms[:half], axis), concatenate(terms[half:], axis), axis)
        if half
        else terms[0]
    )


@helper()
def stack(terms: tuple[Term, ...], axis: int) -> Term:
    """The terms side by side along a new `axis`."""
    shape = terms[0].type.shape
    return concatenate(tuple(reshape(term, (*shape[:axis], 1, *shape[axis:])) for term in terms), axis)


@helper()
def flatten(x: Term, labels: Labels, *groups: Labels) -> Term:
    """`x`, whose axes are `labels`, with one axis for each group of labels."""
    sizes = dict(zip(labels, x.type.shape, strict=True))
    ordered = reorder(x, labels, tuple(label for group in groups for label in group))
    return reshape(ordered, tuple(math.prod(sizes[label] for label in group) for group in groups))
