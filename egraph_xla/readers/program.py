"""Any accepted source as a verified MLIR module."""

import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.mlir import ir

from egraph_xla.errors import InputError
from egraph_xla.mlir import xla
from egraph_xla.mlir.payloads import cut_out
from egraph_xla.mlir.program import Program, bytecode_of
from egraph_xla.readers import files, foreign
from egraph_xla.readers.closures import closed_over
from egraph_xla.system.interrupts import interruptible
from egraph_xla.system.limits import MAX_NESTING
from egraph_xla.system.pools import PARSERS
from egraph_xla.system.worker import Handover, WorkerFailure

Source: TypeAlias = str | bytes | os.PathLike[str] | jax.stages.Lowered | jax.export.Exported

_PARSER_SECONDS = 600
_PARSER_BYTES = 16 << 30
_HLO_START = re.compile(rb"(?s)(?:\s|//[^\n]*\n|/\*.*?\*/)*+(?:HloModule\b|ENTRY\b|(?!module\b)%?[\w.-]+\s*[({])")
_NOT_A_BRACKET = re.compile(rb'(?:"(?:[^"\\\n]++|\\.)*+"|//[^\n]*|->|[<>]=|[^][(){}<>"/-]++|["/-])++')
_OTHER_FRAMEWORKS = {
    # A protobuf that opens with a small version number. Those of XLA open with a name or a module.
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]": "this is an ONNX model. Make it a JAX function with "
    "jaxonnxruntime, and pass that to egraph_xla.jit",
    rb"PK\x03\x04.*?(?:data\.pkl|constants\.pkl|archive_format|serialized_exported_program|/models/|/data/)"
    rb"|\x80\x02\x8a\x0al\xfc\x9c": "this is a PyTorch file. Load the model, make it a JAX function with "
    "torchax.extract_jax, and pass that to egraph_xla.jit",
}


@interruptible
def load(source: Source) -> Program:
    if isinstance(source, jax.stages.Lowered):
        program = _parse("<lowered>", bytecode_of(source.compiler_ir("stablehlo")))
        program.closed_over = closed_over(program, xla.constants_of(source))
        return program
    name, content = _content(source)
    if not content or content.isspace():
        raise InputError(f"{name}: the input is empty")
    is_text = files.is_text(content)
    _refuse_other_frameworks(name, content)
    if is_text and not _HLO_START.match(content):
        content, payloads = cut_out(content)
        _refuse_deep_nesting(name, content)
        return _parse(name, content, has_locations=b"loc(" in content, payloads=payloads)
    if is_text:
        _refuse_deep_nesting(name, content)
    handover = Handover(content)
    del content
    imported = _import(name, "import_hlo_text" if is_text else "import_binary", handover)
    bytecode, signature, arguments, warnings = imported
    return _parse(name, bytecode, signature=signature, arguments=arguments, warnings=warnings)


def target_of(source: object, given: str | None = None) -> str:
    """Unless one is `given`, what the source was lowered for. A GPU's output holds nothing private to a CPU."""
    if given is not None or not isinstance(source, jax.stages.Lowered | jax.export.Exported):
        return "cpu" if given is None else given
    platforms = source.platforms if isinstance(source, jax.export.Exported) else xla.platforms_of(source)
    return "cpu" if set(platforms) == {"cpu"} else "gpu"


def _content(source: Source) -> tuple[str, bytes]:
    if isinstance(source, jax.export.Exported):
        return source.fun_name, source.mlir_module().encode()
    if isinstance(source, str):
        if len(source) < 4096 and source.strip() and "\n" not in source and not set("{(") & set(source):
            raise InputError(f"{source!r} is not a program; to read a file, pass a pathlib.Path")
        return "<text>", source.removeprefix("\ufeff").encode(errors="replace")
    if isinstance(source, bytes | bytearray | memoryview):
        return "<bytes>", files.unpack(bytes(source), "<bytes>")
    if not isinstance(source, os.PathLike):
        raise TypeError(f"expected text, bytes, a Path, a Lowered or an Exported, not {type(source).__name__}")
    path = Path(source)
    if path.is_dir():
        path, *others = files.programs_in(path)
        if others:
            raise InputError(f"{source}: the folder holds {len(others) + 1} programs; name one, such as {path.name}")
    name = files.name_of(path)
    return name, files.unpack(files.read_program(path), name)


def _refuse_other_frameworks(name: str, content: bytes) -> None:
    for start, way_in in _OTHER_FRAMEWORKS.items():
        if re.match(start, content[:4096], re.DOTALL):
            raise InputError(f"{name}: {way_in}")


def _refuse_deep_nesting(name: str, text: bytes) -> None:
    """Both parsers recurse, and would overflow the stack."""
    brackets = _NOT_A_BRACKET.sub(b"", text)
    steps = np.where(np.isin(np.frombuffer(brackets, np.uint8), list(b"([{<")), np.int32(1), np.int32(-1))
    depths = np.cumsum(steps, dtype=np.int32)
    if (depths - np.minimum.accumulate(np.minimum(depths, 0))).max(initial=0) > MAX_NESTING:
        raise InputError(f"{name}: brackets nest deeper than the limit of {MAX_NESTING}")


def _import(name: str, function: str, content: Handover) -> foreign.Imported:
    try:
        with PARSERS.borrow() as worker:
            call = f"{foreign.__name__}:{function}"
            imported: foreign.Imported = worker.call(call, content, seconds=_PARSER_SECONDS, memory=_PARSER_BYTES)
            return imported
    except WorkerFailure as failure:
        reason = failure.detail.partition(": ")[2] if failure.cause == "error" else f"XLA's reader stopped ({failure})"
        raise InputError(f"{name}: {_shortened(reason)}") from None


def _shortened(message: str) -> str:
    return "\n".join(line[:300] for line in message.strip().splitlines()[:4])


def _parse(name: str, content: bytes, **details: Any) -> Program:
    try:
        module = ir.Module.parse(content, xla.make_context())
    except (ir.MLIRError, TypeError, UnicodeError) as error:
        reason = str(error).removeprefix("Unable to parse module assembly:").replace('error: "-":', "line ")
        raise InputError(f"{name}: not valid StableHLO or HLO: {_shortened(reason)}") from None
    program = Program(name, module, **details)
    _ = program.entry
    return program
