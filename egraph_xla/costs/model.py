"""Time in nanoseconds, from counts of work and one target's fitted constants."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from egraph_xla.costs import work
from egraph_xla.errors import InputError
from egraph_xla.ir.graph import OPAQUE, STRUCTURAL, Graph
from egraph_xla.ir.types import TensorType

TARGETS = ("cpu", "gpu")
FORMAT = 1
# Every op costs a little, so that among equally fast programs the shortest wins.
_PER_OP = 2.0
_MOST_REPEATS = 3


@cache
def built_in_constants(target: str) -> dict[str, float]:
    return dict(json.loads(resources.files(__package__).joinpath(f"{target}.json").read_text())["nanoseconds"])


def read_constants(target: str, path: Path | None = None) -> dict[str, float]:
    """A user's file overrides the kinds of work that it names, so it stays valid when kinds are added."""
    if path is None:
        return built_in_constants(target)
    try:
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["format"] > FORMAT:
            raise ValueError(f"format {stored['format']} is newer than this version reads")
        own = {kind: float(value) for kind, value in stored["nanoseconds"].items()}
        if not all(0 <= value < math.inf for value in own.values()):
            raise ValueError("a constant is negative or not finite")
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: not a file of cost constants: {error}") from None
    return built_in_constants(target) | own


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
        return self.own(op, operands, attrs, result, False) + (0.0 if work.is_kernel(op) else self.store(result))

    def node_times(self, graph: Graph) -> list[float]:
        return [
            weight * (self.price(counts) + (_PER_OP if node.op not in STRUCTURAL else 0))
            for node, (counts, weight) in zip(graph.nodes, _node_work(graph), strict=True)
        ]

    def time(self, graph: Graph) -> float:
        return sum(self.node_times(graph))


@lru_cache(maxsize=1 << 14)
def _own_work(
    op: str, operands: tuple[TensorType, ...], attrs: tuple[Any, ...], result: TensorType, strided: bool
) -> work.Work:
    counts = work.work_of(op, operands, attrs, result, strided)
    if work.is_kernel(op) and op not in work.IN_PLACE:
        work.add(counts, work.store(result))
    return counts


class Fusion(NamedTuple):
    """How XLA is expected to fuse a graph."""

    stored: list[bool]  # whether each node is written to memory
    repeats: list[int]  # in how many fusions each is computed


def fusion_of(graph: Graph) -> Fusion:
    scopes = graph.node_scopes()
    stored = [node.op in STRUCTURAL or work.is_kernel(node.op) for node in graph.nodes]
    for root in graph.roots:
        stored[root] = True
    fusions: list[set[int]] = [set() for _ in graph.nodes]  # the stored nodes that each is computed for
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        # XLA itself turns a division by a broadcast into a multiplication.
        by_broadcast = node.op == "Divide" and graph.nodes[node.args[1]].op in ("BroadcastInDim", "Constant")
        stored[index] |= len(fusions[index]) > 1 and not (work.is_recomputed(node.op) or by_broadcast)
        wanted = node.op == OPAQUE or work.needs_stored_operands(node.op) or (node.op == "Reshape" and stored[index])
        for arg in node.args:
            stored[arg] |= wanted or (0 <= scopes[arg] != scopes[index] and graph.nodes[arg].op != "BroadcastInDim")
            if len(fusions[arg]) < _MOST_REPEATS:
                fusions[arg] |= {index} if stored[index] else fusions[index]
    repeats = [1 if kept else max(1, min(_MOST_REPEATS, len(own))) for own, kept in zip(fusions, stored, strict=True)]
    return Fusion(stored, repeats)


def _node_work(graph: Graph) -> Iterator[tuple[work.Work, float]]:
    """Each node's work, and how often it runs."""
    weights, strided = graph.scope_weights(), list[bool]()
    joined = {arg for node in graph.nodes if node.op == "Concatenate" for arg in node.args}
    for node, scope, stored, users in zip(graph.nodes, graph.node_scopes(), *fusion_of(graph), strict=True):
        operands, below = tuple([graph.nodes[arg].type for arg in node.args]), [strided[arg] for arg in node.args]
        strided.append(work.is_strided(node.op, operands, below))
        counts = {} if node.op in STRUCTURAL else _own_work(node.op, operands, node.attrs, node.type, any(below))
        if users > 1 and work.is_recomputed(node.op):
            counts = {kind: amount * users for kind, amount in counts.items()}
        if stored and node.op not in STRUCTURAL and must_be_written(node.op, node.attrs):
            counts = counts | work.store(node.type)
        if not stored and len(strided) - 1 not in joined:
            counts = counts | work.branching(node.op, node.type)
        yield counts, weights[scope]


def must_be_written(op: str, attrs: tuple[Any, ...]) -> bool:
    """Whether storing this op's value takes a kernel beyond the op's own work."""
    if op == "Constant":
        return bool(attrs[0].is_splat and attrs[0].type.size > 1)
    return op != "Reshape" and not work.is_kernel(op)


def total_work(graph: Graph) -> work.Work:
    total: Counter[str] = Counter()
    for counts, weight in _node_work(graph):
        total.update({kind: amount * weight for kind, amount in counts.items()})
    return dict(+total)


def peak_bytes(graph: Graph) -> int:
    """The most memory live at once if the nodes run in order, arguments and results included."""
    stored = [
        kept or (node.op == "Concatenate" and node.attrs[0] == node.type.rank - 1)  # which XLA does not fuse
        for node, kept in zip(graph.nodes, fusion_of(graph).stored, strict=True)
    ]
    last_use = list(range(len(graph.nodes)))
    for root in graph.roots:
        last_use[root] = len(graph.nodes)
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        holds_operands = not stored[index] or node.op in ("Reshape", *work.IN_PLACE)
        for arg in node.args:
            last_use[arg] = max(last_use[arg], last_use[index] if holds_operands else index)
    changes = [0] * (len(graph.nodes) + 2)
    for index, node in enumerate(graph.nodes):
        if stored[index] and node.op not in ("Reshape", "Capture", *work.IN_PLACE):
            is_argument = node.op == "Parameter" and node.attrs[0] == 0
            changes[index] += node.type.nbytes
            changes[-1 if is_argument else last_use[index] + 1] -= node.type.nbytes
    peak = live = 0
    for change in changes:
        live += change
        peak = max(peak, live)
    return peak
