"""How far a sum of positive terms can drift, by the way in which XLA adds them.

A reduction adds in a tree and a matrix product in blocks, but some dots and every scatter add in one chain.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES, float_info, is_inexact
from egraph_xla.ir.graph import Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.ops.contraction import HARMLESS_CHAIN, Summing, as_matrices, summing

_TF32_ROUNDING = 2.0**-11
_FEWEST_SEGMENTS = 4  # among which a short scatter is taken to divide its rows
_CONVOLUTION = Summing("convolution", HARMLESS_CHAIN)
_OF_MATRICES = ("matrices", "loop", "convolution")


def rounding(dtype: str) -> float:
    return float(float_info(dtype).eps) / 2


class Drift(NamedTuple):
    kernel: str
    in_order: float  # the relative error that the order of the additions can cause
    in_operands: float = 0.0  # and that of rounding the operands to TF32


def asks_for_precision(graph: Graph) -> bool:
    return any(node.op in ("DotGeneral", "Convolution") and node.attrs[-1] != "DEFAULT" for node in graph.nodes)


def drift(
    op: str, operands: Sequence[TensorType], attrs: tuple[Any, ...], target: str, keeps_precision: bool
) -> Drift | None:
    """None for an op that adds in a tree, or not at all."""
    if op not in ("DotGeneral", "Convolution", "ScatterAdd") or not is_inexact(dtype := operands[0].dtype):
        return None
    if op == "ScatterAdd":
        table, indices, _ = einsum.parse(attrs[0])
        sizes = [size for label, size in zip(indices, operands[1].shape, strict=True) if label not in table]
        return Drift("scatter", math.prod(sizes) / _FEWEST_SEGMENTS * rounding(dtype))
    found = _CONVOLUTION
    if op == "DotGeneral":
        is_precise = target == "cpu" and keeps_precision and attrs[-1] != "DEFAULT"
        found = summing(as_matrices(attrs[0], *(x.shape for x in operands)), is_precise)
    # A GPU runs a product with a vector in full precision, whatever it was asked for.
    in_tf32 = target == "gpu" and dtype in ("f32", "c64") and attrs[-1] != "HIGHEST" and found.kernel in _OF_MATRICES
    accumulator = dtype if DTYPES[dtype].bits >= 32 else "f32"
    return Drift(found.kernel, found.chain * rounding(accumulator), _TF32_ROUNDING * in_tf32)
