"""Whether two terms agree as a tier promises, by NumPy and never by XLA.

What a tier may change is modelled as noise: each op whose rounding it leaves open is evaluated again with
a few units of error, and the right side may stray a small multiple as far as the left side then does.
A sum or a convert that the program wrote gets no noise below `fast`, so its rounding must stay.
Nor does a part that the right side uses as it is, since that rounds alike on both sides.
Nor does an inner sum or solve that comes out exact: the error is then held against the result, not against the terms.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, float_info, is_inexact
from egraph_xla.ir.types import Array, type_of
from egraph_xla.language.terms import Term
from egraph_xla.ops import OPS, Trait, evaluate
from egraph_xla.ops.scatters import SET
from egraph_xla.ops.values import accumulator, widened

Leaves = Callable[[Term], Array]

_NOISY_RUNS = 16  # at most; in a few, two errors can cancel each time for one of many elements
_SLACK = 16
# How near to underflow and to overflow a term must come for a difference to be excused.
_HEADROOM = {"exact": (1e7, 1e7), "standard": (16.0, 1.0)}
_NARROW_RANGE = 1e14  # a type that ends below this is near its ends all the time
_NEVER_ROUNDING = ("Maximum", "Minimum", SET)
_OPEN_IN_TIER = {"exact": Trait.NONE, "standard": Trait.PRODUCT, "fast": Trait.ELEMENTWISE}


class Disagreement(NamedTuple):
    where: Array
    expected: Array
    actual: Array


def accumulates(term: Term) -> bool:
    rounds = Trait.ACCUMULATES in OPS[term.op].traits and not any(own in term.attrs for own in _NEVER_ROUNDING)
    return rounds and is_inexact(term.type.dtype)


def _solves(term: Term) -> bool:
    return Trait.BACKWARD_STABLE in OPS[term.op].traits


def is_noisy(term: Term, tier: str) -> bool:
    if _solves(term):
        return True
    if not is_inexact(term.type.dtype):
        return False
    if accumulates(term) or Trait.APPROXIMATE in OPS[term.op].traits:
        return True
    return bool(OPS[term.op].traits & _OPEN_IN_TIER[tier])


def _wide(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def value_of(
    term: Term, leaves: Leaves, noisy: Collection[Term] = (), random: np.random.Generator | None = None
) -> Array:
    """With `random`, each of the `noisy` parts errs as far as its rounding may."""
    return values_within(term, leaves, noisy, random)[term] if term.op else leaves(term)


def values_within(
    term: Term, leaves: Leaves, noisy: Collection[Term] = (), random: np.random.Generator | None = None
) -> dict[Term, Array]:
    values: dict[Term, Array] = {}
    for part in term.new_parts(set()):
        operands = [values[arg] if arg.op else leaves(arg) for arg in part.args]
        values[part] = value = evaluate(part.op, operands, part.attrs)
        if not (random and part in noisy):
            continue
        is_exact = np.False_ if part is term else _is_exact(part, operands, value)
        if not _solves(part):
            exact = _with_any_zero(value, random) if accumulates(part) else value
            values[part] = np.where(is_exact, exact, _perturbed(part, operands, value, random))
        elif not is_exact.all():
            values[part] = evaluate(part.op, [_nearby(operand, random) for operand in operands], part.attrs)
    return values


def _is_exact(part: Term, operands: Sequence[Array], value: Array) -> Array:
    """Where a sum or a solve gives what it does in a wider type."""
    if part.type.parts or not (accumulates(part) or _solves(part)):
        return np.zeros((), bool)
    wider = [accumulator(x) if is_inexact(type_of(x).dtype) and _solves(part) else x for x in operands]
    record = OPS[part.op]
    return np.asarray((record.value(*record.grouped(wider), *part.attrs) == widened(value)) & np.isfinite(_wide(value)))


def _with_any_zero(sums: Array, random: np.random.Generator) -> Array:
    """The sign of a sum that is zero is free, also where the sum is exact."""
    return np.where(_wide(sums) == 0, np.copysign(0, random.random(sums.shape) - 0.5).astype(sums.dtype), sums)


def _errors(like: Array, random: np.random.Generator) -> Array:
    epsilon = float(float_info(type_of(like).dtype).eps)
    return np.asarray(epsilon * random.uniform(1, 3, like.shape) * np.sign(random.random(like.shape) - 0.5))


def _nearby(x: Array, random: np.random.Generator) -> Array:
    return (_wide(x) * (1 + _errors(x, random))).astype(x.dtype) if is_inexact(type_of(x).dtype) else x


def _perturbed(part: Term, operands: Sequence[Array], value: Array, random: np.random.Generator) -> Array:
    """An accumulation that leaves its type's range in some order can be anything, so it gets an unbounded error."""
    info, wide = float_info(part.type.dtype), _wide(value)
    size, open_ended = abs(wide), np.zeros((), bool)
    if accumulates(part):
        # The error of a sum goes with the size of its terms, not of its result.
        size = np.asarray(OPS[part.op].size_of_terms(operands, part.attrs))
        reach = float_info("f32" if info.bits < 32 else part.type.dtype)
        open_ended = np.isfinite(size) & (size > float(reach.max))
        if "Multiply" in part.attrs:
            most, least = (
                evaluate(part.op, [_factors(x, side) for x in operands], part.attrs)
                for side in (np.maximum, np.minimum)
            )
            open_ended = (most > float(reach.max)) | (least < float(reach.smallest_normal))
    error = _errors(value, random)
    moved = wide + np.where(np.isfinite(size), size, 0) * error
    if accumulates(part):  # the sign of a sum that is zero is free
        moved = np.where(moved == 0, np.copysign(0, error), moved)
    return np.where(open_ended, np.where(np.isnan(wide), 0, np.nan), moved).astype(value.dtype)


def _factors(operand: Array, side: np.ufunc) -> Array:
    """The sizes on one side of 1. Indices stay as they are."""
    if not is_inexact(type_of(operand).dtype):
        return operand
    return np.asarray(side(np.where(np.isfinite(sizes := abs(_wide(operand))) & (sizes > 0), sizes, 1), 1))


def identical(a: Array, b: Array) -> Array:
    """Equal bits, but any NaN is as good as another."""
    if a.dtype.kind == "c":
        return np.asarray(identical(a.real, b.real) & identical(a.imag, b.imag))
    if a.dtype.kind in "biu":
        return np.asarray(a == b)
    a, b = _wide(a), _wide(b)
    return np.asarray(((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b)))


def _least_allowed(want: Array, dtype: str, tier: str) -> Array:
    """Two errors can cancel in every noisy run, so a few units are allowed in any case."""
    info = float_info(dtype)
    allowed = 4 * float(info.eps) * np.nan_to_num(abs(want), posinf=0) + float(info.smallest_normal) * (tier != "exact")
    if tier == "fast":
        allowed = allowed + float(info.eps) ** 0.5 * np.max(abs(want[np.isfinite(want)]), initial=1.0)
    return np.asarray(allowed)


@np.errstate(all="ignore")
def disagreement(left: Term, right: Term, leaves: Leaves, tier: str, finite_inputs: bool) -> Disagreement | None:
    """Where `right` breaks the promise, if anywhere."""
    expected, actual = value_of(left, leaves), value_of(right, leaves)
    wrong = ~identical(expected, actual)
    if not wrong.any():
        return None
    want, got, inexact = _wide(expected), _wide(actual), is_inexact(left.type.dtype)
    parts = left.new_parts(set())
    if inexact and (tier != "exact" or any(map(accumulates, parts))):
        # The sign of a zero is free too: a sum may start from any number of zeros.
        wrong &= want != got
        if DTYPES[left.type.dtype].kind == "complex":
            wrong &= np.isfinite(want) | np.isfinite(got)
    # Choosing and moving elements stays exact in `standard`, whatever they are.
    computes = any(is_noisy(part, tier) or part.op in ("Add", "Subtract") for part in parts)
    if tier == "fast":
        wrong &= np.isfinite(want) & finite_inputs
    elif tier == "standard" and computes and not finite_inputs:
        wrong &= np.isfinite(want) | (~np.isnan(want) & np.isnan(got))
    if any(map(_solves, parts)) and tier != "exact" and not np.isfinite(got).all():
        wrong &= np.isfinite(want).all()  # of a singular system, it is only promised that some result is not finite
    noisy = {part for part in parts if is_noisy(part, tier)}
    noisy -= set() if tier == "fast" else set(right.new_parts(set()))
    if tier == "standard" and noisy == {left} and Trait.APPROXIMATE in OPS[left.op].traits:
        noisy = set()  # one function, which is held to 4 ulp
        wrong &= ~(abs(want - got) <= _least_allowed(want, left.type.dtype, tier))
    random = np.random.default_rng(0)
    for _ in range(_NOISY_RUNS if noisy else 0):
        if not wrong.any():
            break
        run = _wide(value_of(left, leaves, noisy, random))
        stray = np.where(identical(run, want), 0, np.nan_to_num(abs(run - want), nan=np.inf))
        if any(map(_solves, parts)) and inexact and _SLACK * stray.max() > _span(want)[1]:
            return None  # the system is singular to working precision, so no digit is right on either side
        allowed = _SLACK * stray + (_least_allowed(want, left.type.dtype, tier) if inexact else 0)
        wrong &= ~((stray > 1e300) | ((allowed > 0) & (abs(want - got) <= allowed)))
    return Disagreement(np.asarray(wrong), expected, actual) if wrong.any() else None


def _span(value: Array) -> tuple[float, float]:
    """Of the magnitudes that are finite and not zero."""
    sizes = abs(_wide(value))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return (float(sizes.min()), float(sizes.max())) if sizes.size else (1.0, 1.0)


def is_out_of_range(term: Term, leaves: Leaves, inputs: Sequence[Array], tier: str) -> bool:
    """Whether a term as written overflows or underflows, or outside `standard` comes near to that."""
    values, spans = values_within(term, leaves), [(type_of(own).dtype, _span(own)) for own in inputs]
    for part in values:
        operands = [values[arg] if arg.op else leaves(arg) for arg in part.args]
        if _solves(part) and _may_leave_range(operands[0], operands[-1]):
            return True
        if not is_inexact(part.type.dtype):
            continue
        is_product = part.op == "Multiply" or Trait.CONTRACTION in OPS[part.op].traits
        spans.append((part.type.dtype, _span(values[part])))
        if is_product or part.op == "Divide":
            (a, b), (c, d) = map(_span, operands)
            least, most = (a * c, b * d) if is_product else (a / d, b / c)
            spans.append((part.type.dtype, (least, 1.0 if tier == "standard" else most)))
        is_sum = accumulates(part) or part.op in ("Add", "Subtract") or (_solves(part) and part is not term)
        if (is_product or is_sum) and _overflows(operands, values[part]):
            return True
    infos = [(float_info(dtype), span) for dtype, span in spans]
    if tier == "fast":  # it may take reciprocals and squares
        return any(least < float(own.smallest_normal) or most > float(own.max) ** 0.4 for own, (least, most) in infos)
    below, above = _HEADROOM[tier]
    return any(
        least < float(info.smallest_normal) * below or most > float(info.max) / above
        for info, (least, most) in infos
        if float(info.max) > _NARROW_RANGE
    )


def _may_leave_range(matrix: Array, side: Array) -> bool:
    """The steps within a factorization or a solve do not show, and libraries differ on an infinity over another."""
    info, (pivot, divisor), (least, most) = float_info(type_of(matrix).dtype), _span(matrix), _span(side)
    overflows = bool(np.isinf(matrix).any()) or max(divisor, most, most / pivot) > float(info.max) / 4
    return overflows or least / divisor < float(info.smallest_normal)


def _overflows(operands: Sequence[Array], value: Array) -> bool:
    return not np.isfinite(_wide(value)).all() and all(np.isfinite(_wide(x)).all() for x in operands)
