"""Large constants become arguments of the programs that race, so they are sent once, and not printed or compiled."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import LARGEST_LITERAL, Array, TensorType
from egraph_xla.mlir import attributes
from egraph_xla.mlir.program import Program
from egraph_xla.mlir.symbols import symbols_of

_CONSTANT, _CALL = "stablehlo.constant", "func.call"
_OPEN_REGIONS = ("stablehlo.while", "stablehlo.case", "stablehlo.if")  # those that can use a value from outside
_CHEAP = {f"stablehlo.{name}" for name in ("broadcast_in_dim", "convert", "reshape", "slice", "transpose")}


class Weights:
    """Those of one program. MLIR keeps one copy of equal attributes, so they stand for themselves in its rewrites."""

    def __init__(self, program: Program) -> None:
        functions = (op for op in symbols_of(program.module).values() if op.name == "func.func")
        constants = [op for function in functions for op in _ops_in(function) if _is_weight(op)]
        self._attributes = list(dict.fromkeys(op.attributes["value"] for op in constants))

    def values(self) -> Iterator[Array | TensorType]:
        """Views of MLIR's own memory, or only the type where NumPy cannot view that. No rule has read those."""
        for attribute in self._attributes:
            type = attributes.tensor_type(attribute.type)
            yield np.asarray(attribute) if DTYPES[type.dtype].numpy.isbuiltin == 1 else type

    def pass_as_arguments(self, copy: Program) -> None:
        """Changes `copy` so that it takes all of them after its own arguments."""
        if not self._attributes:
            return
        symbols = symbols_of(copy.module)

        @cache
        def extend(name: str) -> None:
            function = symbols[name]
            added = _add_arguments(function, [attribute.type for attribute in self._attributes])
            arguments = dict(zip(self._attributes, added, strict=True))
            ops = list(_ops_in(function))
            for op in [op for op in ops if _is_weight(op) and op.attributes["value"] in arguments]:
                ops.remove(op)
                op.result.replace_all_uses_with(arguments[op.attributes["value"]])
                op.erase()
            for call in (op for op in ops if op.name == _CALL and holds_one(op.attributes["callee"].value)):
                extend(call.attributes["callee"].value)
                _add_operands(call, added)

        @cache
        def holds_one(name: str) -> bool:
            ops = _ops_in(symbols[name])
            return any(_is_weight(op) or (op.name == _CALL and holds_one(op.attributes["callee"].value)) for op in ops)

        with copy.module.context, ir.Location.unknown():
            extend("main")


def _ops_in(outer: Any) -> Iterator[Any]:
    for op in (view.operation for region in outer.regions for block in region.blocks for view in block.operations):
        yield op
        yield from _ops_in(op) if op.name in _OPEN_REGIONS else ()


def _is_weight(op: Any) -> bool:
    if op.name != _CONSTANT or (type := attributes.tensor_type(op.result.type)).size <= LARGEST_LITERAL:
        return False
    is_plain = DTYPES[type.dtype].kind != "complex" and attributes.is_dense_constant(op)
    return is_plain and not attributes.is_splat_constant(op, type) and not _is_folded(op.result)


def _is_folded(value: Any) -> bool:
    """Whether XLA may do real work on it while compiling. A race must then see the constant, as XLA will."""
    users = (use.owner.operation for use in value.uses)
    folded = (op for op in users if len(op.results) and all(map(_is_constant, op.operands)))
    return any(op.name not in _CHEAP or _is_folded(op.result) for op in folded)


def _is_constant(value: Any) -> bool:
    pending, seen = [value], set()
    while pending:
        if (own := pending.pop()) not in seen:
            if not isinstance(own, ir.OpResult):
                return False
            seen.add(own)
            pending += own.owner.operands
    return True


def _add_arguments(function: Any, types: Sequence[Any]) -> list[Any]:
    old = function.attributes["function_type"].value
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([*old.inputs, *types], old.results))
    if "arg_attrs" in function.attributes:
        function.attributes["arg_attrs"] += [ir.DictAttr.get({})] * len(types)
    return [function.regions[0].blocks[0].add_argument(type, function.location) for type in types]


def _add_operands(call: Any, values: Sequence[Any]) -> None:
    with ir.InsertionPoint(call), call.location:
        types = [result.type for result in call.results]
        longer = ir.Operation.create(_CALL, types, [*call.operands, *values], attributes.dict_of(call))
    for old, new in zip(call.results, longer.results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()
