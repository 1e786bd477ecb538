"""The changes that rules and transforms offer, and the graph that a set of them gives."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from egraph_xla.costs.constants import built_in_constants
from egraph_xla.costs.loops import Prices
from egraph_xla.costs.model import CostModel
from egraph_xla.costs.summation_error import asks_for_precision
from egraph_xla.errors import Error
from egraph_xla.ir.graph import CAPTURE, Graph
from egraph_xla.language.rules import op_of
from egraph_xla.lowering.simplifier_probe import xla_merges
from egraph_xla.report import Verdict
from egraph_xla.search.merges import with_merges_of_xla
from egraph_xla.search.outcome import Proposal, Variation
from egraph_xla.search.patches import Patch
from egraph_xla.search.tried import transforms_for
from egraph_xla.search.uniformity import with_patches
from egraph_xla.transforms.editor import simplified
from egraph_xla.transforms.sites import SiteMap, Sites
from egraph_xla.transforms.transform import TRUSTED_PRIOR, Context, Part, Step, Transform, apply_transform
from egraph_xla.tuning import policy, static_policy
from egraph_xla.tuning.change import Change, Config, Status, patches_of, rewrites_of
from egraph_xla.tuning.record import UNNAMED
from egraph_xla.tuning.task import TuningTask

_SHARED = ("BroadcastInDim", "Reshape", CAPTURE)


class Space:
    """Patches apply first. Transforms do not commute, so they follow in a fixed order."""

    def __init__(self, task: TuningTask) -> None:
        self.task, settings, graph = task, task.settings, task.graph
        self.transforms = transforms_for(settings) if len(graph.nodes) <= policy.MOST_NODES else []
        self.changes: list[Change] = []  # all that have been offered
        self.parts: dict[Change, Part] = {}  # what each change of a transform does
        self.proposals: list[Proposal] = []
        self.variations: list[tuple[Variation, Config]] = []  # each with what it proposed
        self.is_raced = False  # whether the result will be timed against the input
        # A user's costs may be wrong, so they alone never excuse a change from its timing.
        self.model = CostModel(built_in_constants(settings.target))
        self.times = self.model.node_times(graph)
        self.total = max(1.0, sum(self.times))
        self.prices, self._sites = (
            Prices(settings.constants, settings.target, asks_for_precision(graph)),
            SiteMap(graph),
        )
        self._owners: dict[int, list[Change]] = defaultdict(list)  # the rewrites that remove each node's work
        self._by_site: dict[tuple[Transform, int], Change] = {}
        self._patched: dict[Config, Graph] = {}
        self._simple: dict[int, tuple[Graph, Graph]] = {}  # a graph keeps its id taken
        self._steps: dict[tuple[object, ...], Step | None] = {}

    def propose(self, variation: Variation) -> Config:
        """The patches of one extraction. They conflict with those of earlier ones that replace the same work."""
        self.proposals.append(proposal := self.task.propose(variation))
        changes = list(map(self._change_of, proposal.patches))
        self.changes += changes
        changes = [own for own in changes if self._is_allowed(own)]
        for patch, change in rewrites_of(changes).items():
            for old in self._work_removed(patch):
                self._owners[old].append(change)
        self.variations.append((variation, Config(changes)))
        return Config(changes)

    def _change_of(self, patch: Patch) -> Change:
        nodes, removed = self.task.graph.nodes, self._work_removed(patch)
        verdict: Verdict = "forced" if patch.is_forced else "plain" if patch.is_plain else "predicted"
        return Change(
            name=next(iter(patch.foreign_rules or patch.rules), UNNAMED),
            site=patch.origin,
            parameters=patch,
            prior=1.0 if patch.is_plain else policy.PRIOR_IF_PREDICTED,
            share=sum(self.times[old] for old in removed) / self.total,
            origins=frozenset(nodes[old].origin for old in removed),
            conflicts=Config(own for old in removed for own in self._owners.get(old, ()) if not patch.is_plain),
            is_plain=patch.is_plain,
            is_foreign=bool(patch.foreign_rules),
            support=Status(verdict),
        )

    def _work_removed(self, patch: Patch) -> list[int]:
        """Constants and broadcasts are shared by patches that have nothing else in common."""
        nodes = self.task.graph.nodes
        return [at for at in patch.removed if at in patch.replaces or (nodes[at].args and nodes[at].op not in _SHARED)]

    def offered(self, transform: Transform, config: Config) -> list[Change]:
        """A change for each site at which `transform` applies, after those of `config` that come before it."""
        earlier = self.transforms[: self.transforms.index(transform)]
        step = self._step(transform, self.walk(config, earlier)[0], None)
        if not step:
            return []
        # A race of the whole catches a loss, so half the saving will do there.
        is_sure = step.saving >= transform.least_saving / (2 if self.is_raced else 1)
        changes = []
        for site, part in step.parts.items():
            if (transform, site) not in self._by_site:
                self._by_site[transform, site] = Change(transform.name, site, transform, 0.0, 0.0)
                self.changes.append(self._by_site[transform, site])
            changes.append(change := self._by_site[transform, site])
            self.parts[change], (before, after) = part, part.nanoseconds
            change.prior = transform.prior if is_sure else min(transform.prior, policy.EVEN_CHANCE)
            is_priced = transform.least_saving > 0 or transform.is_native
            change.share = max(0.0, before - after if is_priced else before) / step.total
            change.origins, change.is_foreign = part.origins, transform.is_foreign
        return [own for own in changes if self._is_allowed(own)]

    def _is_allowed(self, change: Change) -> bool:
        """Not if it touches a fixed op, as a rule with `:everywhere` would any op of its kind."""
        task, patch = self.task, change.patch
        touched = change.origins | ({patch.origin} if patch else set())
        if task.fixed and patch and patch.everywhere:
            ops = {op_of(rule.atoms[0]) for rule in task.settings.rules() if rule.name in patch.everywhere}
            touched |= {node.origin for node in task.graph.nodes if node.op in ops}
        if is_fixed := not task.fixed.isdisjoint(touched):
            change.refusal = Status("disabled")
        return not is_fixed

    def with_favoured_transforms(self, config: Config, afresh: bool = False) -> Config:
        """Those that need no race of their own. Their prices are a CPU's, so elsewhere the whole must race.

        One that has raced already joins only `afresh`.
        """
        least = policy.EVEN_CHANCE if self.is_raced else TRUSTED_PRIOR
        for transform in self.transforms if self.is_raced or self.task.settings.target == "cpu" else ():
            if transform.prior > least:
                offered = (own for own in self.offered(transform, config) if afresh or not own.was_raced)
                config |= {own for own in offered if own.prior > least}
        return config

    def price(self, config: Config) -> float:
        return sum(self.prices.node_times(self.graph(config)))

    def graph(self, config: Config) -> Graph:
        return self.walk(config, self.transforms)[0]

    def walk(self, config: Config, transforms: Iterable[Transform]) -> tuple[Graph, dict[Transform, Step]]:
        """The graph after the patches and these transforms, and what each of those did."""
        patches = patches_of(config)
        if (key := Config(patches.values())) not in self._patched:
            self._patched[key] = with_patches(self.task.graph, patches, self.task.settings)
        graph, steps = self._patched[key], {}
        for transform in transforms:
            sites = frozenset(change.site for change in config if change.parameters is transform)
            if sites and (step := self._step(transform, graph, sites)):
                graph, steps[transform] = step.graph, step
        return graph, steps

    def _step(self, transform: Transform, graph: Graph, sites: frozenset[int] | None) -> Step | None:
        if id(graph) not in self._simple:
            self._simple[id(graph)] = graph, simplified(graph)
        everywhere = self._steps.get((id(graph), transform, self.is_raced, None))
        if everywhere and sites and sites >= everywhere.parts.keys():
            return everywhere
        if (key := (id(graph), transform, self.is_raced, sites)) not in self._steps:
            source, numerics = self.task.graph, self.task.settings.numerics
            context = Context(self.prices, numerics, self.is_raced, source, Sites(self._sites, sites))
            simple = self._simple[id(graph)][1]
            step = apply_transform(
                transform, with_merges_of_xla(simple, source, xla_merges) if transform.is_native else simple, context
            )
            is_searched = step and transform.makes_room_for_rules and step.saving >= transform.least_saving / 2
            self._steps[key] = step._replace(graph=self._searched(step.graph)) if step and is_searched else step
        return self._steps[key]

    def _searched(self, graph: Graph) -> Graph:
        with contextlib.suppress(Error):
            inner = Space(replace(self.task, graph=graph))
            proposed = inner.propose(Variation())
            return inner.graph(static_policy.by_the_model(graph, proposed, CostModel(self.task.settings.constants)))
        return graph
