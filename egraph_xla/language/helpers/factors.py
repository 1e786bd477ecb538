"""What a value is made of"""

import math
from collections.abc import Hashable, Iterator
from functools import lru_cache

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import float_info, integer_range, is_inexact
from egraph_xla.ir.types import Literal
from egraph_xla.language.helpers.builders import Labels
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.helpers.shapes import shared_axes
from egraph_xla.language.terms import Term
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.values import widened

_DEPTH = 8  # how many ops back these helpers look
_NEAR_THE_END = 2.0**-16  # of a type's largest value: a sum of such terms may overflow
_REARRANGING = ops_with(Trait.PICKS)
_KEEPING_MAGNITUDES = (*_REARRANGING, "Negate", "Abs")
_KEEPING_HUGE_VALUES = (*_KEEPING_MAGNITUDES, "Convert", "Select", "Multiply", "Divide", "Add", "Subtract", "Maximum")
_KEEPING_INFINITIES = (*_KEEPING_MAGNITUDES, "Convert", "Multiply", "Divide", "Add", "Subtract", "DotGeneral")
_LITERALS = ("Constant", "ClosedOver")
_UNKNOWN = (0.0, math.inf, True)


def _literal_magnitudes(literal: Literal) -> tuple[float, float, bool]:
    with np.errstate(all="ignore"):
        sizes = abs(widened(literal.elements).astype(np.complex128))
    if np.isnan(sizes).any():
        return _UNKNOWN
    return float(sizes[sizes > 0].min(initial=math.inf)), float(sizes.max(initial=0)), bool((sizes == 0).any())


@helper()
def magnitudes(x: Term) -> tuple[float, float, bool]:
    """Proven bounds on the size of the elements that are not zero, and whether any may be zero."""
    return _magnitudes(x, _DEPTH)


@lru_cache(maxsize=4096)
def _magnitudes(x: Term, depth: int) -> tuple[float, float, bool]:
    made = x.made
    if made.op in _LITERALS:
        return _literal_magnitudes(made.attrs[-1])
    if not is_inexact(x.type.dtype):
        return 1.0, float(max(map(abs, integer_range(x.type.dtype)))), True
    if not depth or made.op not in (*_KEEPING_MAGNITUDES, "Convert", "Select", "Multiply", "Divide", "Sqrt"):
        return _UNKNOWN
    low, high, has_zero = _magnitudes(made.args[made.op == "Select"], depth - 1)
    if made.op in ("Select", "Multiply", "Divide"):
        least, most, other_has_zero = _magnitudes(made.args[-1], depth - 1)
        has_zero |= other_has_zero
        if made.op == "Select":
            low, high = min(low, least), max(high, most)
        elif made.op == "Multiply":
            low, high = low * least, high * most
        else:
            low, high = (0.0, math.inf) if other_has_zero else (low / most, high / least)
    elif made.op == "Sqrt":
        low, high = math.sqrt(low), math.sqrt(high)
    # Within these bounds nothing has overflowed or underflowed, even in f16.
    return (low, high, has_zero) if low >= 2.0**-14 and high <= 2.0**15 else _UNKNOWN


@helper()
def may_be_huge(x: Term) -> bool:
    """Whether `x` shows signs of values near its type's largest: such a constant, or the reciprocal of a tiny guard."""
    return is_inexact(x.type.dtype) and _reaches(x, float(float_info(x.type.dtype).max) * _NEAR_THE_END, _DEPTH, False)


@lru_cache(maxsize=4096)
def _reaches(x: Term, huge: float, depth: int, inverted: bool) -> bool:
    made = x.made
    if made.op in _LITERALS:
        low, high, _ = _literal_magnitudes(made.attrs[-1])
        return 0 < low < 1 / huge if inverted else huge < high < math.inf
    if not depth or not is_inexact(x.type.dtype) or made.op not in _KEEPING_HUGE_VALUES:
        return False
    if made.op == "Divide":  # a quotient of two computed values is most often a share of a whole
        is_reciprocal = _behind_views(made.args[0]).op == "Constant"
        return _reaches(made.args[is_reciprocal], huge, depth - 1, inverted != is_reciprocal)
    return any(_reaches(arg, huge, depth - 1, inverted) for arg in made.args)


@helper()
def carries_infinity(x: Term) -> bool:
    """Whether an infinite constant reaches `x` by arithmetic alone, with no select or maximum to drop it."""
    return _carries_infinity(x, _DEPTH)


@lru_cache(maxsize=4096)
def _carries_infinity(x: Term, depth: int) -> bool:
    made = x.made
    if not is_inexact(x.type.dtype):
        return False
    if made.op in _LITERALS:
        return bool(np.isinf(widened(made.attrs[-1].elements)).any())
    operands = made.args[:1] if made.op == "Divide" else made.args
    return bool(depth) and made.op in _KEEPING_INFINITIES and any(_carries_infinity(arg, depth - 1) for arg in operands)


def _behind_views(x: Term) -> Term:
    for _ in range(_DEPTH):
        if x.made.op not in (*_REARRANGING, "Convert"):
            break
        x = x.made.args[0]
    return x.made


def _scaled_operands(made: Term) -> tuple[Term, ...]:
    """The operands of an elementwise op that its result is a multiple of."""
    if made.op in ("Multiply", "Negate", "Convert", "Materialize"):
        return made.args
    return made.args[1:] if made.op == "Select" else made.args[:1] if made.op == "Divide" else ()


@helper()
def is_scaling(x: Term) -> bool:
    """Whether `x` is a product of broadcasts and masks alone, such as a diagonal matrix."""
    return _is_scaling(x, _DEPTH)


def _is_scaling(x: Term, depth: int) -> bool:
    made = x.made
    if made.op == "BroadcastInDim" and made.args[0].type.size < x.type.size:
        return True
    if x.type.dtype == "pred" or (made.op == "Constant" and _is_mask(made.attrs[0])):
        return True
    operands = made.args if made.op in ("Transpose", "Reshape") else _scaled_operands(made)
    return bool(depth and operands) and all(_is_scaling(arg, depth - 1) for arg in operands)


def _is_mask(literal: Literal) -> bool:
    return literal.is_splat or bool(np.isin(widened(literal.elements), (0, 1)).all())


@helper()
def is_square(x: Term, x_labels: Labels, y: Term, y_labels: Labels, result: Labels) -> bool:
    """Whether this contraction sums one value against itself along the same axis, scale factors and views aside."""
    return is_inexact(x.type.dtype) and any(
        not set(_sources(x, x_labels.index(label), _DEPTH)).isdisjoint(_sources(y, y_labels.index(label), _DEPTH))
        for label in einsum.without(einsum.among(x_labels, y_labels), result)
    )


def _sources(x: Term, axis: int, depth: int) -> Iterator[tuple[Hashable, int]]:
    """The values that `x` is a view or a multiple of, each with the axis that becomes `axis`."""
    made = x.made
    if made.op == "Constant" and made.attrs[0].is_splat:
        return
    yield x, axis
    below = [(arg, axis) for arg in _scaled_operands(made)]
    if made.op in ("Slice", "Reverse", "DynamicSlice"):
        below = [(made.args[0], axis)]
    elif made.op == "Transpose":
        below = [(made.args[0], made.attrs[0][axis])]
    elif made.op == "Reshape":
        pairs = zip(*shared_axes(made.args[0].type.shape, x.type.shape), strict=True)
        below = [(made.args[0], before) for before, after in pairs if after == axis]
    elif made.op == "Gather":
        operand, _, own = einsum.parse(made.attrs[0])
        below = [(made.args[0], operand.index(own[axis]))] if own[axis] in operand else []
    for arg, own_axis in below if depth else ():
        yield from _sources(arg, own_axis, depth - 1)
