"""Asks XLA to compile a loop as one kernel, which it does for a call with the right attributes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from egraph_xla.ir.graph import WHILE

_CONSTANT = "stablehlo.constant"
_ATTRIBUTES = {"inlineable": "false", "xla_cpu_small_call": "true"}
# These decline a loop with kernels that could run side by side, but not one whose body is a single call.
_WANTS_SEQUENTIAL_BODIES = jax.__version_info__ >= (0, 11)


def as_one_kernel(loop: Any, module: Any) -> Any:
    """Moves `loop` into a function, and gives the call that takes its place."""
    for inner in reversed([op for op in _within(loop) if op.name == WHILE]) if _WANTS_SEQUENTIAL_BODIES else ():
        *ops, end = (op.operation for op in inner.regions[1].blocks[0].operations)
        defined = {value for op in ops for value in op.results}
        if results := [value for value in dict.fromkeys(end.operands) if value in defined]:
            with ir.InsertionPoint(end):
                _outlined(ops, results, module)
    return _outlined([loop], list(loop.results), module)


def _outlined(roots: Sequence[Any], results: Sequence[Any], module: Any) -> Any:
    """Moves `roots` into a function, and gives the call that takes their place."""
    ops = [op for root in roots for op in _within(root)]
    defined = {value for op in ops for value in op.results}
    defined |= {value for op in ops for region in op.regions for block in region.blocks for value in block.arguments}
    outer = list(dict.fromkeys(value for op in ops for value in op.operands if value not in defined))
    constants = [value for value in outer if isinstance(value, ir.OpResult) and value.owner.name == _CONSTANT]
    passed = [value for value in outer if value not in constants]
    # If a call's results are exactly a loop's carries, XLA takes those that it is passed in place for constant.
    spare = ir.DenseElementsAttr.get(np.zeros((), np.int32))
    symbols, types = ir.SymbolTable(module), [*(result.type for result in results), spare.type]
    name = next(name for number in itertools.count() if (name := f"one_kernel_{number}") not in symbols)
    call = func.CallOp(types, name, passed)
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {k: ir.StringAttr.get(v) for k, v in _ATTRIBUTES.items()}
    )
    at_end = ir.InsertionPoint(module.regions[0].blocks[0])
    block = func.FuncOp(name, ([v.type for v in passed], types), visibility="private", ip=at_end).add_entry_block()
    inner = dict(zip(passed, block.arguments, strict=True))
    inner |= {value: value.owner.clone(ir.InsertionPoint(block)).result for value in constants}
    for value, returned in zip(results, call.results, strict=False):
        value.replace_all_uses_with(returned)
        inner[returned] = value
    with ir.InsertionPoint(block):
        end = func.ReturnOp([*results, stablehlo.constant(spare)])
    for root in roots:
        root.move_before(end)
    for op in ops:
        for position, value in enumerate(op.operands):
            op.operands[position] = inner.get(value, value)
    return call.operation


def _within(op: Any) -> Iterator[Any]:
    yield op
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _within(inner.operation)
