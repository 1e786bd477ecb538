"""A program in each output format."""

import io
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import mlir as extend_mlir
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from egraph_xla.errors import OptimizationError
from egraph_xla.mlir import ordering, xla
from egraph_xla.mlir.copies import copy_for_xla
from egraph_xla.mlir.payloads import spliced
from egraph_xla.mlir.program import Program, bytecode_of
from egraph_xla.mlir.signature import ALIASES, HloSignature

_CHUNK_BYTES = 1 << 26


def bytecode(program: Program) -> bytes:
    return serialize(program, "bytecode")


class _Chunks(io.RawIOBase):
    def __init__(self) -> None:
        self.texts = deque[str]()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.texts.append(str(data, "utf-8"))
        return len(data)


def stablehlo_text(program: Program) -> str:
    """Large constants make gigabytes of text, so each chunk is freed as it is added."""
    chunks, text = _Chunks(), ""
    with io.BufferedWriter(chunks, _CHUNK_BYTES) as buffered:
        write(program, "stablehlo", buffered)
    for _ in range(len(chunks.texts)):
        text += chunks.texts.popleft()
    return text


def portable_artifact(program: Program) -> bytes:
    version = stablehlo.get_version_from_compatibility_requirement(stablehlo.StablehloCompatibilityRequirement.WEEK_4)
    return bytes(extend_mlir.serialize_portable_artifact(bytecode_of(_module_for_xla(program)), version, True))


def _module_for_xla(program: Program) -> Any:
    return copy_for_xla(_with_payloads(program))


def _with_payloads(program: Program) -> Any:
    module = program.module
    return ir.Module.parse(serialize(program, "stablehlo"), module.context) if program.payloads else module


def runnable_copy(program: Program) -> Program:
    """A copy whose entry has the name that XLA looks for."""
    copy = Program(program.name, _module_for_xla(program))
    with copy.module.context:
        copy.entry.attributes["sym_name"] = ir.StringAttr.get("main")
    return copy


def hlo_proto(program: Program) -> bytes:
    signature, copy = program.signature, runnable_copy(program)
    with copy.module.context, ir.Location.unknown():
        if signature and not signature.is_flat:
            _restore_tuples(copy, signature)
        elif signature:
            copy.module.operation.attributes[ALIASES] = ir.Attribute.parse(signature.aliases)
        proto = xla.bytecode_to_hlo_proto(bytecode(copy), bool(signature and signature.is_flat and signature.result))
    return ordering.restored(proto)


def _restore_tuples(program: Program, signature: HloSignature) -> None:
    flat, module = program.entry, program.module

    def nested_type(nest: xla.Nest, leaves: Iterator[Any]) -> Any:
        return next(leaves) if nest is None else ir.TupleType.get_tuple([nested_type(part, leaves) for part in nest])

    def unpack(nest: xla.Nest, value: Any) -> list[Any]:
        if nest is None:
            return [value]
        return [leaf for at, part in enumerate(nest) for leaf in unpack(part, stablehlo.get_tuple_element(value, at))]

    def pack(nest: xla.Nest, leaves: Iterator[Any]) -> Any:
        return next(leaves) if nest is None else stablehlo.tuple([pack(part, leaves) for part in nest])

    flat.attributes["sym_name"], flat.attributes["sym_visibility"] = map(ir.StringAttr.get, ("main.flat", "private"))
    flat_type = flat.attributes["function_type"].value
    flat_inputs = iter(flat_type.inputs)
    inputs = [nested_type(nest, flat_inputs) for nest in signature.parameters]
    result = nested_type(signature.result, iter(flat_type.results))
    block = func.FuncOp("main", (inputs, [result]), ip=ir.InsertionPoint(module.body)).add_entry_block()
    with ir.InsertionPoint(block):
        leaves = [leaf for pair in zip(signature.parameters, block.arguments, strict=True) for leaf in unpack(*pair)]
        func.ReturnOp([pack(signature.result, iter(func.CallOp(list(flat_type.results), "main.flat", leaves).results))])
    module.operation.attributes[ALIASES] = ir.Attribute.parse(signature.aliases)
    for name in [name for name in module.operation.attributes if name.startswith("mhlo.xla_entry_computation_")]:
        del module.operation.attributes[name]


def _print(program: Program, stream: Any) -> None:
    program.module.operation.print(
        file=stream, binary=True, enable_debug_info=program.has_locations, assume_verified=True
    )


def _write_text(program: Program, stream: Any) -> None:
    if not program.payloads:
        _print(program, stream)
        return
    printed = io.BytesIO()
    _print(program, printed)
    stream.writelines(spliced(printed.getvalue(), program.payloads))


_WRITERS: dict[str, Callable[[Program, Any], None]] = {
    "stablehlo": _write_text,
    "bytecode": lambda program, stream: _with_payloads(program).operation.write_bytecode(file=stream),
    "portable": lambda program, stream: stream.write(portable_artifact(program)),
    "hlo": lambda program, stream: stream.write(xla.hlo_proto_to_text(hlo_proto(program)).encode()),
    "hlo-proto": lambda program, stream: stream.write(hlo_proto(program)),
}


def write(program: Program, format: str, stream: Any) -> None:
    if format not in _WRITERS:
        raise ValueError(f"format must be one of {', '.join(_WRITERS)}, not {format!r}")
    try:
        _WRITERS[format](program, stream)
    except (RuntimeError, ValueError, ir.MLIRError) as error:
        raise OptimizationError(f"{program.name}: cannot be written as {format}: {str(error)[:500]}") from None


def serialize(program: Program, format: str) -> bytes:
    output = io.BytesIO()
    write(program, format, output)
    return output.getvalue()
