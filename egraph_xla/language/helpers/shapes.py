"""Shapes and element types"""

import math

from egraph_xla.ir import dtypes
from egraph_xla.ir.types import Shape
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term


def _dtype(x: Term | str) -> str:
    return x.type.dtype if isinstance(x, Term) else x


@helper()
def dtype(x: Term) -> str:
    """The element type."""
    return x.type.dtype


@helper()
def shape(x: Term) -> Shape:
    """The sizes of the axes."""
    return x.type.shape


@helper()
def rank(x: Term) -> int:
    """The number of axes."""
    return len(x.type.shape)


@helper()
def size(x: Term) -> int:
    """The number of elements."""
    return x.type.size


@helper()
def axes(x: Term) -> Shape:
    """0 to the rank - 1."""
    return tuple(range(len(x.type.shape)))


@helper()
def bits(x: Term | str) -> int:
    """The width of a type, or of a term's elements."""
    return dtypes.DTYPES[_dtype(x)].bits


@helper()
def is_float(x: Term | str) -> bool:
    """Whether a type, or a term's, is a real floating-point type."""
    return dtypes.is_float(_dtype(x))


@helper()
def is_complex(x: Term | str) -> bool:
    """Likewise for c64 and c128."""
    return dtypes.DTYPES[_dtype(x)].kind == "complex"


@helper()
def is_integer(x: Term | str) -> bool:
    """Likewise for signed and unsigned integers."""
    return dtypes.is_integer(_dtype(x))


@helper()
def is_signed(x: Term | str) -> bool:
    """Likewise for signed integers."""
    return dtypes.DTYPES[_dtype(x)].kind == "signed"


@helper()
def integer_range(x: Term | str) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    if dtypes.is_inexact(_dtype(x)):
        raise Reject
    return dtypes.integer_range(_dtype(x))


@helper()
def preserves_values(source: str, target: str) -> bool:
    """Whether type `target` holds every value of type `source`."""
    return dtypes.preserves_values(source, target)


@helper()
def shared_axes(before: Shape, after: Shape) -> tuple[Shape, Shape]:
    """The axes longer than 1 that a reshape leaves alone: their positions before it, and after it."""
    old, new = (
        [(axis, (math.prod(sizes[:axis]), length)) for axis, length in enumerate(sizes) if length > 1]
        for sizes in (before, after)
    )
    pairs = [(mine, theirs) for mine, span in old for theirs, other in new if span == other]
    return tuple([mine for mine, _ in pairs]), tuple([theirs for _, theirs in pairs])


@helper()
def merged_axes(before: Shape, after: Shape) -> tuple[Shape, ...]:
    """For a reshape that only merges axes: the axes before it that make up each axis after it."""
    groups, axis = [], 0
    for length in after:
        start, merged = axis, 1
        while merged < length and axis < len(before):
            merged, axis = merged * before[axis], axis + 1
        if merged != length:
            raise Reject
        groups.append(tuple(range(start, axis)))
    if axis != len(before):
        raise Reject
    return tuple(groups)
