"""What a value is made of"""

import math
from collections.abc import Hashable, Iterator

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import float_info, integer_range, is_inexact
from egraph_xla.ir.types import Literal
from egraph_xla.language.analysis import Analysis
from egraph_xla.language.helpers.builders import Labels
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.helpers.shapes import shared_axes
from egraph_xla.language.terms import Term
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.values import widened

_DEPTH = 8  # of the views and factors through which two operands are seen to be one value
_NEAR_THE_END = 2.0**-16  # of a type's largest value: a sum of such terms may overflow
_REARRANGING = ops_with(Trait.PICKS)
_KEEPING_MAGNITUDES = (*_REARRANGING, "Negate", "Abs")
_KEEPING_HUGE_VALUES = (*_KEEPING_MAGNITUDES, "Convert", "Select", "Multiply", "Divide", "Add", "Subtract", "Maximum")
_KEEPING_INFINITIES = (*_KEEPING_MAGNITUDES, "Convert", "Multiply", "Divide", "Add", "Subtract", "DotGeneral")
_FREE, _KERNELS = ops_with(Trait.VIEW | Trait.GENERATOR), ops_with(Trait.KERNEL)
_LITERALS = ("Constant", "ClosedOver")
_UNKNOWN = (0.0, math.inf, True)

_Magnitudes = tuple[float, float, bool]


def _literal_magnitudes(literal: Literal) -> tuple[float, float, bool]:
    with np.errstate(all="ignore"):
        sizes = abs(widened(literal.elements).astype(np.complex128))
    if not np.isfinite(sizes).all():
        return _UNKNOWN
    return float(sizes[sizes > 0].min(initial=math.inf)), float(sizes.max(initial=0)), bool((sizes == 0).any())


@helper()
def magnitudes(x: Term) -> tuple[float, float, bool]:
    """Proven bounds on the size of the elements that are not zero, and whether any may be zero."""
    return _MAGNITUDES(x)


def _bounded_operands(made: Term) -> tuple[Term, ...]:
    if not is_inexact(made.type.dtype):
        return ()
    if made.op in ("Select", "Multiply", "Divide"):
        return made.args[-2:]
    return made.args[:1] if made.op in (*_KEEPING_MAGNITUDES, "Convert", "Sqrt") else ()


def _magnitudes(made: Term, *operands: _Magnitudes) -> _Magnitudes:
    if made.op in _LITERALS:
        return _literal_magnitudes(made.attrs[-1])
    if not is_inexact(made.type.dtype):
        return 1.0, float(max(map(abs, integer_range(made.type.dtype)))), True
    if not operands:
        return _UNKNOWN
    (low, high, has_zero), (least, most, other_has_zero) = operands[0], operands[-1]
    if made.op == "Select":
        low, high = min(low, least), max(high, most)
    elif made.op == "Multiply":
        low, high = low * least, high * most
    elif made.op == "Divide":
        low, high = (0.0, math.inf) if other_has_zero else (low / most, high / least)
    elif made.op == "Sqrt":
        low, high = math.sqrt(low), math.sqrt(high)
    # Within these bounds nothing has overflowed or underflowed, even in f16.
    return (low, high, has_zero or other_has_zero) if low >= 2.0**-14 and high <= 2.0**15 else _UNKNOWN


_MAGNITUDES = Analysis(_bounded_operands, _magnitudes)


@helper()
def may_be_huge(x: Term) -> bool:
    """Whether `x` shows signs of values near its type's largest: such a constant, or the reciprocal of a tiny guard."""
    return is_inexact(x.type.dtype) and _EXTREMES(x)[0] > float(float_info(x.type.dtype).max) * _NEAR_THE_END


def _is_reciprocal(made: Term) -> bool:
    """A quotient of two computed values is most often a share of a whole."""
    return made.op == "Divide" and _behind_views(made.args[0]).op == "Constant"


def _extreme_operands(made: Term) -> tuple[Term, ...]:
    if not is_inexact(made.type.dtype) or made.op not in _KEEPING_HUGE_VALUES:
        return ()
    return (made.args[_is_reciprocal(made)],) if made.op == "Divide" else made.args


def _extremes(made: Term, *operands: tuple[float, float]) -> tuple[float, float]:
    """The largest finite constant that reaches a value, and that reaches its reciprocal."""
    if made.op in _LITERALS:
        low, high, _ = _literal_magnitudes(made.attrs[-1])
        return high if high < math.inf else 0.0, 1 / low if low else 0.0
    own, inverse = (max(sizes) for sizes in zip((0.0, 0.0), *operands, strict=True))
    return (inverse, own) if _is_reciprocal(made) else (own, inverse)


_EXTREMES = Analysis(_extreme_operands, _extremes)


@helper()
def carries_infinity(x: Term) -> bool:
    """Whether an infinite constant reaches `x` by arithmetic alone, with no select or maximum to drop it."""
    return _INFINITIES(x)


def _carrying_operands(made: Term) -> tuple[Term, ...]:
    if not is_inexact(made.type.dtype) or made.op not in _KEEPING_INFINITIES:
        return ()
    return made.args[:1] if made.op == "Divide" else made.args


def _carries_infinity(made: Term, *operands: bool) -> bool:
    return bool(np.isinf(widened(made.attrs[-1].elements)).any()) if made.op in _LITERALS else any(operands)


_INFINITIES = Analysis(_carrying_operands, _carries_infinity)


def _behind_views(x: Term) -> Term:
    while x.made.op in (*_REARRANGING, "Convert"):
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
    return _SCALINGS(x)


def _factors(made: Term) -> tuple[Term, ...]:
    return made.args if made.op in ("Transpose", "Reshape") else _scaled_operands(made)


def _is_scaling(made: Term, *operands: bool) -> bool:
    is_broadcast = made.op == "BroadcastInDim" and made.args[0].type.size < made.type.size
    is_mask = made.type.dtype == "pred" or (made.op == "Constant" and _is_mask(made.attrs[0]))
    return is_broadcast or is_mask or (bool(operands) and all(operands))


_SCALINGS = Analysis(_factors, _is_scaling)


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


@helper()
def fused_ops(x: Term) -> int:
    """How many ops XLA would fuse to give an element of `x`, up to 16. It is 0 for a view or a stored value."""
    found, pending = set[Term](), [] if x.made.op in _FREE else [x]
    while pending and len(found) < 16:
        made = (own := pending.pop()).made
        if made.op and made.op not in _KERNELS and made.op != "BroadcastInDim" and own not in found:
            found.add(own)
            pending += made.args
    return sum(own.made.op not in _FREE for own in found)
