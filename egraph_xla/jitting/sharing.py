"""Optimizes a program once: for this machine, through the cache, and for a cluster, through its key-value store."""

import contextlib
import time
from typing import Any

import jax
from jax.extend.mlir import ir

from egraph_xla.jitting.executables import LARGEST_STORED
from egraph_xla.jitting.optimizer import Inputs
from egraph_xla.locking.files import read_lock
from egraph_xla.locking.subjects import subject_of
from egraph_xla.lowering.formats import bytecode
from egraph_xla.lowering.native import calls
from egraph_xla.mlir import xla
from egraph_xla.mlir.program import Program
from egraph_xla.pipeline import optimize_program
from egraph_xla.report import Report
from egraph_xla.search.settings import Settings
from egraph_xla.system import cache
from egraph_xla.system.records import Codec
from egraph_xla.tuning.decision_cache import key_of, known_values

_CODEC = Codec(calls.Kernel)
_CLUSTER_MILLISECONDS = 600_000


def optimize_once(program: Program, settings: Settings, inputs: Inputs | None, strict: bool) -> tuple[Any, Report]:
    """The optimized module, in the context of `program`, and the report."""
    addresses = _partitioner_addresses(program.module) if program.count("partitions") > 1 else []
    numbers = [str(at) for at in range(len(addresses))]
    _rename_partitioners(program.module, dict(zip(addresses, numbers, strict=True)))
    try:
        module, report = _optimized(program, settings, inputs, strict)
    finally:
        _rename_partitioners(program.module, dict(zip(numbers, addresses, strict=True)))
    _rename_partitioners(module, dict(zip(numbers, addresses, strict=True)))
    return module, report


def _partitioners(module: Any) -> list[Any]:
    """The calls of `custom_partitioning`. Each holds an address in this process, which no other can share."""
    calls = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == "CustomSPMDPartitioning":
            calls.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return calls


def _partitioner_addresses(module: Any) -> list[str]:
    return list(dict.fromkeys(call.attributes["backend_config"].value for call in _partitioners(module)))


def _rename_partitioners(module: Any, names: dict[str, str]) -> None:
    for call in _partitioners(module) if names else ():
        name = call.attributes["backend_config"].value
        call.attributes["backend_config"] = ir.StringAttr.get(names.get(name, name), module.context)


def _optimized(program: Program, settings: Settings, inputs: Inputs | None, strict: bool) -> tuple[Any, Report]:
    started, source = time.monotonic(), cache.Digest()
    program.module.operation.write_bytecode(file=source)
    locked = settings.lock and read_lock(settings.lock).get(subject_of(program, settings))
    known = program.name, program.has_all_shardings, locked, *known_values(program.closed_over)
    key, is_kept = key_of(source.hash.digest(), settings, *known), bool(locked or not settings.lock)
    entry, cluster = cache.get(key) if is_kept else None, xla.cluster_client()
    cached = entry is not None
    if entry is None:
        optimized = optimize_program(
            program, settings, inputs() if inputs and settings.measures else None, strict, is_a_call=True
        )
        if source.size > LARGEST_STORED and not cluster:
            return optimized.program.module, optimized.report
        kernels = calls.kernels_in(optimized.program.module)
        entry = _CODEC.pack((optimized.report.to_json(), bytecode(optimized.program), kernels))
        cached, is_clean = optimized.report.cached, not (optimized.report.fallback or optimized.report.warnings)
        if is_kept and is_clean and optimized.is_lasting and source.size <= LARGEST_STORED:
            cache.put(key, entry)
    report_text, module, kernels = _CODEC.unpack(_agreed(cluster, program, settings, entry) if cluster else entry)
    calls.remember(kernels)
    report = Report.from_json(report_text)
    report.cached, report.seconds = cached, time.monotonic() - started
    return ir.Module.parse(module, program.module.context), report


def _agreed(client: Any, program: Program, settings: Settings, own: bytes) -> bytes:
    """The result of whichever host finished first. Hosts that ran different programs could hang each other.

    No host waits for another, so one may also compile a program that the others never do.
    """
    # Source locations are left out, since paths differ between hosts.
    text = cache.Digest()
    program.module.operation.print(file=text, binary=True, assume_verified=True)
    key = "egraph_xla/" + cache.digest(
        text.hash.digest(),
        settings.target,
        settings.numerics,
        settings.disable + settings.lines,
        settings.enable,
        [r.text for r in settings.rule_texts],
        *known_values(program.closed_over),
    )
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # another host was first
        client.key_value_set_bytes(key, own)
    return bytes(client.blocking_key_value_get_bytes(key, _CLUSTER_MILLISECONDS))
