"""Lets a program with Python callbacks race. The worker answers each with zeros, so no effect happens twice."""

import re
from typing import Any

from jax.extend.mlir import ir

from egraph_xla.errors import OptimizationError
from egraph_xla.ir.types import UNMODELLED, TensorType
from egraph_xla.mlir.attributes import dict_of, tensor_type
from egraph_xla.mlir.program import Program

Stubs = tuple[tuple[TensorType, ...], ...]  # by each callback's index, its results; a token is UNMODELLED

_CALLBACK = re.compile(r"xla_ffi_python_[cg]pu_callback")
_TRANSFERS = {f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv")}
_TOKEN, _EMPTY = "!stablehlo.token", "tensor<0xi1>"


def stubs_for(program: Program) -> Stubs:
    """Raises OptimizationError for any other effect."""
    results: dict[int, tuple[TensorType, ...]] = {}
    effects = []

    def visit(op: Any) -> Any:
        own = dict_of(op) if op.name == "stablehlo.custom_call" else {}
        target, config = own["call_target_name"].value if own else "", own.get("mhlo.backend_config", ())
        if _CALLBACK.fullmatch(target) and "index" in config:
            results[config["index"].value] = tuple(tensor_type(result.type) for result in op.results)
        elif op.name in _TRANSFERS or "callback" in target or str(own.get("has_side_effect")) == "true":
            effects.append(target or op.name)
        return ir.WalkResult.ADVANCE

    program.module.operation.walk(visit)
    if effects:
        raise OptimizationError(f"it has side effects ({effects[0]})")
    return tuple(results.get(index, ()) for index in range(max(results, default=-1) + 1))


def array_types(program: Program) -> list[TensorType]:
    """Of its arguments, after `remove_tokens`. Raises OptimizationError if one is no plain array."""
    arguments = program.entry.regions[0].blocks[0].arguments
    types = [tensor_type(_EMPTY if str(own.type) == _TOKEN else own.type) for own in arguments]
    if UNMODELLED in types:
        raise OptimizationError("it has arguments that are not plain arrays")
    return types


def remove_tokens(copy: Program) -> None:
    """Ordered effects pass tokens into `main` and out of it. Empty arrays take their places."""
    main = copy.entry
    block = main.regions[0].blocks[0]
    end = block.operations[len(block.operations) - 1]
    with main.context, ir.Location.unknown(), ir.InsertionPoint.at_block_begin(block):
        for token in (argument for argument in block.arguments if str(argument.type) == _TOKEN):
            token.replace_all_uses_with(ir.Operation.create("stablehlo.create_token", [token.type]).result)
            token.set_type(ir.Type.parse(_EMPTY))
            for at in (at for at, result in enumerate(end.operands) if str(result.type) == _TOKEN):
                end.operands[at] = token
        types = [[own.type for own in values] for values in (block.arguments, end.operands)]
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        for name in {"arg_attrs", "res_attrs"}.intersection(main.attributes):
            kept = [{own.name: own.attr for own in each if own.name != "jax.token"} for each in main.attributes[name]]
            main.attributes[name] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, kept)))
