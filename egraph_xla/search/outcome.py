"""What the search proposes, and what is made of it."""

from typing import NamedTuple

from egraph_xla.ir.graph import Graph
from egraph_xla.report import ChangeReport, RuleReport
from egraph_xla.search.patches import Decision, Patch

CUT_SHORT = ("time limit", "memory limit", "crash")  # reasons to stop that another run may not meet


class Variation(NamedTuple):
    """A way to extract something other than the model's first choice."""

    premium: float | None = None
    constants: tuple[tuple[str, float], ...] = ()
    banned: tuple[Decision, ...] = ()
    wanted: str = ""  # a rule whose forms are taken whatever they cost
    may_communicate: bool = False  # whether rewrites of sharded values may move data between devices
    serial: int = 0  # keeps the new nodes of one proposal apart from those of another


class Proposal(NamedTuple):
    patches: list[Patch]  # the largest predicted saving first
    rules: list[RuleReport]  # none is "used" yet
    stop_reason: str
    rounds: int
    egraph_nodes: int
    extraction_seconds: float  # about what another proposal would take
    to_try: dict[str, float]  # the rules with `:try` that matched, and their priors


class Difference(NamedTuple):
    removed: tuple[int, ...]  # nodes of the input
    added: tuple[int, ...]  # nodes of the output
    origin: int
    change: ChangeReport  # without its source line, which may move while the program stays the same
    matters: bool = True


class Outcome(NamedTuple):
    graph: Graph
    differences: list[Difference]
    declined: list[Difference]
    rules: list[RuleReport]
    stop_reason: str
    rounds: int
    egraph_nodes: int
    work: tuple[dict[str, float], dict[str, float]]
