"""Asks XLA to compile a loop as one kernel, which it does for a call with the right attributes."""

import itertools
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

_ATTRIBUTES = {"inlineable": "false", "xla_cpu_small_call": "true"}


def as_one_kernel(loop: Any, module: Any) -> Any:
    """Moves `loop`, whose results have no users yet, into a function, and gives the call that takes its place."""
    ops = list(_within(loop))
    defined = {value for op in ops for value in op.results}
    defined |= {value for op in ops for region in op.regions for block in region.blocks for value in block.arguments}
    outer = list(dict.fromkeys(value for op in ops for value in op.operands if value not in defined))
    symbols, results = ir.SymbolTable(module), [result.type for result in loop.results]
    name = next(name for number in itertools.count() if (name := f"one_kernel_{number}") not in symbols)
    call = func.CallOp(results, name, outer)
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {k: ir.StringAttr.get(v) for k, v in _ATTRIBUTES.items()}
    )
    at_end = ir.InsertionPoint(module.regions[0].blocks[0])
    block = func.FuncOp(
        name, ([value.type for value in outer], results), visibility="private", ip=at_end
    ).add_entry_block()
    loop.move_before(func.ReturnOp(list(loop.results), ip=ir.InsertionPoint(block)))
    arguments = dict(zip(outer, block.arguments, strict=True))
    for op in ops:
        for position, value in enumerate(op.operands):
            op.operands[position] = arguments.get(value, value)
    return call.operation


def _within(op: Any) -> Iterator[Any]:
    yield op
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _within(inner.operation)
