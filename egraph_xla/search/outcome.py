"""What passes between the pipeline and the search in its worker process."""

from typing import NamedTuple

from egraph_xla.ir.graph import Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.report import RuleReport


class Decision(NamedTuple):
    """A rule's making of one type of value. Repeated layers have the same rules and types, so they are one decision."""

    rule: str
    type: TensorType


class Variation(NamedTuple):
    """A way to extract something other than the model's first choice."""

    premium: float | None = None
    constants: tuple[tuple[str, float], ...] = ()
    banned: frozenset[Decision] = frozenset()
    may_communicate: bool = False  # whether rewrites of sharded values may move data between devices


class Difference(NamedTuple):
    removed: tuple[int, ...]  # nodes of the input
    added: tuple[int, ...]  # nodes of the output
    origin: int
    rules: tuple[str, ...]  # the most telling first
    summary: str
    decisions: frozenset[Decision]
    nanoseconds: tuple[float, float]
    flops: tuple[float, float]


class Outcome(NamedTuple):
    graph: Graph
    differences: list[Difference]
    rules: list[RuleReport]
    stop_reason: str
    rounds: int
    egraph_nodes: int
    nanoseconds: float
    work: tuple[dict[str, float], dict[str, float]]
