"""Stores what was decided for a graph, so that a rerun gives the same program although timings never repeat."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from egraph_xla.errors import Error
from egraph_xla.ir.graph import Graph, Node, OpaqueOp, Scope
from egraph_xla.ir.types import LARGEST_LITERAL, Literal, TensorType
from egraph_xla.language.library import BUILT_IN
from egraph_xla.mlir.signature import donated_arguments, donations_of
from egraph_xla.ops.blocks import Blocks
from egraph_xla.ops.convolution import Groups, Window
from egraph_xla.ops.guards import Written
from egraph_xla.ops.kernels import Forms
from egraph_xla.report import ChangeReport, RuleReport
from egraph_xla.search.outcome import CUT_SHORT, Difference, Outcome, Variation
from egraph_xla.search.patches import Decision
from egraph_xla.search.settings import Settings
from egraph_xla.system import cache
from egraph_xla.system.records import Codec
from egraph_xla.tuning.device import identity
from egraph_xla.tuning.record import NamedChange, TuningRecord
from egraph_xla.tuning.task import TuningResult, TuningTask
from egraph_xla.tuning.versions import versions

_ATTRIBUTES = (TensorType, Literal, OpaqueOp, Blocks, Groups, Window, Written, Forms)
RECORD_TYPES = (TuningRecord, NamedChange, Variation, Decision)
CODEC = Codec(
    TuningResult, Outcome, Difference, ChangeReport, RuleReport, Graph, Node, Scope, *_ATTRIBUTES, *RECORD_TYPES
)


def key_of(program: bytes, settings: Settings, *more: object) -> str:
    """Limits are left out: a result that a limit cut short is not stored. Nor do the paths of rule files matter."""
    rules = [(rule.path.name, rule.tier, rule.text) for rule in settings.rule_texts]
    options, device = settings._replace(rule_texts=(), time_limit=0, memory_limit=0, lock=None, is_frozen=False), None
    with contextlib.suppress(Error):
        device = identity(settings.target) if settings.measures else None
    return cache.digest(program, rules, options, device, versions(), _code_digest(), *more)


def known_values(closed_over: Mapping[int, Literal]) -> list[object]:
    """What a result depends on besides the module."""
    return [list(closed_over), *(literal.data for literal in closed_over.values())]


@functools.cache
def _code_digest() -> str:
    """A checkout changes without its version number."""
    package = Path(__file__).parent.parent
    sources = sorted({*package.rglob("*.py"), *(package / "lowering").rglob("*.py"), *BUILT_IN.rglob("*.egg")})
    return cache.digest(*(path.read_bytes() for path in sources))


def remembered(task: TuningTask, decide: Callable[[TuningTask], TuningResult]) -> tuple[TuningResult, bool]:
    """And whether it was found in the cache. A graph has no source locations, so moving a line costs nothing."""
    digests = _digests(task.graph)
    # One call's arguments stand for all, or no later run would find the entry.
    inputs = [array.tobytes() for array in (not task.is_a_call and task.inputs) or ()]
    source = CODEC.pack(_with_literals(task.graph, digests))
    donations = donated_arguments(task.program.entry), sorted(donations_of(task.program.entry).items())
    setting = _shardings(task), donations, sorted(task.fixed)
    key = key_of(source, task.settings, "decided", *setting, task.job and task.job.round, *inputs)
    if stored := cache.get(key):
        expiry, result = CODEC.unpack(stored)
        if time.time() < expiry:
            return _with_graph_literals(result, {digest: literal for literal, digest in digests.items()}), True
    result = decide(task)
    outcome = result.outcome
    is_whole = outcome.stop_reason not in CUT_SHORT and all(rule.status != "failed" for rule in outcome.rules)
    if is_whole and result.lifetime and time.monotonic() < task.deadline and not task.program.payloads:
        cache.put(key, CODEC.pack((time.time() + result.lifetime, _with_graph_literals(result, digests))))
    return result, False


def _digests(graph: Graph) -> dict[Literal, Literal]:
    """What stands for each large constant of the input, in a key and in an entry."""
    literals = {own for node in graph.nodes for own in node.attrs if isinstance(own, Literal)}
    large = (own for own in literals if own.type.size > LARGEST_LITERAL and not own.is_splat)
    return {own: own._replace(data=cache.digest(own.data).encode()) for own in large}


def _with_literals(graph: Graph, others: Mapping[Literal, Literal]) -> Graph:
    if not others:
        return graph
    nodes = (node._replace(attrs=tuple(others.get(own, own) for own in node.attrs)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _with_graph_literals(decided: TuningResult, others: Mapping[Literal, Literal]) -> TuningResult:
    return decided._replace(outcome=decided.outcome._replace(graph=_with_literals(decided.outcome.graph, others)))


def _shardings(task: TuningTask) -> tuple[bool, str]:
    """What a sharded program may communicate depends on attributes that a graph does not hold."""
    if not any(scope.partitioned for scope in task.graph.scopes):
        return False, ""
    text = task.program.module.operation.get_asm(assume_verified=True, large_elements_limit=LARGEST_LITERAL)
    return task.program.has_all_shardings, text
