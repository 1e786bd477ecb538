"""What is kept of the rules' proposals on the cost model's word alone."""

from egraph_xla.costs.fusion import KERNELS, peaks_of
from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import OPAQUE, STRUCTURAL, Graph
from egraph_xla.ops import Trait, ops_with
from egraph_xla.search.patches import Patch, apply_patches
from egraph_xla.tuning import policy
from egraph_xla.tuning.change import Change, Config, patches_of, refuse, rewrites_of

_LIBRARIES, _VIEWS = ops_with(Trait.LIBRARY), ops_with(Trait.VIEW)
_SURELY_STORED = KERNELS - {"Reduce"}  # XLA merges a reduction with the next


def is_promising(patch: Patch, gain: float = policy.PREDICTED_GAIN) -> bool:
    return patch.nanoseconds[0] >= gain * patch.nanoseconds[1]


def by_the_model(graph: Graph, proposed: Config, model: CostModel) -> Config:
    """Never predicted to be slower than the input, nor to need much more memory or compile time."""
    config = within_ops(graph, within_memory(graph, proposed), is_checked=False)
    unrolled = {patch: change for patch, change in rewrites_of(config).items() if patch.added_ops > policy.FEW_OPS}
    weak = (change for patch, change in unrolled.items() if not is_promising(patch, policy.GAIN_BY_FUSING))
    config = refuse(config, weak, "lost on cost")
    # The solver can only estimate recomputation, so the whole is priced again.
    rewrites = rewrites_of(config)
    losers = Config(change for patch, change in rewrites.items() if not is_promising(patch, 1))
    options = list(dict.fromkeys([Config(), losers, Config(rewrites.values())]))

    def predicted(left_out: Config) -> float:
        return sum(model.node_times(apply_patches(graph, patches_of(config - left_out))))

    return refuse(config, min(options, key=predicted), "lost on cost") if rewrites else config


def without_the_weak(config: Config) -> Config:
    """Where the whole cannot be timed, a change whose cut-out was not timed either needs a large predicted gain."""
    untimed = {patch: own for patch, own in rewrites_of(config).items() if own.support.verdict == "predicted"}
    weak = (change for patch, change in untimed.items() if not is_promising(patch, policy.UNCHECKED_GAIN))
    return refuse(config, weak, "not timed")


def for_an_untimed_gpu(graph: Graph, config: Config, model: CostModel) -> Config:
    """Small changes move XLA's fusions there either way, so nothing is changed unless the whole clearly gains."""
    config = without_the_weak(config)
    before, after = (sum(model.node_times(own)) for own in (graph, apply_patches(graph, patches_of(config))))
    is_needed = any(change.is_foreign or change.support.verdict in ("forced", "measured") for change in config)
    return config if is_needed or before >= policy.PREDICTED_GAIN * after else refuse(config, config, "lost on cost")


def largest_new_value(patch: Patch) -> int:
    """In bytes. Whether XLA stores a value or fuses it away differs between its versions, so all count."""
    return max((n.type.nbytes for n in patch.nodes.values() if n.args and n.op not in _VIEWS), default=0)


def within_memory(graph: Graph, config: Config) -> Config:
    """Without the patches that make a value far larger than any that the input surely stores."""
    stored = [node for node in graph.nodes if node.op in STRUCTURAL or node.op in _SURELY_STORED]
    read = [arg for node in stored if node.op == OPAQUE or node.op in _LIBRARIES for arg in node.args]
    sizes = [node.type.nbytes for node in (*stored, *(graph.nodes[index] for index in (*read, *graph.results)))]
    limit = max(policy.MEMORY_SLACK, 2 * max(sizes, default=0))
    large = (change for patch, change in rewrites_of(config).items() if largest_new_value(patch) > limit)
    return refuse(config, large, "refused for memory")


def keeps_its_memory(before: Graph, after: Graph) -> bool:
    return peaks_of(after).in_order <= policy.MEMORY_GROWTH * peaks_of(before).in_order + policy.MEMORY_SLACK


def within_ops(graph: Graph, config: Config, is_checked: bool) -> Config:
    """Spends a budget of new ops on the patches that save the most time for each.

    Where XLA's compile time `is_checked`, the budget need only keep out the hopeless.
    """

    def saving_for_each_op(item: tuple[Patch, Change]) -> float:
        (before, after), speedup = item[0].nanoseconds, item[1].support.speedup
        return (before - (before / speedup if speedup else after)) / item[0].added_ops

    budget, refused = (len(graph.nodes) + policy.HARMLESS_OPS) * (3 if is_checked else 1), []
    growing = [(patch, change) for patch, change in rewrites_of(config).items() if patch.added_ops > 0]
    for patch, change in sorted(growing, key=saving_for_each_op, reverse=True):
        if patch.added_ops <= budget:
            budget -= patch.added_ops
        else:
            refused.append(change)
    return refuse(config, refused, "refused for compile time")
