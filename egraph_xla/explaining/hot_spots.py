"""A program's time by source line, each with what was done there or why nothing was."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from egraph_xla.costs.fusion import fusion_of
from egraph_xla.costs.model import CostModel, node_flops
from egraph_xla.display.tables import with_prefix
from egraph_xla.errors import Error
from egraph_xla.ir.graph import NO_ORIGIN, OPAQUE, STRUCTURAL, Graph
from egraph_xla.ir.types import UNMODELLED, Array
from egraph_xla.mlir.locations import location_of, source_line
from egraph_xla.mlir.program import Program
from egraph_xla.options import TIERS
from egraph_xla.pipeline import optimize_program
from egraph_xla.readers.function import read_function
from egraph_xla.report import ChangeReport, action
from egraph_xla.search.outcome import Difference, Outcome
from egraph_xla.search.settings import Settings
from egraph_xla.tuning.profiles import Peaks, Profile, profile_lines
from egraph_xla.tuning.task import TuningTask

_NEAR_THE_PEAK, _LARGE_PART = 0.5, 0.2
_TINY_KERNEL, _MANY_RUNS = 4e-6, 100  # seconds; tracing alone adds about a microsecond
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_READS_A_PART = (
    "Slice",
    "DynamicSlice",
    "DynamicUpdateSlice",
    "DynamicUpdateBlock",
    "Gather",
    "GatherPoints",
    "GatherBlocks",
)


class HotSpot(NamedTuple):
    source: str
    share: float  # of the result's time
    seconds_before: float
    seconds_after: float
    op: str
    note: str
    change: int | None  # the place in the report's `changes` of the largest one here


class HotSpots(NamedTuple):
    spots: list[HotSpot]  # the largest first
    seconds: float = 0.0
    assigned: float | None = None  # the share of measured time that has a line
    failure: str = ""  # why nothing was measured, if that was asked for


class _Lines:
    """A graph by source line."""

    def __init__(self, graph: Graph, names: Sequence[str], unknown: str, model: CostModel) -> None:
        self.graph, self.times = graph, [nanoseconds / 1e9 for nanoseconds in model.node_times(graph)]
        self.nodes: dict[str, list[int]] = defaultdict(list)
        for index, node in enumerate(graph.nodes):
            if node.op == OPAQUE or (node.args and node.op not in STRUCTURAL):
                self.nodes[unknown if node.origin == NO_ORIGIN else names[node.origin]].append(index)
        self.seconds = {line: sum(self.times[index] for index in own) for line, own in self.nodes.items()}
        scope_weights = graph.scope_weights()
        self._weights = [scope_weights[scope] for scope in graph.node_scopes()]
        self._flops, self._stored = node_flops(graph), fusion_of(graph)[0]

    def opaque(self, line: str) -> list[str]:
        nodes = (self.graph.nodes[index] for index in self.nodes[line])
        return [node.attrs[1].name for node in nodes if node.op == OPAQUE and node.attrs[1].name not in _CONTROL_FLOW]

    def main_op(self, line: str) -> str:
        if not self.nodes[line]:
            return ""
        node = self.graph.nodes[max(self.nodes[line], key=self.times.__getitem__)]
        return node.attrs[1].name if node.op == OPAQUE else f"{node.op} {node.type}"

    def flops(self, line: str) -> float:
        return sum(self._flops[index] for index in self.nodes[line])

    def traffic(self, line: str) -> float:
        """The bytes that it reads from memory and writes to it."""
        nodes, own = self.graph.nodes, self.nodes[line]
        whole = [index for index in own if nodes[index].op not in (OPAQUE, *_READS_A_PART)]
        runs = {other: self._weights[index] for index in whole for other in (index, *nodes[index].args)}
        stored = (index for index in runs if self._stored[index] and nodes[index].type != UNMODELLED)
        return sum(runs[index] * nodes[index].type.nbytes for index in stored)

    def largest_of(self, line: str, differences: Sequence[Difference]) -> int | None:
        """The difference that takes the most from a line, if that is a large part of it."""
        own = set(self.nodes[line])
        taken: dict[tuple[str, str], float] = defaultdict(float)
        first: dict[tuple[str, str], int] = {}
        for at, difference in enumerate(differences):
            if seconds := sum(self.times[index] for index in difference.removed if index in own):
                kind: tuple[str, str] = (difference.change.summary, difference.change.verdict or "")
                taken[kind] += seconds
                first.setdefault(kind, at)
        large = [kind for kind, seconds in taken.items() if seconds >= _LARGE_PART * self.seconds[line]]
        return first[max(large, key=taken.__getitem__)] if large else None


def find_hot_spots(
    program: Program, outcome: Outcome, settings: Settings, inputs: Sequence[Array] | None, profile: bool
) -> HotSpots:
    with program.module.context:
        graph, origins = read_function(program)
        names = [source_line(location_of(origin), program.name) for origin in origins]
    model = CostModel(settings.constants)
    before, after = (_Lines(own, names, program.name, model) for own in (graph, outcome.graph))
    profiles = [Profile(lines.seconds, {}, sum(lines.seconds.values())) for lines in (before, after)]
    peaks = Peaks(
        2e9 / max(1e-9, settings.constants["multiply_add"]), 1e9 / max(1e-9, settings.constants["memory_bytes"])
    )
    assigned, failure = None, ""
    if profile:
        try:
            profiles, peaks = profile_lines(
                TuningTask(program, graph, origins, settings, inputs), [graph, outcome.graph]
            )
            assigned = sum(profiles[1].seconds.values()) / (profiles[1].total or 1)
        except Error as error:
            failure = str(error)[:300]
    reasons, (old, new) = _Reasons(before, after, outcome, _by_looser_tiers(program, settings), peaks), profiles
    spots = [
        HotSpot(
            line,
            new.seconds.get(line, 0.0) / (new.total or 1),
            old.seconds.get(line, 0.0),
            new.seconds.get(line, 0.0),
            before.main_op(line) or after.main_op(line),
            reasons.note(line, new),
            before.largest_of(line, outcome.differences),
        )
        for line in {**old.seconds, **new.seconds}
    ]
    spots.sort(key=lambda spot: (-spot.seconds_after, -spot.seconds_before))
    return HotSpots(spots, new.total, assigned, failure)


def _by_looser_tiers(program: Program, settings: Settings) -> dict[str, list[Difference]]:
    """The changes that the cost model would make with rules that this tier leaves out, by the tier they need."""
    loosest = settings._replace(numerics=TIERS[-1], measures=False, tune_budget=0, has_kernels=False, lock=None)
    outcome = (
        optimize_program(program, loosest, is_a_call=True).outcome if loosest.numerics != settings.numerics else None
    )
    allowed = {rule.name for rule in settings.rules()}
    tiers = {rule.name: rule.tier for rule in loosest.rules() if rule.name not in allowed and rule.tier}
    found: dict[str, list[Difference]] = defaultdict(list)
    for difference in outcome.differences if outcome else ():
        if needed := [tiers[name] for name in difference.change.rules if name in tiers]:
            found[max(needed, key=TIERS.index)].append(difference)
    return found


class _Reasons(NamedTuple):
    before: _Lines
    after: _Lines
    outcome: Outcome
    looser: dict[str, list[Difference]]
    peaks: Peaks

    def note(self, line: str, profile: Profile) -> str:
        notes = [self._done(line), self._opaque(line), self._declined(line), self._limit(line, profile)]
        notes.append(self._looser(line))
        return "; ".join([note for note in notes if note][:2]) or "no rule gives a cheaper form"

    def _done(self, line: str) -> str:
        at = self.before.largest_of(line, self.outcome.differences)
        return "" if at is None else _verdict("done", self.outcome.differences[at].change)

    def _declined(self, line: str) -> str:
        at = self.before.largest_of(line, self.outcome.declined)
        if at is None or self._done(line):
            return ""
        change = self.outcome.declined[at].change
        return _verdict(change.verdict or "not made", change)

    def _opaque(self, line: str) -> str:
        names = dict.fromkeys(self.after.opaque(line))
        return f"opaque to rules: {', '.join(names)}" if names else ""

    def _looser(self, line: str) -> str:
        for tier, differences in self.looser.items():
            if (at := self.before.largest_of(line, differences)) is not None and not self._done(line):
                return f'needs numerics="{tier}": {action(differences[at].change)}'
        return ""

    def _limit(self, line: str, profile: Profile) -> str:
        seconds, runs = profile.seconds.get(line), profile.runs.get(line, 0)
        if not seconds:
            return ""
        if runs >= _MANY_RUNS and seconds < _TINY_KERNEL * runs:
            return f"{runs:,.0f} runs of tiny kernels"
        amounts = (self.after.flops(line), self.after.traffic(line))
        for amount, peak, unit in zip(amounts, self.peaks, ("FLOP/s", "B/s"), strict=True):
            if amount / seconds >= _NEAR_THE_PEAK * peak:
                return (
                    f"near the machine's peak ({with_prefix(amount / seconds, unit)}; peak {with_prefix(peak, unit)})"
                )
        return ""


def _verdict(word: str, change: ChangeReport) -> str:
    figure = f" ({change.measured_speedup:.2f}x on a cut-out)" if change.measured_speedup else ""
    return f"{word}{figure}: {action(change)}"
