"""How far a sum of positive terms can drift, by the way in which XLA adds them.

A reduction adds in a tree and a matrix product in blocks, but some dots and every scatter add in one chain.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from egraph_xla.ir.dtypes import DTYPES, float_info, is_inexact
from egraph_xla.ir.graph import OPAQUE, Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import OPS, Trait, ops_with

_CONTRACTIONS, _ACCUMULATING = ops_with(Trait.CONTRACTION), ops_with(Trait.ACCUMULATES)
TF32_ROUNDING = 2.0**-11
_UNREAD_PRODUCTS = ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution", "chlo.ragged_dot")
_OF_MATRICES = ("matrices", "loop", "convolution")  # a GPU runs a product with a vector in full precision


class Drift(NamedTuple):
    kernel: str
    in_order: float  # the relative error that the order of the additions can cause
    in_operands: float  # and that of rounding the operands to TF32


def rounding(dtype: str) -> float:
    return float(float_info(dtype).eps) / 2


def asks_for_precision(graph: Graph) -> bool:
    return any(node.op in _CONTRACTIONS and node.attrs[-1] != "DEFAULT" for node in graph.nodes)


def results_in_tf32(graph: Graph) -> list[bool]:
    """Whether each passes through a product that a GPU may run in TF32. The results of a loop go together."""
    found: list[bool] = []
    for node in graph.nodes:
        is_product = node.op in _CONTRACTIONS and node.attrs[-1] != "HIGHEST"
        is_product |= node.op == OPAQUE and node.attrs[1].name in _UNREAD_PRODUCTS
        is_single = any(graph.nodes[arg].type.dtype in ("f32", "c64") for arg in node.args)
        found.append((is_product and is_single) or any(found[arg] for arg in node.args))
    return [found[result] for result in graph.results]


def drift(
    op: str, operands: Sequence[TensorType], attrs: tuple[Any, ...], target: str, keeps_precision: bool
) -> Drift | None:
    """None for an op that adds in a tree, or not at all."""
    if op not in _ACCUMULATING or not is_inexact(dtype := operands[0].dtype):
        return None
    precision = attrs[-1] if op in _CONTRACTIONS else "DEFAULT"
    found = OPS[op].summing(
        *operands, *attrs, is_precise=target == "cpu" and keeps_precision and precision != "DEFAULT"
    )
    if found is None:
        return None
    in_tf32 = target == "gpu" and dtype in ("f32", "c64") and precision != "HIGHEST" and found.kernel in _OF_MATRICES
    accumulator = "f32" if op in _CONTRACTIONS and DTYPES[dtype].bits < 32 else dtype
    return Drift(found.kernel, found.chain * rounding(accumulator), TF32_ROUNDING * in_tf32)
