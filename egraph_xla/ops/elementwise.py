"""Ops that work on each element alone. Where StableHLO leaves a result open, they follow XLA."""

from collections.abc import Callable
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, integer_range, is_float, is_integer, name_of, real_part
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.ops.table import define, require, widened

INTEGER = ("signed", "unsigned")
BITS = ("pred", *INTEGER)
FLOAT = ("float",)
INEXACT = ("float", "complex")
NUMBER = (*INTEGER, *INEXACT)
ORDERED = (*BITS, "float")
ANY = ("pred", *NUMBER)

COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
MIRRORED = {"EQ": "EQ", "NE": "NE", "LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


def _define(
    signature: str,
    kinds: tuple[str, ...],
    function: Callable[..., Any],
    result: Callable[[str], str] = str,
    **traits: Any,
) -> None:
    def infer(first: TensorType, *others: TensorType) -> TensorType:
        require(all(other == first for other in others), "operand types differ")
        require(DTYPES[first.dtype].kind in kinds, "not defined for this element type")
        return TensorType(result(first.dtype), first.shape)

    def evaluate(*operands: Array) -> Any:
        return function(*map(widened, operands))

    define(signature, "", infer, evaluate, elementwise=True, **traits)


def _extremum(pick: np.ufunc, zero_sign: np.ufunc) -> Callable[[Array, Array], Any]:
    def evaluate(x: Array, y: Array) -> Any:
        if x.dtype.kind != "f":
            return pick(x, y)
        zero = np.where(zero_sign(np.signbit(x), np.signbit(y)), -0.0, 0.0)
        return np.where((x == 0) & (y == 0), zero, pick(x, y))

    return evaluate


def _multiply(x: Array, y: Array) -> Any:
    if x.dtype.kind != "c":
        return np.multiply(x, y)
    # NumPy fuses these steps for some strides only, which would make a value depend on its layout.
    product = np.empty(x.shape, x.dtype)
    product.real, product.imag = x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real
    return product


def _abs(x: Array) -> Any:
    return np.hypot(x.real, x.imag) if x.dtype.kind == "c" else np.abs(x)


def _divide(x: Array, y: Array) -> Any:
    if x.dtype.kind not in "iu":
        return x / y
    divisor = np.where(y == 0, np.ones_like(y), y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, divisor)) // divisor)


def _remainder(x: Array, y: Array) -> Any:
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _define_shift(name: str, shift: Callable[[Array, Array, int], Any]) -> None:
    def infer(x: TensorType, y: TensorType) -> TensorType:
        require(x == y and is_integer(x.dtype), "needs integers of one type")
        return x

    def evaluate(x: Array, y: Array) -> Any:
        # With the value at the top of 64 bits, one shift serves every width.
        spare = np.uint64(64 - DTYPES[name_of(x.dtype)].bits)
        top, amount = (widened(operand).astype(np.uint64) << spare for operand in (x, y))
        return np.asarray(shift(np.asarray(top), np.minimum(amount >> spare, 64), 64)).astype(np.uint64) >> spare

    define(f"{name} x y", "", infer, evaluate, elementwise=True)


def convert(x: Array, dtype: str) -> Array:
    source = name_of(x.dtype)
    x = widened(x)
    if x.dtype.kind == "c" and DTYPES[dtype].kind != "complex":
        x, source = x.real, real_part(source)
    if is_float(source) and is_integer(dtype):
        low, high = integer_range(dtype)
        whole = np.trunc(np.nan_to_num(x.astype(np.float64)))
        carrier = np.int64 if low else np.uint64
        inside = np.where((whole <= low) | (whole >= high), 0, whole).astype(carrier)
        x = np.where(whole >= high, carrier(high), np.where(whole <= low, carrier(low), inside))
    return np.asarray(x).astype(DTYPES[dtype].numpy)


def _infer_compare(x: TensorType, y: TensorType, direction: str) -> TensorType:
    require(x == y, "operand types differ")
    require(direction in (("EQ", "NE") if DTYPES[x.dtype].kind == "complex" else COMPARISONS), "bad direction")
    return TensorType("pred", x.shape)


def _infer_select(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    require(x == y and condition == TensorType("pred", x.shape), "operand types differ")
    return x


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


for _name, _kinds, _function in (
    ("Add", ANY, np.add),
    ("Multiply", ANY, _multiply),
    ("Maximum", ORDERED, _extremum(np.maximum, np.logical_and)),
    ("Minimum", ORDERED, _extremum(np.minimum, np.logical_or)),
    ("And", BITS, np.bitwise_and),
    ("Or", BITS, np.bitwise_or),
    ("Xor", BITS, np.bitwise_xor),
):
    _define(f"{_name} x y", _kinds, _function, mirror=tuple)
_define("Subtract x y", NUMBER, np.subtract)
_define("Divide x y", NUMBER, _divide)
_define("Remainder x y", (*INTEGER, "float"), _remainder)
_define("Power x y", FLOAT, np.power, rounds="function")
_define("Atan2 x y", FLOAT, np.arctan2, rounds="function")
_define_shift("ShiftLeft", lambda top, amount, bits: np.where(amount < bits, top << amount, 0))
_define_shift("ShiftRightLogical", lambda top, amount, bits: np.where(amount < bits, top >> amount, 0))
_define_shift(
    "ShiftRightArithmetic", lambda top, amount, bits: top.view(np.int64) >> np.minimum(amount, bits - 1).astype(int)
)

_define("Negate x", NUMBER, np.negative)
_define("Abs x", ("signed", *INEXACT), _abs, real_part)
_define("Not x", BITS, np.invert)
_define("Sign x", ("signed", "float"), lambda x: np.where(x == 0, x, np.sign(x)))
_define("Floor x", FLOAT, np.floor)
_define("Ceil x", FLOAT, np.ceil)
_define("RoundNearestEven x", FLOAT, np.rint)
_define("RoundNearestAfz x", FLOAT, _round_away)
_define("IsFinite x", FLOAT, np.isfinite, lambda _: "pred")
_define("Sqrt x", FLOAT, np.sqrt)
_APPROXIMATE: dict[str, Callable[[Array], Any]] = {
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Cbrt": np.cbrt,
    "Exponential": np.exp,
    "ExponentialMinusOne": np.expm1,
    "Log": np.log,
    "LogPlusOne": np.log1p,
    "Logistic": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Sine": np.sin,
    "Cosine": np.cos,
    "Tan": np.tan,
}
for _name, _approximate in _APPROXIMATE.items():
    _define(f"{_name} x", FLOAT, _approximate, rounds="function")

define(
    "Convert x : dtype",
    "The nearest value of another element type.",
    lambda x, dtype: TensorType(dtype, x.shape),
    convert,
    elementwise=True,
)
define(
    "Compare x y : direction",
    "`direction` is EQ, NE, LT, LE, GT or GE.",
    _infer_compare,
    lambda x, y, direction: COMPARISONS[direction](widened(x), widened(y)),
    elementwise=True,
    mirror=lambda attrs: (MIRRORED[attrs[0]],),
)
define("Select condition x y", "`x` where `condition` holds, else `y`.", _infer_select, np.where, elementwise=True)
