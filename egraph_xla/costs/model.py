"""Time in nanoseconds, from counts of work and one target's fitted constants."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from egraph_xla.costs.fusion import (
    IN_PLACE,
    KERNELS,
    RECOMPUTED,
    branching,
    fusion_of,
    is_strided,
    must_be_written,
)
from egraph_xla.ir.dtypes import real_part
from egraph_xla.ir.graph import STRUCTURAL, Graph, Node
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import OPS, work

# Every op costs a little, so that among equally fast programs the shortest wins.
_PER_OP = 2.0
# XLA allocates a call's temporaries as one block. glibc reuses blocks of up to 32 MiB, and maps larger ones afresh
# each time. Our estimate of the block tends to be low, so the risk starts earlier.
_SURELY_REUSED, _SURELY_FRESH = 26 << 20, 32 << 20


class CostModel:
    def __init__(self, constants: Mapping[str, float]) -> None:
        self.constants = constants
        self.small_kernel = 2 * constants["launch"] + constants["product_launch"]
        self.own = lru_cache(maxsize=None)(self._own)
        self.store = lru_cache(maxsize=None)(lambda result: self.price(work.store(result)))

    def price(self, counts: Mapping[str, float]) -> float:
        return sum([self.constants[kind] * amount for kind, amount in counts.items()])

    def _own(
        self, op: str, operands: tuple[TensorType, ...], attrs: tuple[Any, ...], result: TensorType, strided: bool
    ) -> float:
        """An op's time, which for a kernel includes storing the result."""
        return _PER_OP + self.price(_own_work(op, operands, attrs, result, strided))

    def alone(self, op: str, operands: tuple[TensorType, ...], attrs: tuple[Any, ...], result: TensorType) -> float:
        """An op's time if nothing fused with it."""
        return self.own(op, operands, attrs, result, False) + (0.0 if op in KERNELS else self.store(result))

    def checked(self, op: str, result: TensorType, time: float) -> float:
        """About what an op of this `time` takes under a check of accuracy: once in f64, and once more for the probe."""
        return time * (2 if real_part(result.dtype) == "f64" else 3) + self.constants["launch"] * (op in KERNELS)

    def node_times(self, graph: Graph) -> list[float]:
        return [
            weight * (self.price(counts) + (_PER_OP if node.op not in STRUCTURAL else 0))
            for node, (counts, weight) in zip(graph.nodes, _node_work(graph), strict=True)
        ]

    def paging(self, temporary_bytes: int) -> float:
        """The time that a call loses to page faults."""
        risk = (temporary_bytes - _SURELY_REUSED) / (_SURELY_FRESH - _SURELY_REUSED)
        return self.constants["fresh_bytes"] * temporary_bytes * min(1.0, max(0.0, risk))


@lru_cache(maxsize=1 << 14)
def _own_work(
    op: str, operands: tuple[TensorType, ...], attrs: tuple[Any, ...], result: TensorType, strided: bool
) -> work.Work:
    record = OPS[op]
    counts = (record.strided_work if strided else record.work)(result, *record.grouped(operands), *attrs)
    if op in KERNELS and op not in IN_PLACE:
        work.add(counts, work.store(result))
    return counts


def _node_work(graph: Graph) -> Iterator[tuple[work.Work, float]]:
    """Each node's work, and how often it runs."""
    weights, strided = graph.scope_weights(), list[bool]()
    joined = {arg for node in graph.nodes if node.op == "Concatenate" for arg in node.args}
    placed = zip(graph.nodes, graph.node_scopes(), *fusion_of(graph), strict=True)
    for index, (node, scope, stored, users) in enumerate(placed):
        operands, below = tuple([graph.nodes[arg].type for arg in node.args]), [strided[arg] for arg in node.args]
        strided.append(is_strided(node.op, operands, below))
        counts = {} if node.op in STRUCTURAL else _own_work(node.op, operands, node.attrs, node.type, any(below))
        if users > 1 and node.op in RECOMPUTED:
            counts = {kind: amount * users for kind, amount in counts.items()}
        if stored and node.op not in STRUCTURAL and must_be_written(node.op, node.attrs):
            counts = counts | work.store(node.type)
        if not stored and index not in joined:
            counts = counts | branching(node.op, node.type)
        yield counts, weights[scope]


def total_work(graph: Graph) -> work.Work:
    total: Counter[str] = Counter()
    for counts, weight in _node_work(graph):
        total.update({kind: amount * weight for kind, amount in counts.items()})
    return dict(+total)


def node_flops(graph: Graph) -> list[float]:
    def flops(node: Node) -> int:
        record = OPS[node.op]
        return record.flops(node.type, *record.grouped([graph.nodes[arg].type for arg in node.args]), *node.attrs)

    weights = graph.scope_weights()
    return [
        weights[scope] * flops(node) if node.op in OPS else 0
        for node, scope in zip(graph.nodes, graph.node_scopes(), strict=True)
    ]
