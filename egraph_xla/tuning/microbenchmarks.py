"""Judges patches one by one, by timing cut-outs. That gives the first candidate. Each verdict is stored."""

import contextlib
import json
import time
from dataclasses import dataclass, field, replace

from egraph_xla.costs.fusion import peaks_of
from egraph_xla.errors import Error
from egraph_xla.ir.graph import NO_ORIGIN, Graph
from egraph_xla.lowering.legalization import legalize
from egraph_xla.search.outcome import CUT_SHORT, Variation
from egraph_xla.search.patches import CycleError, Overlay, apply_patches
from egraph_xla.system import cache
from egraph_xla.tuning import policy, static_policy
from egraph_xla.tuning.change import Change, Config, Status, patches_of, rewrites_of, with_changes
from egraph_xla.tuning.cutouts import Cutout, Cutter
from egraph_xla.tuning.device import identity
from egraph_xla.tuning.measure import DeviceMeasurer
from egraph_xla.tuning.scaling import scaled_down
from egraph_xla.tuning.space import Space
from egraph_xla.tuning.timing import Comparison
from egraph_xla.tuning.versions import versions

_NOT_TIMED = Status("not timed")


@dataclass
class _Benchmark:
    """Changes whose cut-outs are the same, as those of repeated layers are."""

    cutout: Cutout
    changes: list[Change] = field(default_factory=list)
    nanoseconds: float = 0.0  # at stake


class Microbenchmarks:
    def __init__(self, space: Space, measurer: DeviceMeasurer) -> None:
        self._space, self._measurer, self._graph, self._settings = (
            space,
            measurer,
            space.task.graph,
            space.task.settings,
        )
        self._cutter, self._context = Cutter(self._graph), (identity(self._settings.target), versions()["jaxlib"])
        self._statuses: dict[str, Status] = {}
        self._deadlines = 0.0, 0.0  # for any stake, and for a large one
        self._least_share = policy.LEAST_SHARE
        self.plain = Config()
        self.unsettled: dict[Change, str] = {}  # what only the whole program can judge, each with its group
        self.timed = self.remembered = 0

    def proposed(self, variation: Variation) -> Config:
        return self._within_ops(self._space.propose(variation))

    def _within_ops(self, config: Config) -> Config:
        return static_policy.within_ops(self._graph, config, is_checked=self._measurer.can_compile)

    def favoured(self) -> Config:
        """The plain changes, and the rewrites that their cut-outs or else the model favour."""
        offered, first = self.proposed(Variation(policy.GENEROUS_PREMIUM)), self._space.proposals[0]
        self.plain = Config(change for change in offered if change.is_plain)
        if offered != self.plain:
            self._measurer.start()
        self._least_share = policy.LEAST_SHARE_BEFORE_A_RACE if self._measurer.can_run else policy.LEAST_SHARE
        self._allow(policy.FOR_CUTOUTS, policy.FOR_LARGE_CUTOUTS)
        config = self._improved(self.plain, offered, trusts_the_model=True)
        for patch, change in rewrites_of(offered - config).items():
            if change.refusal and change.refusal.verdict == "no clear gain" and static_policy.is_promising(patch):
                change.prior, self.unsettled[change] = policy.PRIOR_IF_IN_DOUBT, "with the doubtful changes"
        # What lost may have a runner-up, and what the model thinks a little worse may be better.
        for premium in (policy.GENEROUS_PREMIUM, policy.BOLD_PREMIUM):
            lost = patches_of(
                own for own in self._space.changes if own.refusal not in (None, _NOT_TIMED, Status("disabled"))
            )
            if time.monotonic() + first.extraction_seconds > self._deadlines[0] or first.stop_reason in CUT_SHORT:
                break
            if lost or premium == policy.BOLD_PREMIUM:
                banned = frozenset().union(*(patch.decisions for patch in lost))
                banned = banned.difference(*(patch.decisions for patch in patches_of(config)))
                with contextlib.suppress(Error, CycleError):
                    config = self._merged(config, self.proposed(Variation(premium, banned=tuple(sorted(banned)))))
        for name, prior in first.to_try.items():
            with contextlib.suppress(Error, CycleError):
                config = self._with_a_try(config, name, prior)
        self._least_share = policy.LEAST_SHARE
        return config

    def _with_a_try(self, config: Config, rule: str, prior: float) -> Config:
        offered = rewrites_of(self.proposed(Variation(policy.GENEROUS_PREMIUM, wanted=rule)))
        made = {old for patch in patches_of(config) if rule in patch.rules for old in patch.replaces}
        own = Config(
            change for patch, change in offered.items() if rule in patch.rules and made.isdisjoint(patch.replaces)
        )
        config = self.improved(config, own, policy.FOR_CUTOUTS)
        for change in own - config:
            change.prior, change.refusal = prior, change.refusal or _NOT_TIMED
            self.unsettled |= {} if change.refusal.verdict == "measured slower" else {change: rule}
        return config

    def improved(self, config: Config, offered: Config, seconds: float) -> Config:
        """With those of the `offered` rewrites that beat it in so long."""
        self._allow(seconds, seconds)
        return self._merged(config, offered)

    def _allow(self, *seconds: float) -> None:
        left = self._measurer.seconds_left(policy.AT_LENGTH + self._settings.tune_budget)
        left *= self._measurer.share_for_cutouts
        first, second = (time.monotonic() + min(own, left) for own in seconds)
        self._deadlines = first, second

    def _merged(self, config: Config, offered: Config) -> Config:
        """Raises CycleError if patches of different extractions do not fit together."""
        found = self._within_ops(self._improved(config, offered, trusts_the_model=False))
        apply_patches(self._graph, patches_of(found))
        return found

    def _improved(self, config: Config, offered: Config, trusts_the_model: bool) -> Config:
        start = config
        for key, benchmark in sorted(self._benchmarks(config, offered).items(), key=lambda own: -own[1].nanoseconds):
            status = self._status(key, benchmark)
            for change in benchmark.changes:
                if status.verdict == "measured" and change.conflicts & start <= config:
                    change.support, change.prior = status, policy.PRIOR_IF_MEASURED
                    config = with_changes(config, [change])
                elif status.verdict not in ("measured", "not timed"):
                    change.refusal = status
                elif trusts_the_model and change.patch and static_policy.is_promising(change.patch):
                    config |= {change}
        for change in offered - config if trusts_the_model else ():
            change.refusal = change.refusal or _NOT_TIMED
        return config

    def _benchmarks(self, config: Config, offered: Config) -> dict[str, _Benchmark]:
        current, found = Overlay(self._graph, patches_of(config)), dict[str, _Benchmark]()
        for patch, change in rewrites_of(offered - config).items():
            displaced = list(patches_of(change.conflicts & config))
            try:
                cutout = self._cutter.cut(current, current.swapped(displaced, patch), [patch, *displaced])
            except CycleError:
                continue
            if cutout and (cutout := self._as_compiled(cutout)).before != cutout.after:
                key = cache.digest("cut-out", self._context, cutout.before, cutout.after, cutout.runs > 1)
                benchmark = found.setdefault(key, _Benchmark(cutout))
                benchmark.changes.append(change)
                benchmark.nanoseconds += max(*patch.nanoseconds, cutout.runs * self._slower_form(cutout))
        return found

    def _slower_form(self, cutout: Cutout) -> float:
        return max(sum(self._space.model.node_times(form)) for form in cutout[:2])

    def _as_compiled(self, cutout: Cutout) -> Cutout:
        def form(graph: Graph) -> Graph:
            graph = legalize(graph, cutout.before, self._settings.numerics, self._settings.target)
            return replace(graph, nodes=tuple(node._replace(origin=NO_ORIGIN) for node in graph.nodes))

        return Cutout(form(cutout.before), form(cutout.after), cutout.runs)

    def _status(self, key: str, benchmark: _Benchmark) -> Status:
        share = benchmark.nanoseconds / self._space.total
        if share < self._least_share or 3 * benchmark.nanoseconds < policy.LEAST_NANOSECONDS:
            return _NOT_TIMED
        if key not in self._statuses and (stored := cache.get(key)):
            self.remembered += 1
            self._statuses[key] = Status(*json.loads(stored))
        if key not in self._statuses and time.monotonic() <= self._deadlines[share >= policy.LARGE_SHARE]:
            self._space.task.on_step(f"timing {benchmark.changes[0].name}")
            found = self._compared(benchmark.cutout)
            self._statuses[key], is_sure = status_of(found) if found else (_NOT_TIMED, False)
            self.timed += found is not None
            if is_sure:
                cache.put(key, json.dumps(self._statuses[key]).encode())
        return self._statuses.get(key, _NOT_TIMED)

    def _compared(self, whole: Cutout) -> Comparison | None:
        def is_too_large(graph: Graph) -> bool:
            is_slow = sum(self._space.model.node_times(graph)) > policy.LONGEST_CUTOUT_NANOSECONDS
            return is_slow or peaks_of(graph).in_order > policy.MOST_BYTES

        with contextlib.suppress(Error):
            if cutout := scaled_down(whole, is_too_large):
                is_looped = self._slower_form(cutout) < policy.LOOPED_BELOW_NANOSECONDS * (10 if cutout.runs > 1 else 1)
                return self._measurer.compare_cutout(cutout, is_looped)
        return None


def status_of(comparison: Comparison) -> tuple[Status, bool]:
    """And whether it is sure enough to be stored. In doubt the input's form stays."""
    (median, low, high), bar, busy = comparison.speedup, policy.FOR_A_CUTOUT.bar, comparison.busy
    if low > (policy.GAIN_ON_A_BUSY_MACHINE if busy else 1) and median > bar:
        return Status("measured", median), not busy
    return Status("measured slower" if high < 1 else "no clear gain", median), high < bar and not busy
