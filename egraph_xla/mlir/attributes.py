"""MLIR names, types and attributes as plain data."""

import re
import urllib.parse
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from egraph_xla.ir.dtypes import DTYPES, NAME_OF_MLIR, is_float
from egraph_xla.ir.types import MOST_KNOWN_ELEMENTS, UNMODELLED, Array, Literal, TensorType

# Hints that XLA's importer leaves behind. They do not change what an op computes.
_HINTS = frozenset({"xla_shape", "result_layout", "source_layout", "mhlo.original_value"})
_PLAIN_TENSOR = re.compile(r"tensor<((?:\d+x)*)([\w<>]+)>")
_SPARSE = 1 / 8
_NUMBER = re.compile(r"0x[0-9A-F]+|-?[\d.]+(?:[eE][-+]?\d+)?")


def meaningful_names(op: Any) -> set[str]:
    """Those of its attributes that a reader must understand. Newer importers list tilings even if there are none."""
    names = set(op.attributes) - _HINTS
    if "result_tilings" in names and not any(map(len, op.attributes["result_tilings"])):
        names.remove("result_tilings")
    return names


def dict_of(op: Any) -> dict[str, Any]:
    return {name: op.attributes[name] for name in op.attributes}


def tensor_type(mlir_type: Any) -> TensorType:
    found = _PLAIN_TENSOR.fullmatch(str(mlir_type))
    if not found or found[2] not in NAME_OF_MLIR:
        return UNMODELLED
    return TensorType(NAME_OF_MLIR[found[2]], tuple(map(int, found[1].split("x")[:-1])))


def enum_value(attribute: Any) -> str:
    """The LT of `#stablehlo<comparison_direction LT>`."""
    return str(attribute).split()[-1].rstrip(">")


def printed_alone(constant: Any, **options: Any) -> str:
    """Printing an op in place takes time in proportion to the whole function around it."""
    return str(constant.clone(ip=False).operation.get_asm(assume_verified=True, **options))


def is_dense_constant(op: Any) -> bool:
    """Whether a constant is neither a resource nor sparse."""
    try:
        return isinstance(op.attributes["value"], ir.DenseElementsAttr)
    except TypeError:  # the bindings cannot hold a dense complex attribute
        return True


def is_splat_constant(op: Any, type: TensorType) -> bool:
    if DTYPES[type.dtype].kind == "complex":  # the bindings cannot hold a complex attribute
        return "dense<(" in printed_alone(op, large_elements_limit=1)
    return bool(op.attributes["value"].is_splat)


def has_structure(type: TensorType, fetch_values: Callable[[], Array]) -> bool:
    """Whether a constant may be indices, or is mostly zeros, and is small enough to be analysed."""
    if type.size > MOST_KNOWN_ELEMENTS or type.dtype not in ("s32", "s64", "u32", "u64", "f32", "f64"):
        return False
    return not is_float(type.dtype) or int(np.count_nonzero(fetch_values())) <= _SPARSE * type.size


def literal(op: Any, type: TensorType) -> Literal:
    """The value of a constant op."""
    dtype = DTYPES[type.dtype]
    if dtype.numpy.kind in "biuf" and dtype.numpy.isbuiltin == 1:
        array = np.asarray(op.attributes["value"])
        if is_splat_constant(op, type):
            return Literal(type, np.asarray(array.flat[0]).tobytes())
        return Literal.of(array.astype(dtype.numpy, copy=False).reshape(type.shape))
    # The bindings expose no buffer for the other types, so their printed form is read.
    text = printed_alone(op).split("dense<", 1)[1].split("> :", 1)[0]
    if text.startswith('"0x'):
        data = bytes.fromhex(text[3:-1])
    else:
        part = np.dtype(f"f{dtype.bits // 16}") if dtype.kind == "complex" else dtype.numpy
        data = b"".join(_element_bytes(word, part) for word in _NUMBER.findall(text))
    if len(data) == dtype.numpy.itemsize:
        return Literal(type, data)
    return Literal.of(np.frombuffer(data, dtype.numpy).reshape(type.shape))


def _element_bytes(word: str, dtype: np.dtype[Any]) -> bytes:
    if word.startswith("0x"):
        return int(word, 16).to_bytes(dtype.itemsize, "little")
    return np.array(float(word)).astype(dtype).tobytes()


def unescaped(text: str) -> str:
    """A string as it was before MLIR printed it, which escapes each byte outside ASCII."""
    return urllib.parse.unquote(text.replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%"))
