"""Optimizes a program once: for this machine, through the cache, and for a cluster, through its key-value store."""

import contextlib
import functools
import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jaxlib.mlir import ir

from egraph_xla.ir.types import Array
from egraph_xla.language.library import BUILT_IN
from egraph_xla.lowering.formats import bytecode
from egraph_xla.measuring.versions import versions
from egraph_xla.mlir import xla
from egraph_xla.mlir.program import Program
from egraph_xla.pipeline import optimize_program
from egraph_xla.report import Report
from egraph_xla.search.settings import Settings
from egraph_xla.system import cache

_CLUSTER_MILLISECONDS = 600_000
_LARGEST_CACHED = 1 << 28  # bytes; storing and loading an entry takes several times its size in memory


def optimize_once(
    program: Program, settings: Settings, inputs: Sequence[Array] | None, strict: bool
) -> tuple[Any, Report]:
    """The optimized module, in the context of `program`, and the report."""
    started, source = time.monotonic(), _Digest()
    program.module.operation.write_bytecode(file=source)
    # Tuning chose for one device and one set of arguments.
    device = jax.local_devices()[0].device_kind if settings.tune_budget else ""
    key = _key_of(source.hash.digest(), settings, program.name, program.has_all_shardings, device)
    entry, cluster = cache.get(key), xla.cluster_client()
    cached = entry is not None
    if entry is None:
        optimized = optimize_program(program, settings, inputs, strict)
        if source.size > _LARGEST_CACHED and not cluster:
            return optimized.program.module, optimized.report
        entry = optimized.report.to_json().encode() + b"\0" + bytecode(optimized.program)
        if not optimized.report.fallback and not optimized.report.warnings:
            cache.put(key, entry)
    report_text, _, module = (_agreed(cluster, program, settings, entry) if cluster else entry).partition(b"\0")
    report = Report.from_json(report_text)
    report.cached, report.seconds = cached, time.monotonic() - started
    return ir.Module.parse(module, program.module.context), report


def _key_of(program: bytes, settings: Settings, *more: object) -> str:
    """Limits are left out: a result that a limit cut short is not stored. Nor do the paths of rule files matter."""
    rules = [(rule.path.name, rule.tier, rule.text) for rule in settings.rule_texts]
    options = settings._replace(rule_texts=(), time_limit=0, memory_limit=0)
    return cache.digest(program, rules, options, versions(), _code_digest(), *more)


@functools.cache
def _code_digest() -> str:
    """A checkout changes without its version number."""
    package = Path(__file__).parent.parent
    sources = sorted({*package.rglob("*.py"), *package.glob("lowering/*.py"), *BUILT_IN.rglob("*.egg")})
    return cache.digest(*(path.read_bytes() for path in sources))


class _Digest:
    """A file that keeps only the hash and the size of what is written to it."""

    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.size += len(data)


def _agreed(client: Any, program: Program, settings: Settings, own: bytes) -> bytes:
    """The result of whichever host finished first. Hosts that ran different programs could hang each other.

    No host waits for another, so one may also compile a program that the others never do.
    """
    # Source locations are left out, since paths differ between hosts.
    text = program.module.operation.get_asm(assume_verified=True)
    key = "egraph_xla/" + cache.digest(
        text, settings.numerics, settings.disable, settings.enable, [r.text for r in settings.rule_texts]
    )
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # another host was first
        client.key_value_set_bytes(key, own)
    return bytes(client.blocking_key_value_get_bytes(key, _CLUSTER_MILLISECONDS))
