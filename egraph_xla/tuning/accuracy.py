"""How far apart two programs' results are, and a program's float64 twin."""

import math
import re
from collections.abc import Sequence

import numpy as np
from jax.extend.mlir import ir

from egraph_xla.costs.summation_error import TF32_ROUNDING, results_in_tf32
from egraph_xla.ir.dtypes import float_info, is_inexact, name_of
from egraph_xla.ir.types import Array
from egraph_xla.mlir import attributes, xla
from egraph_xla.mlir.program import Program
from egraph_xla.ops.values import widened
from egraph_xla.readers.function import read_function

_NARROW = r"(?<=[x<])(?:f32|f16|bf16)(?=>)"
_NARROW_CONSTANT = re.compile(rf"dense<[^>]*> : tensor<[\dx]*(?:complex<)?{_NARROW}>>?")


def to_float64(array: Array) -> Array:
    wider = {"c64": np.complex128, "f32": np.float64, "f16": np.float64, "bf16": np.float64}
    return array.astype(wider.get(name_of(array.dtype), array.dtype), copy=False)


def relative_errors(expected: Sequence[Array], actual: Sequence[Array]) -> list[float]:
    """The relative L2 error of each result. Integers, NaN and infinities must be equal.

    A result that is only rounding noise beside the others is judged against a thousandth of the largest.
    """
    sizes = [_norm_and_distance(want, got) for want, got in zip(expected, actual, strict=True)]
    floor = 1e-3 * max((norm for norm, _ in sizes), default=0.0) + 1e-300
    errors = [distance / max(norm, floor) for norm, distance in sizes]
    return [math.inf if math.isnan(error) else error for error in errors]


def relative_error(expected: Sequence[Array], actual: Sequence[Array]) -> float:
    return max(relative_errors(expected, actual), default=0.0)


def where_finite(guides: Sequence[Array], arrays: Sequence[Array]) -> list[Array]:
    """The elements of each array at which its guide is finite."""
    masks = [np.isfinite(widened(own)) if is_inexact(name_of(own.dtype)) else ... for own in guides]
    return [array[mask] for array, mask in zip(arrays, masks, strict=True)]


def _norm_and_distance(want: Array, got: Array) -> tuple[float, float]:
    if not is_inexact(name_of(want.dtype)):
        return 0.0, 0.0 if np.array_equal(want, got) else math.inf
    want, got = (side.astype(np.complex128 if want.dtype.kind == "c" else np.float64) for side in (want, got))
    finite = np.isfinite(want)
    if want.shape != got.shape or not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return 0.0, math.inf
    return float(np.linalg.norm(want[finite])), float(np.linalg.norm(want[finite] - got[finite]))


def tolerances(module_text: str, target: str) -> list[float]:
    """How far each result of two right programs can be apart, given the coarsest float that they compute it in."""
    present = [name for name in ("bf16", "f16", "f32", "f64") if re.search(rf"[x<]{name}>", module_text)]
    epsilon = max((float(float_info(name).eps) for name in present), default=0.0)
    with xla.make_context(), ir.Location.unknown():
        program = Program("", ir.Module.parse(module_text))
        count = len(program.entry.attributes["function_type"].value.results)
        in_tf32 = results_in_tf32(read_function(program)[0]) if target == "gpu" else [False] * count
    return [min(0.1, math.sqrt(max(epsilon, 2 * TF32_ROUNDING * own))) for own in in_tf32]


def tolerance(module_text: str, target: str) -> float:
    return max(tolerances(module_text, target), default=0.0)


def float64_text(module_text: str) -> str:
    """The module with every 16- and 32-bit float widened. It will not compile if it looks at their bits."""

    def widen(constant: re.Match[str]) -> str:
        op = ir.Operation.parse(f"%0 = stablehlo.constant {constant[0]}").operation
        literal = attributes.literal(op, attributes.tensor_type(op.result.type))
        data = to_float64(np.frombuffer(literal.data, literal.array.dtype)).tobytes()
        return f'dense<"0x{data.hex()}"> : {op.result.type}' if data else constant[0]

    with xla.make_context():
        text = re.sub(_NARROW, "f64", _NARROW_CONSTANT.sub(widen, module_text))
    return text.replace("@lapack_s", "@lapack_d").replace("@lapack_c", "@lapack_z")
