"""Formats other than StableHLO text, turned into MLIR bytecode. These parsers can abort, so they run in a worker."""

import re
from typing import Any, NamedTuple

import jax
from jax.extend import mlir as extend_mlir
from jax.extend.mlir import ir

from egraph_xla.ir.types import Array
from egraph_xla.mlir import ordering, protobuf, xla
from egraph_xla.mlir.program import bytecode_of
from egraph_xla.mlir.signature import HloSignature, flatten_aliases
from egraph_xla.readers.unfuse import remove_compiler_ops

MLIR_MAGIC = b"ML\xefR"
_QUOTED_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|/\*.*?\*/')


class Imported(NamedTuple):
    bytecode: bytes
    signature: HloSignature | None = None
    arguments: list[Array] | None = None
    warnings: tuple[str, ...] = ()


def import_hlo_text(data: bytes) -> Imported:
    text = data.decode(errors="replace")
    if "{...}" in text and "{...}" in _QUOTED_OR_COMMENT.sub("", text):
        raise ValueError(
            "its large constants were elided as {...}; dump it again with XLA_FLAGS=--xla_dump_large_constants"
        )
    return _import_hlo(xla.hlo_text_to_proto(text), None, may_have_order="control-predecessors" in text)


def import_binary(data: bytes) -> Imported:
    if data.startswith(MLIR_MAGIC):
        if b"StableHLO_v" in data[:32]:
            return _import_artifact(data)
        ir.Module.parse(data, xla.make_context())
        return Imported(data)
    try:
        module, arguments = protobuf.unwrap_module(data)
    except ValueError as not_a_proto:
        try:
            exported = jax.export.deserialize(bytearray(data))
        except Exception:
            raise ValueError(f"it is in no known format, or is damaged (read as an HLO proto, {not_a_proto})") from None
        return _import_artifact(bytes(exported.mlir_module_serialized))
    return _import_hlo(module, arguments, may_have_order=True)


def _verified(module: Any) -> bytes:
    module.operation.verify()
    return bytecode_of(module)


def _import_artifact(data: bytes) -> Imported:
    with xla.make_context() as context:
        return Imported(_verified(extend_mlir.deserialize_portable_artifact(data, context)))


def _import_hlo(proto: bytes, arguments: list[Array] | None, may_have_order: bool) -> Imported:
    proto, has_order = ordering.marked(proto) if may_have_order else (proto, False)
    with xla.make_context(), ir.Location.unknown():
        module = ir.Module.parse(xla.hlo_proto_to_bytecode(proto))
        remove_compiler_ops(module)
        signature = flatten_aliases(module, *xla.hlo_signature(proto))
        return Imported(_verified(module), signature, arguments, (ordering.WARNING,) * has_order)
