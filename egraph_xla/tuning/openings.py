"""Where a search starts. Each opening gives the winner of its search, or None if it does not suit the program."""

from functools import partial
from typing import Any

from egraph_xla.costs.model import CostModel
from egraph_xla.search.outcome import Variation
from egraph_xla.tuning import for_kernels, policy, static_policy
from egraph_xla.tuning.change import Candidate, Config, patches_of
from egraph_xla.tuning.measure import DeviceMeasurer
from egraph_xla.tuning.microbenchmarks import Microbenchmarks
from egraph_xla.tuning.moves import AfterKernels, Moves, NoMoves
from egraph_xla.tuning.record import TuningRecord
from egraph_xla.tuning.replay import replayed
from egraph_xla.tuning.reporting import matters
from egraph_xla.tuning.search import FIRST, IN_KERNELS, WITHOUT_RULES, Search
from egraph_xla.tuning.space import Space


def by_model(space: Space) -> Config:
    """All that is changed where nothing is timed."""
    config, settings = _proposed(space), space.task.settings
    if settings.target == "gpu":
        return static_policy.for_an_untimed_gpu(space.task.graph, config, CostModel(settings.constants))
    is_for_kernels = for_kernels.are_promising(space)
    return for_kernels.in_kernels(space, config) if is_for_kernels else space.with_favoured_transforms(config)


def _proposed(space: Space) -> Config:
    model = CostModel(space.task.settings.constants)
    return static_policy.by_the_model(space.task.graph, space.propose(Variation()), model)


def may_be_xlas_own(config: Config) -> bool:
    """XLA makes many plain changes itself, and then the report should not claim them."""
    return all(change.is_plain for change in config) and any(map(matters, patches_of(config)))


class Openings:
    def __init__(self, space: Space, measurer: DeviceMeasurer, log: dict[str, Any]) -> None:
        self._space, self._measurer, self._log, self._settings = space, measurer, log, space.task.settings
        self._cutouts = Microbenchmarks(space, measurer)

    def winner(self, precedent: TuningRecord | None) -> Candidate:
        """Of the first opening that suits. The cheapest come first."""
        if self._measurer.is_too_short:
            best = self._raced_if_needed(by_model(self._space))
        else:
            best = (
                self._from_another_shape(precedent)
                or self._from_kernels_alone()
                or self._from_rules_and_kernels()
                or self._raced_if_needed(self._cutouts.favoured())
            )
        self._log["cutouts"] = {"timed": self._cutouts.timed, "remembered": self._cutouts.remembered}
        return best

    def _can_time(self, first: Config) -> bool:
        self._measurer.start(partial(self._space.graph, first))
        return self._measurer.can_time

    def _from_another_shape(self, precedent: TuningRecord | None) -> Candidate | None:
        """What is left of that shape's winner, once it has raced the input."""
        if not (precedent and self._measurer.can_compile):
            return None
        self._measurer.start_early()
        if not self._can_time(config := replayed(self._space, precedent)[0]):
            return None
        self._log["from_another_shape"] = True
        return Search(NoMoves(self._space), self._measurer, 0, self._log).run(config)

    def _from_kernels_alone(self) -> Candidate | None:
        """If they save so much that a running job should not wait for rules. Its next round has those."""
        space, job = self._space, self._space.task.job
        if not job or job.round or job.is_waiting or self._settings.rule_texts or self._settings.tune_budget:
            return None
        if policy.likely_saving(for_kernels.gain_without_rules(space)) < policy.SAVING_BY_KERNELS:
            return None
        space.is_raced = True
        if not self._can_time(config := for_kernels.in_kernels(space, Config())):
            return None
        best = Search(NoMoves(space), self._measurer, 0, self._log).run(config, WITHOUT_RULES)
        if 1 - 1 / (best.speedup or 1) < policy.SAVING_BY_KERNELS:
            self._measurer.discard(best.name)
            return None
        job.was_short = True
        return best

    def _from_rules_and_kernels(self) -> Candidate | None:
        """If kernels promise a gain. They must promise more once it turns out that the input cannot be timed."""
        space, measurer = self._space, self._measurer
        space.is_raced = True
        if for_kernels.are_promising(space):
            measurer.start_early()
            if not self._can_time(config := for_kernels.in_kernels(space, proposed := _proposed(space))):
                space.is_raced = False
                config = for_kernels.in_kernels(space, proposed) if for_kernels.are_promising(space) else Config()
            if measurer.can_compile and any(own.is_native for own in config):
                moves = AfterKernels(space, self._cutouts, measurer.profile, proposed)
                return Search(moves, measurer, self._settings.tune_budget, self._log).run(config, IN_KERNELS)
        space.is_raced = False
        return None

    def _raced_if_needed(self, config: Config) -> Candidate:
        space, measurer, graph = self._space, self._measurer, self._space.task.graph
        if not (self._cutouts.unsettled or self._needs_a_race(config)):
            return Candidate(FIRST, config)
        measurer.start()
        space.is_raced = measurer.can_time
        if not (measurer.can_run or measurer.is_too_short):
            config = static_policy.without_the_weak(config)
        if not measurer.can_run and self._settings.target == "gpu":
            config = static_policy.for_an_untimed_gpu(graph, config, space.model)
        if not measurer.can_compile:
            config = static_policy.within_memory(graph, static_policy.within_ops(graph, config, is_checked=False))
            return Candidate(FIRST, space.with_favoured_transforms(config))
        search = Search(Moves(space, self._cutouts, measurer.profile), measurer, self._settings.tune_budget, self._log)
        return search.run(space.with_favoured_transforms(config))

    def _needs_a_race(self, config: Config) -> bool:
        """Our plain changes are safe, except that XLA compiles a loop as a whole, and may take another path for it.

        So it may on a GPU, where it matches patterns for its libraries.
        """
        space, settings = self._space, self._settings
        space.is_raced = True
        if settings.tune_budget or settings.target == "gpu" or any(own.trips > 1 for own in space.task.graph.scopes):
            return True
        if any(change.is_foreign or not change.is_plain for change in config) or may_be_xlas_own(config):
            return True
        offers = (space.offered(transform, config) for transform in space.transforms)
        return any(policy.EVEN_CHANCE * sum(own.share for own in offer) >= policy.LEAST_VALUE for offer in offers)
