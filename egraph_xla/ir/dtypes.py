"""Element types and what values each can hold."""

from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    mlir: str
    numpy_name: str
    kind: str  # pred, signed, unsigned, float or complex
    bits: int

    @property
    def home(self) -> Any:
        """The module that defines the type. ml_dtypes can take seconds to import, so it waits until needed."""
        return np if hasattr(np, self.numpy_name) else import_module("ml_dtypes")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(self.home, self.numpy_name))
        return dtype


def _all_dtypes() -> list[DType]:
    table = [DType("pred", "i1", "bool", "pred", 1)]
    for bits in (4, 8, 16, 32, 64):
        table.append(DType(f"s{bits}", f"i{bits}", f"int{bits}", "signed", bits))
        table.append(DType(f"u{bits}", f"ui{bits}", f"uint{bits}", "unsigned", bits))
    for layout in ("4E2M1FN", "8E3M4", "8E4M3", "8E4M3FN", "8E4M3FNUZ", "8E4M3B11FNUZ", "8E5M2", "8E5M2FNUZ"):
        numpy_name = f"float{layout[0]}_{layout[1:].lower()}"
        table.append(DType(f"f{layout.lower()}", f"f{layout}", numpy_name, "float", int(layout[0])))
    table.append(DType("bf16", "bf16", "bfloat16", "float", 16))
    table += [DType(f"f{bits}", f"f{bits}", f"float{bits}", "float", bits) for bits in (16, 32, 64)]
    table += [DType(f"c{n}", f"complex<f{n // 2}>", f"complex{n}", "complex", n) for n in (64, 128)]
    return table


DTYPES = {dtype.name: dtype for dtype in _all_dtypes()}
NAME_OF_MLIR = {dtype.mlir: dtype.name for dtype in DTYPES.values()}


@cache
def name_of(numpy_dtype: np.dtype[Any]) -> str:
    return next(dtype.name for dtype in DTYPES.values() if dtype.numpy_name == numpy_dtype.name)


_INTEGERS, _FLOATS, _INEXACT = (
    frozenset(name for name, dtype in DTYPES.items() if dtype.kind in kinds)
    for kinds in (("signed", "unsigned"), ("float",), ("float", "complex"))
)


def is_integer(name: str) -> bool:
    return name in _INTEGERS


def is_float(name: str) -> bool:
    return name in _FLOATS


def is_inexact(name: str) -> bool:
    return name in _INEXACT


def complex_of(name: str) -> str:
    return {"f32": "c64", "f64": "c128"}[name]


def real_part(name: str) -> str:
    return {"c64": "f32", "c128": "f64"}.get(name, name)


@cache
def integer_range(name: str) -> tuple[int, int]:
    dtype = DTYPES[name]
    if dtype.kind == "signed":
        return -(1 << (dtype.bits - 1)), (1 << (dtype.bits - 1)) - 1
    return 0, (1 << dtype.bits) - 1


def float_info(name: str) -> Any:
    dtype = DTYPES[real_part(name)]
    return dtype.home.finfo(dtype.numpy)


@cache
def special_values(name: str) -> frozenset[str]:
    """Which of "inf", "nan" and "-0.0" a float type can represent."""
    stored = np.array([np.inf, np.nan, -0.0], np.float32).astype(DTYPES[name].numpy).astype(np.float64)
    return frozenset(want for want, got in zip(("inf", "nan", "-0.0"), stored, strict=True) if str(got) == want)


@cache
def preserves_values(source: str, target: str) -> bool:
    """Whether `target` holds every value of `source`."""
    if DTYPES[source].kind == "complex" and DTYPES[target].kind != "complex":
        return False
    source, target = real_part(source), real_part(target)
    if not is_float(source):
        low, high = integer_range(source)
        if not is_float(target):
            return integer_range(target)[0] <= low and high <= integer_range(target)[1]
        wide = float_info(target)
        return bool(max(-low, high) <= min(2 ** (int(wide.nmant) + 1), float(wide.max)))
    if not is_float(target):
        return False
    narrow, wide = float_info(source), float_info(target)
    return bool(
        narrow.nmant <= wide.nmant
        and float(narrow.max) <= float(wide.max)
        and float(narrow.smallest_subnormal) >= float(wide.smallest_subnormal)
        and special_values(source) <= special_values(target)
    )
