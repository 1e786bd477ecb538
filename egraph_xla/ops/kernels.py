"""A region of a graph that runs as machine code of our own."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.graph import OPAQUE, PARAMETER, RESULT, ROOT, STRUCTURAL, WHILE, Graph, Node
from egraph_xla.ir.types import TensorType
from egraph_xla.ops.record import OPS, Op, Trait, define, ops_with, require
from egraph_xla.ops.work import Work

_FLOPS_PER_ELEMENT = 3  # a product keeps its operands in registers, and fuses its two steps
_PER_ELEMENT = 4  # operations, with the loads, the stores and the waits for earlier results
_PER_OP = 8  # elements, whose arithmetic takes as long as an op does at the least
_FEW, _CACHED = 256, 1 << 20  # elements, and bytes
_NATIVE_TYPES = {
    "pred",
    "f16",
    "bf16",
    "f32",
    "f64",
    "c64",
    "c128",
    *(f"{sign}{8 << n}" for sign in "su" for n in range(4)),
}


class Forms(NamedTuple):
    """How all kernels of one program take their functions, so that equal arguments give equal results."""

    # The ops, each with a type, that take a polynomial and not C's library.
    in_vectors: tuple[tuple[str, str], ...] = ()
    has_fixed_powers: bool = False  # no exponent varies, so a small one may be taken by products and roots


def cheap_ops() -> frozenset[str]:
    """The elementwise ones that take about one instruction."""
    return frozenset(ops_with(Trait.ELEMENTWISE) - ops_with(Trait.DEAR | Trait.APPROXIMATE))


def has_native_form(node: Node, operands: Sequence[TensorType]) -> bool:
    """For an opaque op, this only says whether a kernel can hold its operands and what its regions yield."""
    types = [node.type] if node.op == RESULT else operands if node.op == OPAQUE else [*operands, node.type]
    if not all(part.dtype in _NATIVE_TYPES for own in types for part in own.parts or (own,)):
        return False
    if node.op == "Guarded":
        written = node.attrs[0].nodes
        return all(has_native_form(own, [written[arg].type for arg in own.args]) for own in written)
    return node.op in (*STRUCTURAL, "Part") or OPS[node.op].is_native(*OPS[node.op].grouped(operands), *node.attrs)


def size_of_work(node: Node, operands: Sequence[TensorType]) -> float:
    """In a kernel, as the elements of an elementwise op that takes as long."""
    record = OPS[node.op]
    if record.traits & (Trait.VIEW | Trait.GENERATOR | Trait.ALIAS) or node.op in ("DynamicSlice", "Materialize"):
        return 0
    touched = (
        operands[1:] if record.overwrites else [node.type, *operands] if Trait.KERNEL in record.traits else [node.type]
    )
    flops = record.flops(node.type, *record.grouped(operands), *node.attrs)
    return max(flops / _FLOPS_PER_ELEMENT, *(own.size for own in touched))


def native_work(node: Node, operands: Sequence[TensorType]) -> Work:
    """What it adds to a kernel, which starts nothing. Beyond its first elements, an op runs at the machine's limit."""
    if node.op not in OPS or not (size := size_of_work(node, operands)):
        return {}
    record, width = OPS[node.op], max(1, DTYPES[(*operands, node.type)[0].dtype].bits // 32)
    first, rest = min(size, _FEW), max(0, size - _FEW)
    kind = "function" if Trait.APPROXIMATE in record.traits else "arithmetic"
    work = {kind: _PER_ELEMENT * (first * width + _PER_OP)}
    if Trait.CONTRACTION in record.traits:
        work["multiply_add"] = rest * width * _FLOPS_PER_ELEMENT / 2
    else:
        work[kind] += rest * width * record.effort(*record.grouped(operands), *node.attrs)
    # One in four elementwise results is stored.
    moved = [*operands[record.overwrites :], *[node.type][record.overwrites :]] if Trait.KERNEL in record.traits else []
    passes = [(own, 1.0) for own in moved] or [(node.type, 0.25)]
    work["memory_bytes"] = sum(share * _traffic(own) for own, share in passes)
    return work


def _traffic(type: TensorType) -> float:
    return type.nbytes * (0.1 if type.nbytes <= _CACHED else 0.5)


def carrying_work(graph: Graph) -> Work:
    """Each trip of a loop loads and stores the carries that it computes element by element."""
    weights, total = graph.scope_weights(), 0.0
    for loop in (node for node in graph.nodes if node.op == OPAQUE and node.attrs[1].name == WHILE):
        body, count = loop.attrs[1].regions[1]
        updates = (graph.nodes[own] for own in loop.args[len(loop.args) - count :])
        computed = (own.type for own in updates if own.op in OPS and OPS[own.op].elementwise)
        total += weights[body] * sum(2 * _traffic(own) for own in computed)
    return {"memory_bytes": total}


@define
class Kernel(Op):
    """The results of `body`."""

    signature, traits = "operands... : body forms", Trait.KERNEL | Trait.LIBRARY
    frequency, is_internal = 0, True

    def type(self, operands: tuple[TensorType, ...], body: Graph, forms: Forms) -> TensorType:
        parameters = [node for node in body.nodes if node.op == PARAMETER and node.attrs[0] == ROOT]
        require(all(operands[node.attrs[1]] == node.type for node in parameters), "its operands do not fit")
        return TensorType.of_parts(*(body.nodes[result].type for result in body.results))

    def work(self, result: TensorType, operands: tuple[TensorType, ...], body: Graph, forms: Forms) -> Work:
        weights, total = body.scope_weights(), Counter(carrying_work(body))
        for node, scope in zip(body.nodes, body.node_scopes(), strict=True):
            counts = native_work(node, [body.nodes[arg].type for arg in node.args])
            total.update({kind: amount * weights[scope] for kind, amount in counts.items()})
        return dict(total)
