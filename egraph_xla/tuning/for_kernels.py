"""Which changes go with kernels of our own. What spares XLA a few kernels may only add work to ours."""

from egraph_xla.ir.graph import Node
from egraph_xla.search.patches import Overlay, Patch
from egraph_xla.transforms.transform import TRUSTED_PRIOR, Transform
from egraph_xla.tuning import policy
from egraph_xla.tuning.change import Config
from egraph_xla.tuning.space import Space


def are_promising(space: Space) -> bool:
    """For a race it is enough that they are with their transforms, as once a short loop is written out."""
    alone = sum(change.share for change in _native(space, Config()))
    if not space.is_raced:
        return alone >= policy.SAVING_BY_UNTIMED_KERNELS
    if alone >= policy.SAVING_BY_KERNELS:
        return True
    config = in_kernels(space, Config())
    is_native = any(change.is_native for change in config)
    return is_native and space.price(config) <= (1 - policy.SAVING_BY_KERNELS) * space.price(Config())


def gain_without_rules(space: Space) -> float:
    """The speed-up, from prices alone."""
    graph = space.task.graph
    if not any(own.is_native for own in space.transforms) or any(own.partitioned for own in graph.scopes):
        return 1.0
    return max(1.0, sum(space.prices.node_times(graph)) / max(1.0, space.prices.in_kernels(graph)))


def in_kernels(space: Space, config: Config) -> Config:
    """The patches of `config` and the favoured transforms that make kernels cheaper, and the kernels."""
    weights, scopes = space.task.graph.scope_weights(), space.task.graph.node_scopes()

    def saves(patch: Patch) -> bool:
        overlay = Overlay(space.task.graph, [patch])

        def price(node: Node, scope: int) -> float:
            return weights[scope] * space.prices.in_a_kernel(node, tuple(overlay.node(arg).type for arg in node.args))

        before = sum(price(overlay.node(old), scopes[old]) for old in patch.removed)
        return policy.PREDICTED_GAIN * sum(price(new, patch.scopes[at]) for at, new in patch.nodes.items()) < before

    kept = Config(own for own in config if own.patch and (own.is_plain or own.is_foreign or saves(own.patch)))
    for transform in space.transforms:
        if transform.prior > (policy.EVEN_CHANCE if space.is_raced else TRUSTED_PRIOR) or transform.helps_kernels:
            group, saving = offer(space, transform, kept)
            kept |= group if transform.helps_kernels or transform.is_foreign or saving >= policy.LEAST_VALUE else set()
    return completed(space, kept)


def offer(space: Space, transform: Transform, config: Config) -> tuple[Config, float]:
    """Its changes, and the share of the kernels' time that they are predicted to save."""
    if transform.is_native or (transform.is_for_xla and not transform.is_foreign):
        return Config(), 0.0
    if not (group := Config(space.offered(transform, config)) - config):
        return group, 0.0
    before, after = (space.prices.in_kernels(space.graph(own)) for own in (config, config | group))
    return group, 1 - after / max(1.0, before)


def completed(space: Space, config: Config) -> Config:
    return config | _native(space, config)


def _native(space: Space, config: Config) -> Config:
    return Config(
        own for transform in space.transforms if transform.is_native for own in space.offered(transform, config)
    )
