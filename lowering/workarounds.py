"""Ways round the bugs of XLA that rewritten code can walk into. Numbers are those of openxla/xla's issues."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from egraph_xla.costs.fusion import KERNELS
from egraph_xla.ir.dtypes import DTYPES, integer_range
from egraph_xla.ir.graph import OPAQUE, RESULT, STRUCTURAL, Graph, Node, behind
from egraph_xla.lowering.emitter import Emitter
from egraph_xla.mlir.attributes import tensor_type
from egraph_xla.ops import OPS, Trait, ops_with
from egraph_xla.ops.dots import as_matrices

_VIEWS = frozenset(OPS[name].mlir_names[0] for name in (*ops_with(Trait.VIEW), "Convert"))
_FREE_IN_MEMORY = ops_with(Trait.LAYOUT)
_LARGEST_FUSION = 256  # ops


def clamp_nested_slices(out: Emitter, value: Any, clamped: set[Any]) -> None:
    """XLA merges nested dynamic slices by adding the starts, and forgets that each is clamped (49121).

    A gather with one index becomes a dynamic slice first. This looks at the op that made `value`, and `clamped`
    collects the ops that are done.
    """
    outer = _slice_behind(value)
    inner = _slice_behind(outer.operands[0]) if outer else None
    for op in (inner, outer) if inner else ():
        if op not in clamped:
            clamped.add(op)
            _clamp_starts(out, op)


def _slice_behind(value: Any) -> Any:
    while isinstance(value, ir.OpResult):
        op = value.owner.operation
        if op.name == "stablehlo.dynamic_slice":
            return op
        if op.name == "stablehlo.gather" and set(op.operands[1].type.shape) <= {1}:
            return op
        if op.name not in _VIEWS:
            break
        value = op.operands[0]
    return None


def _clamp_starts(out: Emitter, op: Any) -> None:
    shape, sizes = op.operands[0].type.shape, list(op.attributes["slice_sizes"])
    axes = list(range(len(shape)))
    if op.name == "stablehlo.gather":
        axes = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"]).start_index_map
    with ir.InsertionPoint(op), op.location:
        for position, axis in enumerate(axes, 1):
            dtype = tensor_type(op.operands[position].type).dtype
            if dtype in DTYPES and shape[axis] >= sizes[axis]:
                last = out.scalar(min(shape[axis] - sizes[axis], integer_range(dtype)[1]), dtype)
                op.operands[position] = stablehlo.clamp(out.scalar(0, dtype), op.operands[position], last)


def updates_to_store(graph: Graph) -> dict[int, int]:
    """The updates in place that could overwrite what they have yet to read, with the position of the new values.

    On a CPU, XLA misses that the new values come from the array itself if a reshape lies between the two, and it
    moves a reshape of the result to there (49176). Storing the new values first keeps them out of that kernel.
    """
    nodes = graph.nodes
    reshaped = {behind(nodes, index, _FREE_IN_MEMORY) for index, node in enumerate(nodes) if node.op in _FREE_IN_MEMORY}
    reshaped |= {nodes[index].args[0] for index in reshaped if nodes[index].op == RESULT}
    found: dict[int, int] = {}
    for index, node in enumerate(nodes):
        is_scatter = node.op == OPAQUE and (node.attrs[1].name, node.attrs[1].operands) == ("stablehlo.scatter", 3)
        is_update = node.op == OPAQUE and node.attrs[1].name == "stablehlo.dynamic_update_slice"
        is_scatter |= node.op in ("Scatter", "ScatterAdd", "ScatterBlocks", "ScatterEach")
        at = 2 if is_scatter else 1 if is_update or node.op in ("DynamicUpdateSlice", "DynamicUpdateBlock") else 0
        if at and (index in reshaped or nodes[node.args[0]].op in _FREE_IN_MEMORY):
            found |= {index: at} if _reads(nodes, node.args[at], behind(nodes, node.args[0], _FREE_IN_MEMORY)) else {}
    return found


def _reads(nodes: Sequence[Node], index: int, array: int) -> bool:
    """Whether the fusion that computes a node may read `array`. One too large to search is taken to."""
    queue, seen = [index], {index}
    for at in queue:
        if at == array or len(queue) > _LARGEST_FUSION:
            return True
        if at > array and nodes[at].op not in STRUCTURAL and nodes[at].op not in KERNELS:
            queue += [arg for arg in nodes[at].args if arg not in seen]
            seen.update(nodes[at].args)
    return False


def with_plain_vector_products(graph: Graph) -> Graph:
    """For a CPU, on which every precision is that of the type. Given any but the default, newer versions of XLA
    add a product with a vector one term at a time, which is slow and drifts."""

    def plain(node: Node) -> Node:
        if node.op != "DotGeneral":
            return node
        product = as_matrices(node.attrs[0], *(graph.nodes[arg].type.shape for arg in node.args))
        return node._replace(attrs=(node.attrs[0], "DEFAULT")) if min(product.rows, product.columns) == 1 else node

    return replace(graph, nodes=tuple(map(plain, graph.nodes)))
