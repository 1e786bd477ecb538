"""Undoes what XLA's optimizer leaves in a dump. XLA aborts if it is handed these ops again."""

from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo


def remove_compiler_ops(module: Any) -> None:
    found: list[Any] = []

    def collect(op: Any) -> Any:
        if op.name in _REPLACEMENTS:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect, ir.WalkOrder.POST_ORDER)
    for op in found:
        with ir.InsertionPoint(op), op.location:
            for old, new in zip(op.results, _REPLACEMENTS[op.name](op), strict=True):
                old.replace_all_uses_with(new)
        op.erase()


def _inline_fusion(fusion: Any) -> list[Any]:
    block = fusion.regions[0].blocks[0]
    for argument, operand in zip(block.arguments, fusion.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *body, terminator = block.operations
    for op in body:
        op.move_before(fusion)
    return list(terminator.operands)


def _spell_out_bitcast(bitcast: Any) -> list[Any]:
    """A bitcast keeps the order in memory: put the axes in that order, reshape, and put them back."""
    result = bitcast.results[0].type
    source_order, result_order = (
        np.array(ir.DenseIntElementsAttr(bitcast.attributes[name]))[::-1].astype(int).tolist()
        for name in ("source_layout", "result_layout")
    )
    value = stablehlo.transpose(bitcast.operands[0], source_order)
    if value.type.element_type != result.element_type:
        value = stablehlo.bitcast_convert(ir.RankedTensorType.get(value.type.shape, result.element_type), value)
    in_memory = ir.RankedTensorType.get([result.shape[axis] for axis in result_order], result.element_type)
    return [stablehlo.transpose(stablehlo.reshape(in_memory, value), np.argsort(result_order).astype(int).tolist())]


_REPLACEMENTS = {
    "mhlo.fusion": _inline_fusion,
    "mhlo.copy": lambda copy: list(copy.operands),
    "mhlo.bitcast": _spell_out_bitcast,
}
