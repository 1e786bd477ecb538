"""Elementwise ops in z3's theories of bits and of floats. z3 has one NaN, so its sign and payload are not followed.

A complex number is a pair in Python, since z3 is quick only while all is bits and floats.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import z3

from egraph_xla.ir.dtypes import DTYPES, float_info, integer_range, is_float, is_inexact, real_part
from egraph_xla.ir.types import Array, Literal, TensorType
from egraph_xla.ops.values import widened

_NEAREST, _F32, _F64 = z3.RNE(), z3.Float32(), z3.Float64()
_ORDERS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}
_UNSIGNED_ORDERS = {"LT": z3.ULT, "LE": z3.ULE, "GT": z3.UGT, "GE": z3.UGE}
_ROUNDINGS = {"Floor": z3.RTN(), "Ceil": z3.RTP(), "RoundNearestEven": _NEAREST, "RoundNearestAfz": z3.RNA()}
_ARITHMETIC = {"Add": z3.fpAdd, "Subtract": z3.fpSub, "Multiply": z3.fpMul, "Divide": z3.fpDiv, "Sqrt": z3.fpSqrt}
_NEVER_NEGATIVE = ("Exponential", "Logistic", "Abs")


Function = Callable[..., Any]  # of a name, the result's type and operands; equal operands give equal results


def _is_emulated(dtype: str) -> bool:
    """The floats of a byte or less break IEEE's rules in various ways. They are held in f32, and rounded here."""
    return is_float(dtype) and DTYPES[dtype].bits <= 8


def sort_of(dtype: str) -> Any:
    if not is_float(dtype):
        return z3.BitVecSort(DTYPES[dtype].bits)
    digits = int(float_info(dtype).nmant) + 1
    return _F32 if _is_emulated(dtype) else z3.FPSort(DTYPES[dtype].bits - digits, digits)


def unknown(dtype: str) -> Any:
    is_complex = DTYPES[dtype].kind == "complex"
    return (unknown(real_part(dtype)), unknown(real_part(dtype))) if is_complex else z3.FreshConst(sort_of(dtype))


def identical(x: Any, y: Any) -> Any:
    return z3.And(*map(identical, x, y)) if isinstance(x, tuple) else x == y


def known(element: Array, dtype: str) -> Any:
    if DTYPES[dtype].kind == "complex":
        return tuple(known(np.asarray(part), real_part(dtype)) for part in (element.real, element.imag))
    if not is_float(dtype):
        return z3.BitVecVal(int(widened(element)), DTYPES[dtype].bits)
    element = widened(element) if _is_emulated(dtype) else element
    bits = z3.BitVecVal(int(element.view(f"u{element.itemsize}")), 8 * element.itemsize)
    return z3.simplify(z3.fpBVToFP(bits, sort_of(dtype)))


def number(value: float, dtype: str) -> Any:
    return known(Literal.splat(value, TensorType(dtype, ())).array, dtype)


def as_array(model: Any, x: Any, dtype: str) -> Array:
    if DTYPES[dtype].kind == "complex":
        parts = [as_array(model, part, real_part(dtype)) for part in x]
        return np.stack(parts).view(DTYPES[dtype].numpy).reshape(())
    value = model.eval(x, model_completion=True)
    if not is_float(dtype):
        whole = value.as_signed_long() if z3.is_bv(value) and DTYPES[dtype].kind == "signed" else value.as_long()
        return Literal.splat(whole, TensorType(dtype, ())).array
    wide = z3.simplify(z3.fpToIEEEBV(z3.fpFPToFP(_NEAREST, value, _F64)))
    exact = np.nan if value.isNaN() else np.array(wide.as_long(), np.uint64).view(np.float64)
    return np.asarray(exact).astype(DTYPES[dtype].numpy)


def is_a_value(x: Any, dtype: str) -> Any:
    return _narrowed(x, dtype) == x if _is_emulated(dtype) else z3.BoolVal(True)


def _narrowed(x: Any, dtype: str) -> Any:
    """An f32 or f64, rounded once to an emulated type."""
    info, sort = float_info(dtype), x.sort()
    least, most = (z3.FPVal(own, sort) for own in (float(info.smallest_normal), 2 * float(info.max)))
    bounded = z3.If(z3.fpAbs(x) > most, most, z3.fpAbs(x))
    # Adding a power of two whose last place is the type's own rounds to that place.
    exponent = z3.LShR(z3.fpToIEEEBV(z3.If(bounded < least, least, bounded)), sort.sbits() - 1)
    shift = z3.fpBVToFP((exponent + sort.sbits() - 1 - int(info.nmant)) << (sort.sbits() - 1), sort)
    size = (bounded + shift) - shift
    negative, held = z3.fpIsNegative(x), z3.fpFPToFP(_NEAREST, size, _F32)
    beyond = z3.If(negative, number(-np.inf, dtype), number(np.inf, dtype))
    signed = z3.If(negative, z3.If(z3.fpIsZero(size), number(-0.0, dtype), -held), held)
    # A type without NaN makes it a zero by its sign, which may be either.
    nan = z3.If(z3.Bool("sign of NaN"), number(np.nan, dtype), number(-np.nan, dtype))
    return z3.If(z3.fpIsNaN(x), nan, z3.If(size > z3.FPVal(float(info.max), sort), beyond, signed))


def _truth(condition: Any) -> Any:
    return z3.If(condition, z3.BitVecVal(1, 1), z3.BitVecVal(0, 1))


def apply(op: str, attrs: tuple[Any, ...], dtype: str, result: str, operands: Sequence[Any], function: Function) -> Any:
    """`dtype` is that of the last operand."""
    if op == "Select":
        pick = partial(z3.If, operands[0] == 1)
        return tuple(map(pick, *operands[1:])) if isinstance(operands[1], tuple) else pick(*operands[1:])
    if op == "Convert":
        return _converted(operands[0], dtype, result)
    kind = DTYPES[dtype].kind
    if op == "Compare":
        return _truth(_compared(attrs[0], dtype, *operands))
    own = _on_complex if kind == "complex" else _on_floats if kind == "float" else _on_integers
    found = own(op, dtype, *operands)
    if found is None:
        if op == "Abs":  # of a complex number
            operands = [z3.fpAbs(part) for part in operands[0]]
        found = function(f"{op} {dtype}", result, *operands)
        if op in _NEVER_NEGATIVE:  # and NaN only of a NaN
            found = z3.If(z3.Or(*map(z3.fpIsNaN, operands)), z3.fpAbs(found), z3.fpMax(z3.fpAbs(found), 0))
    return _narrowed(found, result) if _is_emulated(result) else found


def _compared(direction: str, dtype: str, x: Any, y: Any) -> Any:
    kind = DTYPES[dtype].kind
    if direction in _ORDERS:
        return (_ORDERS if kind in ("float", "signed") else _UNSIGNED_ORDERS)[direction](x, y)
    same = z3.fpEQ if is_inexact(dtype) else operator.eq
    equal = z3.And(*map(same, x, y)) if kind == "complex" else same(x, y)
    return equal if direction == "EQ" else z3.Not(equal)


def _on_integers(op: str, dtype: str, x: Any, y: Any = None) -> Any:
    is_signed, is_pred = DTYPES[dtype].kind == "signed", dtype == "pred"
    forms: dict[str, Callable[[], Any]] = {
        "Add": lambda: x | y if is_pred else x + y,
        "Subtract": lambda: x - y,
        "Multiply": lambda: x * y,
        "Divide": lambda: z3.If(y == 0, ~(x ^ x), x / y if is_signed else z3.UDiv(x, y)),
        "Remainder": lambda: z3.If(y == 0, x, (z3.SRem if is_signed else z3.URem)(x, y)),
        "Maximum": lambda: z3.If(_compared("GT", dtype, x, y), x, y),
        "Minimum": lambda: z3.If(_compared("LT", dtype, x, y), x, y),
        "And": lambda: x & y,
        "Or": lambda: x | y,
        "Xor": lambda: x ^ y,
        "ShiftLeft": lambda: x << y,
        "ShiftRightLogical": lambda: z3.LShR(x, y),
        "ShiftRightArithmetic": lambda: x >> y,
        "Negate": lambda: -x,
        "Not": lambda: ~x,
        "Abs": lambda: z3.If(x < 0, -x, x),
        "Sign": lambda: z3.If(x < 0, ~(x ^ x), z3.If(x == 0, x, 1)),
    }
    return forms[op]()


def _on_floats(op: str, dtype: str, x: Any, *others: Any) -> Any:
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](_NEAREST, x, *others)
    if op in _ROUNDINGS:
        return z3.fpRoundToIntegral(_ROUNDINGS[op], x)
    if op in ("Maximum", "Minimum"):
        (y,) = others
        less = z3.Or(x < y, z3.And(z3.fpIsNegative(x), z3.fpIsPositive(y)))
        return z3.If(z3.fpIsNaN(x), x, z3.If(z3.fpIsNaN(y), y, z3.If(less == (op == "Maximum"), y, x)))
    forms: dict[str, Callable[[], Any]] = {
        "Negate": lambda: -x,
        "Abs": lambda: z3.fpAbs(x),
        "Sign": lambda: z3.If(x > 0, number(1, dtype), z3.If(x < 0, number(-1, dtype), x)),
        "Real": lambda: x,
        "Imag": lambda: number(0, dtype),
        "IsFinite": lambda: _truth(z3.Not(z3.Or(z3.fpIsNaN(x), z3.fpIsInf(x)))),
        "Complex": lambda: (x, *others),
    }
    return forms[op]() if op in forms else None


def _on_complex(op: str, dtype: str, *operands: Any) -> Any:
    part = real_part(dtype)
    real, imaginary = zip(*operands, strict=True)
    if op in ("Add", "Subtract", "Negate"):
        return _on_floats(op, part, *real), _on_floats(op, part, *imaginary)
    if op == "Multiply":
        (a, b), (c, d) = operands
        return a * c - b * d, a * d + b * c
    return {"Real": real[0], "Imag": imaginary[0]}.get(op)


def _converted(x: Any, source: str, target: str) -> Any:
    have, want = DTYPES[source], DTYPES[target]
    if source == target:
        return x
    if "complex" in (have.kind, want.kind):
        part = real_part(source)
        real, imaginary = x if part != source else (x, None)
        if want.kind != "complex":
            return _converted(real, part, target)
        own = real_part(target)
        return (_converted(real, part, own), number(0, own) if imaginary is None else _converted(imaginary, part, own))
    if target == "pred":
        return _truth(z3.Not(z3.fpIsZero(x)) if have.kind == "float" else x != 0)
    if want.kind == "float":
        rounded = (
            z3.fpFPToFP if have.kind == "float" else z3.fpSignedToFP if have.kind == "signed" else z3.fpUnsignedToFP
        )
        if _is_emulated(target):
            return _narrowed(rounded(_NEAREST, x, _F64 if source == "f64" else _F32), target)
        return rounded(_NEAREST, x, sort_of(target))
    if have.kind == "float":
        wide, (low, high) = z3.fpFPToFP(_NEAREST, x, _F64), integer_range(target)
        whole = (z3.fpToSBV if low else z3.fpToUBV)(z3.RTZ(), wide, sort_of(target))
        inside = z3.If(wide >= z3.FPVal(float(high), _F64), high, z3.If(wide <= z3.FPVal(float(low), _F64), low, whole))
        return z3.If(z3.fpIsNaN(x), 0, inside)
    if want.bits <= have.bits:
        return z3.Extract(want.bits - 1, 0, x)
    return (z3.SignExt if have.kind == "signed" else z3.ZeroExt)(want.bits - have.bits, x)
