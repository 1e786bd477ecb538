"""Arrays in types that NumPy can compute with."""

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, is_inexact, name_of
from egraph_xla.ir.types import Array


def magnitude(array: Array) -> Array:
    """The size of each element in f64. Indices stay as they are."""
    return abs(widened(array).astype(np.complex128)) if is_inexact(name_of(array.dtype)) else array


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


def clamped(indices: Array, last: int) -> Array:
    return np.asarray(np.clip(widened(indices).astype(np.float64), 0, last)).astype(np.int64)
