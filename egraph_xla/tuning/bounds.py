"""What a candidate is held to besides speed: XLA's compile time, its memory, and its values."""

import math
from typing import NamedTuple

from egraph_xla.ir.graph import Graph
from egraph_xla.report import Verdict
from egraph_xla.tuning import policy
from egraph_xla.tuning.change import Change, Config
from egraph_xla.tuning.measure import Measurer
from egraph_xla.tuning.static_policy import largest_new_value


class Refusal(NamedTuple):
    verdict: Verdict
    reason: str


SAME = Refusal("same program", "XLA compiles both forms to the same program")


class Condition(NamedTuple):
    """A bound that only a large gain excuses."""

    gain: float
    refusal: Refusal


def gain_needed(measurer: Measurer, name: str, graph: Graph, config: Config) -> Refusal | Condition | None:
    """Compiles and runs a candidate. None if it keeps every bound."""
    input, is_plain = measurer.input, all(change.is_plain for change in config)
    allowed = math.inf if is_plain else policy.COMPILE_GROWTH * input.seconds + policy.COMPILE_SLACK
    allowed *= measurer.compile_patience
    compiled = measurer.compile(name, graph, allowed)
    if compiled is None or compiled.seconds > allowed:
        return Refusal("refused for compile time", f"XLA takes over {allowed:.1f} s to compile it")
    if compiled.fingerprint and compiled.fingerprint == input.fingerprint:
        return SAME
    own, theirs = compiled.temporary_bytes, input.temporary_bytes
    too_large = Refusal("refused for memory", f"it needs {own >> 20} MiB of temporaries, and the input {theirs >> 20}")
    fits = own <= policy.MEMORY_GROWTH * theirs + policy.MEMORY_SLACK
    if not (fits or (measurer.can_run and own <= policy.MEMORY_GROWTH_FOR_LARGE_GAIN * theirs)):
        return too_large
    if measurer.can_run and (difference := _difference(measurer, name, config)):
        return Refusal("other results", f"its results differ from the input's by {difference:.1e}")
    return None if fits else Condition(policy.LARGE_GAIN, too_large)


def _difference(measurer: Measurer, name: str, config: Config) -> float:
    foreign = (change for change in config if change.is_foreign)
    return measurer.difference(name) or max(map(measurer.hidden_difference, foreign), default=0.0)


def suspicion(change: Change, refusal: Refusal) -> float:
    """How likely a change is to have caused a refusal, beside the others in its bundle."""
    doubt, patch = 1 - change.prior, change.patch
    if refusal.verdict == "other results":
        return 1e6 if change.is_foreign else doubt
    if refusal.verdict == "refused for memory":
        return doubt * (largest_new_value(patch) if patch else policy.MEMORY_SLACK)
    if refusal.verdict == "refused for compile time":
        return doubt * (max(0, patch.added_ops) if patch else policy.HARMLESS_OPS)
    return doubt * change.share
