"""What a transform is, and what one did to a graph."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from egraph_xla.costs.loops import Prices
from egraph_xla.ir.graph import NO_ORIGIN, STRUCTURAL, Graph
from egraph_xla.report import RuleReport
from egraph_xla.transforms.editor import simplified
from egraph_xla.transforms.sites import Sites

RARELY_LOSES, OFTEN_LOSES = 0.975, 0.5  # priors: the first needs no race of its own
TRUSTED_PRIOR = 0.9  # from here on, a rule or a transform is used even where nothing can be timed


class Context(NamedTuple):
    prices: Prices
    numerics: str
    is_raced: bool  # whether the result will be timed against the input
    source: Graph  # the input
    sites: Sites


@dataclass(frozen=True, eq=False)
class Transform:
    """A change to a whole loop or region. `apply` asks `context.sites` before each, and gives None if it made none."""

    name: str
    summary: str
    apply: Callable[[Graph, Context], Graph | None]
    prior: float = OFTEN_LOSES  # the chance that a program is no slower with it
    least_saving: float = -math.inf  # of the predicted time; below this share, it often loses whatever its prior
    targets: tuple[str, ...] = ("cpu",)
    makes_room_for_rules: bool = False  # they search its result again
    starts_as_written: bool = False  # it conflicts with the rewrites of its region
    is_native: bool = False  # its result is no longer XLA's to run, and so XLA's prices say little within it
    helps_kernels: bool = False  # of our own, whatever it does for XLA's
    is_for_xla: bool = False  # it steers XLA's fusions or layouts, and so does nothing for kernels of our own
    is_foreign: bool = False  # it is a rule of the user's
    rule_report: Callable[[], RuleReport | None] = lambda: None  # if it is a rule, what that did when it last ran


class Part(NamedTuple):
    """What it did at one site."""

    origins: frozenset[int]  # of the ops that it changed
    origin: int  # of the dearest of those
    nanoseconds: tuple[float, float]  # of those ops, before and after


class Step(NamedTuple):
    graph: Graph
    parts: dict[int, Part]  # by site
    total: float  # nanoseconds of the whole program, before

    @property
    def saving(self) -> float:
        return sum(part.nanoseconds[0] - part.nanoseconds[1] for part in self.parts.values()) / self.total


def apply_transform(transform: Transform, before: Graph, context: Context) -> Step | None:
    """`before` is already `simplified`."""
    if not ((found := transform.apply(before, context)) and context.sites.used):
        return None
    after, changed = simplified(found), defaultdict(set)
    old, new = _ops(before), _ops(after)
    for origin, *_ in (old - new) + (new - old):
        changed[context.sites.nearest(origin)].add(origin)
    first, second = (_times_by_origin(own, context.prices) for own in (before, after))
    parts = {}
    for site in context.sites.used:
        origins = sorted(changed[site])
        nanoseconds = sum(first[own] for own in origins), sum(second[own] for own in origins)
        parts[site] = Part(frozenset(origins), max(origins, key=first.__getitem__, default=NO_ORIGIN), nanoseconds)
    return Step(after, parts, max(1.0, sum(first.values())))


def _times_by_origin(graph: Graph, prices: Prices) -> dict[int, float]:
    times: dict[int, float] = defaultdict(float)
    for node, time in zip(graph.nodes, prices.node_times(graph), strict=True):
        times[node.origin] += time
    return times


def _ops(graph: Graph) -> Counter[tuple[Any, ...]]:
    """What tells a changed op from one that was only copied."""
    weights = graph.scope_weights()
    return Counter(
        (node.origin, node.op, node.type, weights[scope])
        for node, scope in zip(graph.nodes, graph.node_scopes(), strict=True)
        if node.op not in STRUCTURAL and node.args
    )
