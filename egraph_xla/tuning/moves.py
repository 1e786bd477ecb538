"""The neighbours of a set of changes: with a group more, with a group less, or extracted at other prices."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from typing import NamedTuple

from egraph_xla.costs.constants import built_in_constants
from egraph_xla.costs.model import total_work
from egraph_xla.errors import Error
from egraph_xla.ir.graph import Graph
from egraph_xla.search.outcome import Variation
from egraph_xla.transforms.transform import Transform
from egraph_xla.tuning import for_kernels, policy
from egraph_xla.tuning.change import Candidate, Change, Config, Move, in_order, rewrites_of, with_changes
from egraph_xla.tuning.microbenchmarks import Microbenchmarks
from egraph_xla.tuning.search import FIRST
from egraph_xla.tuning.space import Space


class Moves:
    def __init__(self, space: Space, cutouts: Microbenchmarks, profile: Callable[[], dict[int, float]]) -> None:
        self._space, self._cutouts, self._profile = space, cutouts, profile
        self._proposed = cache(cutouts.proposed)

    def graph(self, config: Config) -> Graph:
        return self._space.graph(config)

    def moves(self, best: Candidate) -> Iterator[Move]:
        yield from self._additions(best.config)
        # The more that a program gains, the less likely it is that a part of it loses.
        for name, group in _grouped(own for own in best.config if not own.is_plain).items():
            doubt = sum((1 - own.prior) * self.stake([own]) for own in group) / (best.speedup or 1) ** 2
            yield Move(f"without {name}", doubt, lambda config, group=group: config - group)  # type: ignore[misc]
        for name, variation in self._variations().items() if self._space.task.settings.tune_budget else ():
            yield Move(f"parts of {name}", 0.0, partial(self._with_parts_of, variation))
            # Changes that lose one by one can win together, as those of a layout do.
            yield Move(name, 0.0, partial(self._with_all_of, variation))

    def _additions(self, config: Config) -> Iterator[Move]:
        for transform in self._space.transforms:
            yield from self._applying(transform, config)
        # A change that does nothing for its cut-out can still let XLA fuse the whole in a better way.
        unsettled = [own for own in self._cutouts.unsettled if not own.was_raced and own not in config]
        for name, group in _grouped(unsettled, self._cutouts.unsettled.__getitem__).items():
            yield self._adding(name, group)

    def _applying(self, transform: Transform, config: Config) -> Iterator[Move]:
        space = self._space
        if transform.is_native:
            if not any(own.is_native for own in config) and (offer := space.offered(transform, config)):
                has_lost = all(own.was_raced for own in offer) and all(own.is_plain for own in config)
                value = 0.0 if has_lost else policy.EVEN_CHANCE * sum(own.share for own in offer)
                yield Move(transform.name, value, partial(for_kernels.in_kernels, space))
            return
        # Rewrites for whole arrays can hide what a transform looks for.
        start = Config(own for own in config if own.is_plain) if transform.starts_as_written else config
        if group := Config(space.offered(transform, start)) - config:
            for change in group if transform.starts_as_written else ():
                change.conflicts = Config(own for own in rewrites_of(config).values() if own.origins & change.origins)
            yield self._adding(transform.name, group, afresh=transform.starts_as_written)

    def _adding(self, name: str, group: Config, afresh: bool = False) -> Move:
        value = sum(min(own.prior, policy.EVEN_CHANCE) * self.stake([own]) for own in group)
        return Move(name, value, lambda config: self._completed(with_changes(config, group), afresh))

    def _completed(self, config: Config, afresh: bool = False) -> Config:
        plain = (own for own in self._cutouts.plain if not (own.refusal and own.refusal.verdict == "other results"))
        return self._space.with_favoured_transforms(config | Config(plain), afresh)

    def _variations(self) -> dict[str, Variation]:
        settings = self._space.task.settings
        found = {"built-in costs": Variation(None, tuple(built_in_constants(settings.target).items()))}
        for name, (premium, words, factor) in policy.MISPRICINGS.items():
            kinds = [kind for kind in settings.constants if any(word in kind for word in words)]
            found[name] = Variation(premium, tuple((kind, factor * settings.constants[kind]) for kind in kinds))
        return found

    def _with_parts_of(self, variation: Variation, config: Config) -> Config:
        return self._cutouts.improved(config, self._proposed(variation), policy.AT_LENGTH)

    def _with_all_of(self, variation: Variation, config: Config) -> Config:
        return Config(own for own in config if not own.patch) | self._proposed(variation)

    def stake(self, changes: Iterable[Change]) -> float:
        """Halfway between the model and a profile, which can give a fusion's time to a neighbour."""
        total = 0.0
        for change in changes:
            predicted, profiled = (sum(own[origin] for origin in change.origins) for own in self._shares)
            total += change.share * (1 + profiled / predicted) / 2 if predicted else change.share
        return total

    @cached_property
    def _shares(self) -> tuple[Counter[int], Counter[int]]:
        """Of the input's time by origin, as predicted and as profiled."""
        graph, predicted = self._space.task.graph, Counter[int]()
        for node, time in zip(graph.nodes, self._space.times, strict=True):
            predicted.update({node.origin: time / self._space.total})
        is_brief = total_work(graph).get("launch", 0) <= policy.MOST_PROFILED_KERNELS
        with contextlib.suppress(Error):
            if is_brief and not any(scope.depends_on_data for scope in graph.scopes) and (seconds := self._profile()):
                return predicted, Counter({origin: own / sum(seconds.values()) for origin, own in seconds.items()})
        return predicted, predicted


class AfterKernels(Moves):
    """Where the first candidate ran in kernels, and no cut-out has been timed. The other moves are priced for XLA."""

    def __init__(
        self, space: Space, cutouts: Microbenchmarks, profile: Callable[[], dict[int, float]], proposed: Config
    ) -> None:
        super().__init__(space, cutouts, profile)
        self._price_under_xla = space.price(proposed)

    def moves(self, best: Candidate) -> Iterator[Move]:
        is_native = any(own.is_native for own in best.config)
        predicted = self._price_under_xla / max(1.0, policy.KERNEL_UNDERPRICING * self._space.price(best.config))
        speedup, promised = best.speedup or 1, self._space.price(Config()) / max(1.0, self._price_under_xla)
        measured = speedup / max(1.0, promised)  # if the rules gained for XLA all that they promise
        lead = max(1e-3, min(speedup, max(predicted, measured), policy.OVERPRICING * measured))
        value = min(1.0, policy.WORTH_OF_CUTOUTS / lead**policy.FALL_WITH_THE_LEAD) if is_native else 1.0
        yield Move(FIRST, value, lambda _: self._completed(self._cutouts.favoured()), is_favoured=not best.config)
        yield from self._within_kernels(best.config) if is_native else ()
        if self._space.task.settings.tune_budget or not is_native:
            yield from super().moves(best)

    def _within_kernels(self, config: Config) -> Iterator[Move]:
        space, rest = self._space, Config(own for own in config if not own.is_native)
        for transform in (own for own in space.transforms if own.prior <= policy.EVEN_CHANCE):
            start = Config(own for own in rest if own.is_plain) if transform.starts_as_written else rest
            group, saving = for_kernels.offer(space, transform, start)
            if group and saving > 0:
                kept = rest - {own for own in rewrites_of(rest).values() if own not in start and _meets(own, group)}
                build = partial(lambda wanted, _: for_kernels.completed(space, wanted), kept | group)
                yield Move(f"kernels with {transform.name}", transform.prior * saving, build)


def _meets(change: Change, group: Config) -> bool:
    return any(change.origins & own.origins for own in group)


class NoMoves(NamedTuple):
    """In place of the neighbours of a candidate that is only to be confirmed."""

    space: Space

    def graph(self, config: Config) -> Graph:
        return self.space.graph(config)

    def moves(self, best: Candidate) -> Iterable[Move]:
        return ()

    def stake(self, changes: Iterable[Change]) -> float:
        return sum(change.share for change in changes)


def _grouped(changes: Iterable[Change], name_of: Callable[[Change], str] = lambda own: own.name) -> dict[str, Config]:
    groups: dict[str, Config] = defaultdict(Config)
    for change in in_order(changes):
        groups[name_of(change)] |= {change}
    return groups
