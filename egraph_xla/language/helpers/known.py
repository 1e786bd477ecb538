"""What an array is, if it is written out or computed from constants and iotas alone"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import integer_range, is_inexact
from egraph_xla.ir.types import MOST_KNOWN_ELEMENTS, Array, Literal, Number, Shape, plain_number
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term, make
from egraph_xla.ops import OPS, Trait, evaluate
from egraph_xla.ops.values import accumulator, clamped, widened

_DEPTH = 48  # ops between an array and its constants
_ROUNDING = Trait.APPROXIMATE | Trait.ACCUMULATES | Trait.POWER
_ARITHMETIC = {"Add": np.add, "Subtract": np.subtract, "Multiply": np.multiply, "Divide": np.divide}


class Known(NamedTuple):
    array: Array
    is_exact: bool  # no device could have rounded it differently


@lru_cache(maxsize=1 << 14)
def _is_known(x: Term, depth: int) -> bool:
    made = x.made
    is_cheap = made.op and (Trait.LIBRARY not in OPS[made.op].traits or x.type.size < 1 << 12)
    fits = (
        depth
        and is_cheap
        and Trait.CONTROL not in OPS[made.op].traits
        and x.type.size <= MOST_KNOWN_ELEMENTS
        and not x.type.parts
    )
    return bool(fits) and all(_is_known(arg, depth - 1) for arg in made.args)


@helper()
def is_known(x: Term) -> bool:
    """Whether `x` is such an array. The helpers below have no answer for any other."""
    return _is_known(x, _DEPTH)


def is_exactly_known(x: Term) -> bool:
    return is_known(x) and known(x).is_exact


def known(x: Term) -> Known:
    if not is_known(x):
        raise Reject
    return _remembered(x)


@lru_cache(maxsize=8)
def _remembered(x: Term) -> Known:
    return _computed(x, {})


def _computed(x: Term, done: dict[Term, Known]) -> Known:
    if x not in done:
        made = x.made
        operands = [_computed(arg, done) for arg in made.args]
        arrays = [own.array for own in operands]
        # What is elementwise is computed once along an axis that every operand is only repeated on.
        array = evaluate(made.op, compact(arrays) if OPS[made.op].elementwise else arrays, made.attrs)
        is_exact = all(own.is_exact for own in operands) and not _rounds(made, arrays, array)
        done[x] = Known(np.broadcast_to(array, x.type.shape), is_exact)
    return done[x]


def compact(arrays: list[Array]) -> list[Array]:
    steps = zip(*(array.strides for array in arrays), strict=True)
    cut = tuple(slice(None if any(own) else 1) for own in steps)
    return [np.asarray(array[cut]) for array in arrays]


def _rounds(made: Term, operands: list[Array], result: Array) -> bool:
    if not any(is_inexact(x.type.dtype) for x in (made, *made.args)):
        return False
    with np.errstate(all="ignore"):
        if made.op in _ARITHMETIC:
            x, y = map(accumulator, compact(operands))
            # XLA multiplies by the reciprocal of a constant.
            is_safe = made.op != "Divide" or (np.frexp(abs(y))[0] == 0.5).all()
            return not (is_safe and (_ARITHMETIC[made.op](x, y) == widened(result)).all())
        sizes = abs(widened(compact([result])[0])) if is_inexact(made.type.dtype) else np.ones(())
        is_subnormal = ((sizes > 0) & (sizes < np.finfo(sizes.dtype).smallest_normal)).any()
    return bool(OPS[made.op].traits & _ROUNDING or is_subnormal)


def exactly(x: Term) -> Array:
    array, is_exact = known(x)
    if not is_exact:
        raise Reject
    return array


def constant(array: Array) -> Term:
    return make("Constant", Literal.of(np.ascontiguousarray(array).reshape(array.shape)))


@helper()
def as_constant(x: Term) -> Term:
    """`x`, written out."""
    return constant(exactly(x))


@helper()
def only_value(x: Term) -> Number:
    """The value of all the elements of an integer or a pred."""
    array = compact([exactly(x)])[0]
    if is_inexact(x.type.dtype) or (array != array.flat[0]).any():
        raise Reject
    return plain_number(array.flat[0].item())


@helper()
def bounds(x: Term) -> tuple[int, int]:
    """The least and the greatest value that an integer or a pred can have, known or not."""
    made = x.made
    low, high = integer_range(x.type.dtype)
    if is_exactly_known(x):
        array = widened(compact([exactly(x)])[0])
        return int(array.min()), int(array.max())
    if made.op and (Trait.PICKS in OPS[made.op].traits or made.op in ("Convert", "Add", "Subtract")):
        operands = made.args if OPS[made.op].elementwise else made.args[:1]
        # Only ops on values that were widened are followed, which keeps this short.
        is_near = len(operands) == 1 or all(
            arg.made.op in ("Convert", "Constant", "BroadcastInDim") for arg in operands
        )
        if is_near and not is_inexact(operands[0].type.dtype) and x.type.dtype != "pred":
            (a, b), *others = map(bounds, operands)
            for c, d in others:
                a, b = (a + c, b + d) if made.op == "Add" else (a - d, b - c)
            return (a, b) if low <= a and b <= high else (low, high)
    return low, high


@helper()
def affine(indices: Term, count: int) -> tuple[int, Shape, Shape]:
    """Indices into `count` places, clamped and in row-major order, as nested loops: the first index, and each loop's
    length and step."""
    array = exactly(indices)
    flat, lengths, steps = clamped(array, count - 1).ravel(), list[int](), list[int]()
    while len(flat) > 1:
        step = flat[1] - flat[0]
        breaks = np.diff(flat) != step
        length = int(breaks.argmax()) + 1 if breaks.any() else len(flat)
        if len(flat) % length or (np.diff(flat.reshape(-1, length)) != step).any():
            raise Reject
        flat, lengths, steps = flat[::length], [length, *lengths], [int(step), *steps]
    return int(flat[0]), tuple(lengths), tuple(steps)


@helper()
def elements(x: Term) -> tuple[int, ...]:
    """Those of an integer, in row-major order."""
    return tuple(map(int, widened(exactly(x)).ravel()))


@helper()
def sources(indices: Term, count: int, most: int) -> Term:
    """For each of `count` places, the row-major positions of the indices that name it, in order and filled up with -1.
    No answer if that takes more than `most` elements."""
    flat = widened(exactly(indices)).astype(np.float64).ravel()
    (inside,) = np.nonzero((flat >= 0) & (flat < count))
    places = flat[inside].astype(np.int64)
    order, hits = np.argsort(places, kind="stable"), np.bincount(places, minlength=count)
    if not 0 < count * hits.max() <= most:
        raise Reject
    table = np.full((count, hits.max()), -1, np.int32)
    table[np.arange(hits.max()) < hits[:, None]] = inside[order]
    return constant(table)
