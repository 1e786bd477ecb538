"""Decides on patches one by one, by timing cut-outs. Each verdict is stored."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from egraph_xla.costs.constants import built_in_constants
from egraph_xla.costs.fusion import peaks_of
from egraph_xla.costs.model import CostModel
from egraph_xla.errors import Error
from egraph_xla.ir.graph import CAPTURE, NO_ORIGIN, Graph
from egraph_xla.lowering.finishing import finished
from egraph_xla.lowering.standalone import signature, standalone_text
from egraph_xla.measuring.cutout_worker import Form, time_forms
from egraph_xla.measuring.cutouts import Cutout, Cutter
from egraph_xla.measuring.device import Device, identity
from egraph_xla.measuring.scaling import scaled_down
from egraph_xla.measuring.timing import Duel, Terms
from egraph_xla.measuring.versions import versions
from egraph_xla.search.outcome import Choice, Ruling
from egraph_xla.search.patches import CycleError, Overlay, Patch
from egraph_xla.search.settings import Settings
from egraph_xla.system import cache

_TERMS = Terms(bar=1.03, turn_seconds=0.002, rounds=45, seconds=0.6)
_GAIN_ON_A_BUSY_MACHINE = 1.5
_HARD_LIMIT = 12.0  # seconds for one trial
# In predicted nanoseconds.
_LEAST_STAKE, _LONGEST_RUN = 1e4, 1.5e8
_LOOPED_BELOW, _LOOPED_IN_A_LOOP_BELOW = 2e5, 2e6  # a call's own cost would hide so short a run
# Of the program's time. A small change often acts through fusions far from it, so a race of the whole judges it better.
_LEAST_SHARE, _LEAST_SHARE_BEFORE_A_RACE, _LARGE_SHARE = 0.002, 0.025, 0.08
_MOST_BYTES = 256 << 20
_PREDICTED_GAIN = 1.1  # that a patch needs if it is not timed
_DEFAULT_INDEX_BOUND = 8
_SHARED = ("BroadcastInDim", "Reshape", CAPTURE)


@dataclass
class _Trial:
    """Patches whose cut-outs are the same, as those of repeated layers are."""

    cutout: Cutout
    swaps: dict[Patch, list[Patch]]  # each, and the kept patches that it would displace
    stake: float = 0.0


class Trials:
    def __init__(self, graph: Graph, settings: Settings, device: Device, on_step: Callable[[str], None]) -> None:
        self._graph, self._settings, self._device, self._on_step = graph, settings, device, on_step
        # A user's costs may be wrong, so they alone never excuse a patch from its trial.
        self._model = CostModel(built_in_constants(settings.target))
        self._cutter, self._total = Cutter(graph), self._predicted(graph)
        self._context = identity(settings.target), versions()["jaxlib"]
        self._rulings: dict[str, Ruling] = {}
        self.timed = self.remembered = 0
        self.was_busy = self.precede_a_race = False

    def _predicted(self, graph: Graph) -> float:
        return sum(self._model.node_times(graph))

    def improve(self, choice: Choice, patches: Sequence[Patch], deadlines: tuple[float, float], trust: bool) -> Choice:
        """`choice` with those of `patches` that beat it. After the first deadline, only large stakes are timed.

        With `trust`, a patch that is not timed is kept if it is predicted to gain.
        """
        kept, declined = dict(choice.kept), dict(choice.declined)
        trials, uncut = self._trials(choice, patches)
        declined |= {patch: Ruling("not timed") for patch in uncut if trust}
        least_share = _LEAST_SHARE_BEFORE_A_RACE if self.precede_a_race else _LEAST_SHARE
        for key, trial in sorted(trials.items(), key=lambda item: -item[1].stake):
            deadline = deadlines[trial.stake >= _LARGE_SHARE * self._total]
            matters = trial.stake >= max(_LEAST_STAKE, least_share * self._total)
            ruling = self._ruling(key, trial, deadline) if matters else Ruling("not timed")
            for patch, displaced in trial.swaps.items():
                if ruling.verdict == "measured" and all(other in kept for other in displaced):
                    kept = {other: own for other, own in kept.items() if other not in displaced} if displaced else kept
                    kept[patch] = ruling
                elif ruling.verdict != "not timed":
                    declined |= {} if ruling.verdict == "measured" else {patch: ruling}
                elif trust and is_promising(patch):
                    kept[patch] = Ruling("predicted")
                elif trust:
                    declined[patch] = ruling
        return Choice(kept, declined)

    def _trials(self, choice: Choice, patches: Sequence[Patch]) -> tuple[dict[str, _Trial], list[Patch]]:
        current, trials, uncut = Overlay(self._graph, choice.kept), dict[str, _Trial](), []
        owners = {old: patch for patch in choice.rewrites for old in work_removed(self._graph, patch)}
        for patch in patches:
            displaced = list(dict.fromkeys(owners[old] for old in work_removed(self._graph, patch) if old in owners))
            try:
                cutout = self._cutter.cut(current, current.swapped(displaced, patch), [patch, *displaced])
            except CycleError:
                cutout = None
            if cutout is None:
                uncut.append(patch)
            elif (cutout := self._as_compiled(cutout)).before != cutout.after:
                key = cache.digest("trial", self._context, cutout.before, cutout.after, cutout.runs > 1)
                trial = trials.setdefault(key, _Trial(cutout, {}))
                trial.swaps[patch] = displaced
                trial.stake += max(*patch.nanoseconds, *(cutout.runs * self._predicted(form) for form in cutout[:2]))
        return trials, uncut

    def _as_compiled(self, cutout: Cutout) -> Cutout:
        def form(graph: Graph) -> Graph:
            graph = finished(graph, cutout.before, self._settings.numerics, self._settings.target)
            return replace(graph, nodes=tuple(node._replace(origin=NO_ORIGIN) for node in graph.nodes))

        return Cutout(form(cutout.before), form(cutout.after), cutout.runs)

    def _ruling(self, key: str, trial: _Trial, deadline: float) -> Ruling:
        if key in self._rulings:
            return self._rulings[key]
        if stored := cache.get(key):
            self.remembered += 1
            self._rulings[key] = Ruling(*json.loads(stored))
            return self._rulings[key]
        if time.monotonic() > deadline:
            return Ruling("not timed")
        self._on_step(f"timing {next(iter(next(iter(trial.swaps)).rules), 'a change')}")
        found = self._duel(trial.cutout)
        self._rulings[key], is_sure = ruling_of(found) if found else (Ruling("not timed"), False)
        self.timed += found is not None
        self.was_busy |= found is not None and found.busy
        if is_sure:
            cache.put(key, json.dumps(self._rulings[key]).encode())
        return self._rulings[key]

    def _duel(self, whole: Cutout) -> Duel | None:
        cutout = scaled_down(whole, lambda g: self._predicted(g) > _LONGEST_RUN or peaks_of(g).in_order > _MOST_BYTES)
        if cutout is None:
            return None
        target, graphs = self._settings.target, cutout[:2]
        looped = max(map(self._predicted, graphs)) < (_LOOPED_IN_A_LOOP_BELOW if cutout.runs > 1 else _LOOPED_BELOW)
        forms = [
            Form(standalone_text(graph, target, looped), inputs + (outputs if looped else []))
            for graph, (inputs, outputs) in zip(graphs, map(signature, graphs), strict=True)
        ]
        try:
            found: Duel = self._device.call(
                time_forms, target, forms, looped, _index_bound(graphs), _TERMS, seconds=_HARD_LIMIT
            )
        except Error:
            return None
        return found


def is_promising(patch: Patch) -> bool:
    return patch.nanoseconds[0] >= _PREDICTED_GAIN * patch.nanoseconds[1]


def ruling_of(duel: Duel) -> tuple[Ruling, bool]:
    """And whether it is sure enough to be stored. In doubt the input's form stays."""
    median, low, high = duel.speedup
    wins = low > (_GAIN_ON_A_BUSY_MACHINE if duel.busy else 1) and median > _TERMS.bar
    if wins:
        return Ruling("measured", median), not duel.busy
    return Ruling("measured slower" if high < 1 else "no clear gain", median), high < _TERMS.bar and not duel.busy


def work_removed(graph: Graph, patch: Patch) -> list[int]:
    """Constants and broadcasts are shared by patches that have nothing else in common."""
    nodes = graph.nodes
    return [old for old in patch.removed if old in patch.replaces or (nodes[old].args and nodes[old].op not in _SHARED)]


def _index_bound(graphs: Sequence[Graph]) -> int:
    """The length of the shortest axis that is indexed."""
    lengths = []
    for graph in graphs:
        for node in graph.nodes:
            if node.op in ("Gather", "Scatter", "ScatterAdd", "ScatterEach"):
                labels, result = node.attrs[0].split(",")[0], node.attrs[0].split("->")[1]
                shape = graph.nodes[node.args[0]].type.shape
                lengths += [size for label, size in zip(labels, shape, strict=True) if label not in result]
            elif node.op in ("GatherPoints", "GatherBlocks", "ScatterBlocks"):
                lengths.append(max(graph.nodes[node.args[0]].type.shape))
    return max(1, min(lengths, default=_DEFAULT_INDEX_BOUND))
