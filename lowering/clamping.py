"""XLA merges a dynamic slice of a dynamic slice by adding the starts, and forgets that each is clamped.

A gather with one index becomes a dynamic slice first. Rewrites can make such pairs, so their starts are clamped here.
"""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from egraph_xla.ir.dtypes import DTYPES, integer_range
from egraph_xla.lowering.encode import scalar
from egraph_xla.readers.attributes import tensor_type

_VIEWS = frozenset(f"stablehlo.{name}" for name in ("reshape", "transpose", "slice", "broadcast_in_dim", "convert"))


def clamp_nested_slices(value: Any, clamped: set[Any]) -> None:
    """Looks at the op that made `value`. `clamped` collects the ops that are done."""
    outer = _slice_behind(value)
    inner = _slice_behind(outer.operands[0]) if outer else None
    for op in (inner, outer) if inner else ():
        if op not in clamped:
            clamped.add(op)
            _clamp_starts(op)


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


def _clamp_starts(op: Any) -> None:
    shape, sizes = op.operands[0].type.shape, list(op.attributes["slice_sizes"])
    axes = list(range(len(shape)))
    if op.name == "stablehlo.gather":
        axes = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"]).start_index_map
    with ir.InsertionPoint(op), op.location:
        for position, axis in enumerate(axes, 1):
            dtype = tensor_type(op.operands[position].type).dtype
            if dtype in DTYPES and shape[axis] >= sizes[axis]:
                last = scalar(min(shape[axis] - sizes[axis], integer_range(dtype)[1]), dtype)
                op.operands[position] = stablehlo.clamp(scalar(0, dtype), op.operands[position], last)
