"""The registry behind the op table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, name_of
from egraph_xla.ir.types import Array, TensorType, type_of

Attrs = tuple[Any, ...]


class ShapeError(ValueError):
    """An op was given operands or attributes that do not fit."""


@dataclass(frozen=True)
class Op:
    """`infer` and `evaluate` take the operands (types, arrays) and then the attributes."""

    name: str
    operands: tuple[str, ...]
    attributes: tuple[str, ...]
    summary: str
    infer: Callable[..., TensorType]
    evaluate: Callable[..., Any]
    elementwise: bool = False
    rounds: str = ""  # "sum" if its order of accumulation is free, "function" if it is approximate
    mirror: Callable[[Attrs], Attrs] | None = None  # the attributes that go with swapped operands


OPS: dict[str, Op] = {}


def define(
    signature: str, summary: str, infer: Callable[..., TensorType], evaluate: Callable[..., Any], **traits: Any
) -> None:
    """Adds an op. `signature` reads "Name operands... : attributes..."."""
    head, _, attributes = signature.partition(":")
    name, *operands = head.split()
    OPS[name] = Op(name, tuple(operands), tuple(attributes.split()), summary, infer, evaluate, **traits)


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ShapeError(complaint)


def require_axes(axes: Sequence[int], rank: int) -> None:
    require(len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes), f"bad axes for rank {rank}")


def holds_float(value: Any) -> bool:
    return any(map(holds_float, value)) if isinstance(value, tuple) else isinstance(value, float)


@lru_cache(maxsize=1 << 16)
def infer(op: str, operands: tuple[TensorType, ...], attrs: Attrs) -> TensorType:
    try:
        require(not holds_float(attrs), "an attribute is not a whole number")
        result = OPS[op].infer(*operands, *attrs)
        require(result.dtype in DTYPES, f"unknown element type {result.dtype}")
        require(all(isinstance(size, int) and size >= 0 for size in result.shape), "bad size")
    except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise ShapeError(f"{op} of {', '.join(map(str, operands))} with {attrs}: {error}") from None
    return result


def evaluate(op: str, operands: Sequence[Array], attrs: Attrs) -> Array:
    result = infer(op, tuple(map(type_of, operands)), attrs)
    if not result.size:  # NumPy's einsum writes past the end of an empty result
        return np.empty(result.shape, DTYPES[result.dtype].numpy)
    with np.errstate(all="ignore"):
        return np.asarray(OPS[op].evaluate(*operands, *attrs)).astype(DTYPES[result.dtype].numpy, copy=False)


def widened(array: Array) -> Array:
    """The array in a type that NumPy computes with natively. Casting back rounds or wraps."""
    dtype = DTYPES[name_of(array.dtype)]
    if dtype.kind == "float" and dtype.bits < 32:
        return array.astype(np.float32)
    if dtype.bits == 4:
        return array.astype(np.int8 if dtype.kind == "signed" else np.uint8)
    return array


def accumulator(array: Array) -> Array:
    """A copy so precise that the order of a long sum hardly shows once it is rounded back.

    Always a copy: given a broadcast view, einsum would factor it out of the sum, and so miss 0 * inf.
    """
    array = widened(array)
    wider = {"f4": np.float64, "f8": np.longdouble, "c8": np.complex128, "c16": np.clongdouble}
    return array.astype(wider.get(array.dtype.str[1:], array.dtype), order="C")
