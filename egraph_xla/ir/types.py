"""Tensor types and constant tensors."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from egraph_xla.ir.dtypes import DTYPES, name_of

Shape = tuple[int, ...]
Array = NDArray[Any]
Number = int | float | complex

LARGEST_LITERAL = 1 << 16  # a larger table of weights stays in MLIR, where it is never copied or hashed
MOST_KNOWN_ELEMENTS = 1 << 25  # of an array whose values are analysed


class TensorType(NamedTuple):
    dtype: str
    shape: Shape
    parts: "tuple[TensorType, ...]" = ()  # for an op of several results, their types

    @staticmethod
    def of_parts(*parts: "TensorType") -> "TensorType":
        """The type of several results. Its own shape is the first's."""
        return TensorType("tuple", parts[0].shape, parts)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.parts:
            return sum(part.nbytes for part in self.parts)
        return self.size * -(-DTYPES[self.dtype].bits // 8) if self.dtype in DTYPES else 0

    def with_shape(self, shape: Any) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        if self.parts:
            return f"({','.join(map(str, self.parts))})"
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


# Tokens, tuples, dynamic shapes and quantized tensors. Only opaque ops touch such values.
UNMODELLED = TensorType("opaque", ())


def type_of(array: Array | tuple[Array, ...]) -> TensorType:
    if isinstance(array, tuple):
        return TensorType.of_parts(*map(type_of, array))
    return TensorType(name_of(array.dtype), array.shape)


class Literal(NamedTuple):
    """A constant, compared by its bits. A splat stores one element whatever its shape."""

    type: TensorType
    data: bytes

    @staticmethod
    def of(array: Array) -> "Literal":
        data = array.tobytes()
        first = data[: array.itemsize]
        return Literal(type_of(array), first if data == first * array.size else data)

    @staticmethod
    def splat(value: Number, type: TensorType) -> "Literal":
        with np.errstate(all="ignore"):
            return Literal(type, np.array(value).astype(DTYPES[type.dtype].numpy).tobytes())

    @property
    def is_splat(self) -> bool:
        return len(self.data) == DTYPES[self.type.dtype].numpy.itemsize

    @property
    def elements(self) -> Array:
        """Those that are stored, as a vector."""
        return np.frombuffer(self.data, DTYPES[self.type.dtype].numpy)

    @property
    def array(self) -> Array:
        flat = self.elements
        return np.broadcast_to(flat[0], self.type.shape) if self.is_splat else flat.reshape(self.type.shape)

    @property
    def first(self) -> Number:
        """The first element, as an int where that loses nothing, so that 1 stands for 1.0 and true."""
        value: Number = self.elements[:1].item()
        return plain_number(value)

    @property
    def is_a_number(self) -> bool:
        """Whether `first` says all there is to it. A number lacks the sign and the payload of a NaN."""
        if not self.is_splat:
            return False
        return self.first == self.first or self == Literal.splat(math.nan, self.type)


def plain_number(value: Number) -> Number:
    if isinstance(value, complex):
        if str(value.imag) != "0.0":
            return value
        value = value.real
    if isinstance(value, float) and not (value.is_integer() and abs(value) < 2**53 and str(value) != "-0.0"):
        return value
    return int(value)
