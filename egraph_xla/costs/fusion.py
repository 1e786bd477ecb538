"""Which values of a graph XLA keeps in memory, and how much memory that takes."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from egraph_xla.ir.graph import CAPTURE, OPAQUE, PARAMETER, ROOT, STRUCTURAL, Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import OPS, Trait, ops_with
from egraph_xla.ops.work import Work

_MOST_REPEATS = 3
KERNELS, IN_PLACE, ALIASES = ops_with(Trait.KERNEL), ops_with(Trait.IN_PLACE), ops_with(Trait.ALIAS)
NEED_STORED_OPERANDS = KERNELS - ops_with(Trait.FUSES_OPERANDS)
RECOMPUTED = frozenset(OPS) - KERNELS - ops_with(Trait.DEAR)  # in each fusion that uses them, rather than stored
_STRIDING, _BRANCHING = ops_with(Trait.STRIDING), ops_with(Trait.BRANCHING)
_KEEPING_LOOPS = ops_with(Trait.ELEMENTWISE | Trait.ALIAS)


def is_strided(op: str, operands: Sequence[TensorType], strided: Sequence[bool]) -> bool:
    """Whether a fusion that ends here keeps its nested loops, and is not one flat loop."""
    return operands[0].size > 1 if op in _STRIDING else op in _KEEPING_LOOPS and any(strided)


def branching(op: str, result: TensorType) -> Work:
    """What an op adds to a fusion that it is not the end of."""
    return {"branching": result.size} if op in _BRANCHING else {}


class Fusion(NamedTuple):
    """How XLA is expected to fuse a graph."""

    stored: list[bool]  # whether each node is written to memory
    repeats: list[int]  # in how many fusions each is computed


def fusion_of(graph: Graph) -> Fusion:
    scopes = graph.node_scopes()
    stored = [node.op in STRUCTURAL or node.op in KERNELS for node in graph.nodes]
    for root in graph.roots:
        stored[root] = True
    fusions: list[set[int]] = [set() for _ in graph.nodes]  # the stored nodes that each is computed for
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        # XLA itself turns a division by a broadcast into a multiplication.
        by_broadcast = node.op == "Divide" and graph.nodes[node.args[1]].op in ("BroadcastInDim", "Constant")
        stored[index] |= len(fusions[index]) > 1 and not (node.op in RECOMPUTED or by_broadcast)
        wanted = node.op == OPAQUE or node.op in NEED_STORED_OPERANDS or (node.op in ALIASES and stored[index])
        for arg in node.args:
            stored[arg] |= wanted or (0 <= scopes[arg] != scopes[index] and graph.nodes[arg].op != "BroadcastInDim")
            if len(fusions[arg]) < _MOST_REPEATS:
                fusions[arg] |= {index} if stored[index] else fusions[index]
    repeats = [1 if kept else max(1, min(_MOST_REPEATS, len(own))) for own, kept in zip(fusions, stored, strict=True)]
    return Fusion(stored, repeats)


def must_be_written(op: str, attrs: tuple[Any, ...]) -> bool:
    """Whether storing this op's value takes a kernel beyond the op's own work."""
    if op == "Constant":
        return bool(attrs[0].is_splat and attrs[0].type.size > 1)
    return op not in ALIASES and op not in KERNELS and op != "ClosedOver"


class Peaks(NamedTuple):
    """The most bytes live at once, arguments and results included."""

    in_order: int  # if the nodes run as they are listed
    eager: int  # if each runs as soon as it can, as XLA likes to schedule them on a CPU


def peaks_of(graph: Graph) -> Peaks:
    stored = [
        kept or (node.op == "Concatenate" and node.attrs[0] == node.type.rank - 1)  # which XLA does not fuse
        for node, kept in zip(graph.nodes, fusion_of(graph).stored, strict=True)
    ]
    depths: list[int] = []
    for node, kept in zip(graph.nodes, stored, strict=True):
        depths.append(max([depths[arg] + kept for arg in node.args], default=0))
    return Peaks(_peak(graph, stored, range(len(stored))), _peak(graph, stored, depths))


def _peak(graph: Graph, stored: list[bool], steps: Sequence[int]) -> int:
    """`steps` says when each node runs."""
    last_use = list(steps)
    for root in graph.roots:
        last_use[root] = len(graph.nodes)
    for index in reversed(range(len(graph.nodes))):
        node = graph.nodes[index]
        holds_operands = not stored[index] or node.op in ALIASES or node.op in IN_PLACE
        for arg in node.args:
            last_use[arg] = max(last_use[arg], last_use[index] if holds_operands else steps[index])
    changes = [0] * (len(graph.nodes) + 2)
    for index, node in enumerate(graph.nodes):
        if stored[index] and node.op not in (CAPTURE, *ALIASES, *IN_PLACE):
            is_argument = node.op == PARAMETER and node.attrs[0] == ROOT
            changes[steps[index]] += node.type.nbytes
            changes[-1 if is_argument else last_use[index] + 1] -= node.type.nbytes
    return max(accumulate(changes))


def interface_bytes(graph: Graph) -> int:
    arguments = [node for node in graph.nodes if node.op == PARAMETER and node.attrs[0] == ROOT]
    return sum(node.type.nbytes for node in (*arguments, *(graph.nodes[result] for result in graph.results)))
