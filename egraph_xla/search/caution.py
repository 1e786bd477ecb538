"""What is kept of a proposal on the cost model's word alone."""

from collections.abc import Iterable

from egraph_xla.costs.fusion import KERNELS
from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import OPAQUE, STRUCTURAL, Graph
from egraph_xla.ops import Trait, ops_with
from egraph_xla.report import Verdict
from egraph_xla.search.outcome import Choice, Proposal, Ruling
from egraph_xla.search.patches import Patch, patched

_LIBRARIES, _VIEWS = ops_with(Trait.LIBRARY), ops_with(Trait.VIEW)
_SURELY_STORED = KERNELS - {"Reduce"}  # XLA merges a reduction with the next
_HARMLESS_BYTES = 32 << 20
# XLA takes up to a millisecond of compile time for each op.
_HARMLESS_OPS = 1500
# Many new ops gain only if XLA fuses them as the model expects, which is where the model errs most.
_FEW_OPS, _GAIN_BY_FUSING = 8, 1.4


def as_proposed(proposal: Proposal) -> Choice:
    return Choice({patch: Ruling(_first_verdict(patch)) for patch in proposal.patches}, {})


def _first_verdict(patch: Patch) -> Verdict:
    return "forced" if patch.is_forced else "plain" if patch.is_plain else "predicted"


def cautious_choice(graph: Graph, proposal: Proposal, model: CostModel) -> Choice:
    """Never predicted to be slower than the input, nor to need much more memory or compile time."""
    choice = within_ops(within_memory(graph, as_proposed(proposal)), op_budget(graph, is_guarded=False))
    unrolled = [patch for patch in choice.rewrites if patch.added_ops > _FEW_OPS]
    choice = choice.without(
        [p for p in unrolled if p.nanoseconds[0] < _GAIN_BY_FUSING * p.nanoseconds[1]], "lost on cost"
    )
    # The solver can only estimate recomputation, so the whole is priced again.
    losers = [patch for patch in choice.rewrites if patch.nanoseconds[1] > patch.nanoseconds[0]]
    options = [choice, *(choice.without(own, "lost on cost") for own in (losers, choice.rewrites) if own)]
    return min(options, key=lambda option: predicted(graph, option, model)) if choice.rewrites else choice


def predicted(graph: Graph, choice: Choice, model: CostModel) -> float:
    return sum(model.node_times(patched(graph, choice.kept)))


def largest_new_value(patch: Patch) -> int:
    """In bytes. Whether XLA stores a value or fuses it away differs between its versions, so all count."""
    return max((n.type.nbytes for n in patch.nodes.values() if n.args and n.op not in _VIEWS), default=0)


def within_memory(graph: Graph, choice: Choice) -> Choice:
    """Without the patches that make a value far larger than any that the input surely stores."""
    stored = [node for node in graph.nodes if node.op in STRUCTURAL or node.op in _SURELY_STORED]
    read = [arg for node in stored if node.op == OPAQUE or node.op in _LIBRARIES for arg in node.args]
    sizes = [node.type.nbytes for node in (*stored, *(graph.nodes[index] for index in (*read, *graph.results)))]
    limit = max(_HARMLESS_BYTES, 2 * max(sizes, default=0))
    return choice.without([p for p in choice.rewrites if largest_new_value(p) > limit], "refused for memory")


def op_budget(graph: Graph, is_guarded: bool) -> int:
    """A guard times XLA's compile itself, so the estimate need only keep out the hopeless."""
    return (len(graph.nodes) + _HARMLESS_OPS) * (3 if is_guarded else 1)


def added_ops(patches: Iterable[Patch]) -> int:
    return sum(max(0, patch.added_ops) for patch in patches)


def within_ops(choice: Choice, budget: int) -> Choice:
    """Spends a budget of new ops on the patches that save the most time for each."""

    def saving(patch: Patch) -> float:
        before, after = patch.nanoseconds
        speedup = choice.kept[patch].speedup
        return before - (before / speedup if speedup else after)

    growing, refused = [patch for patch in choice.rewrites if patch.added_ops > 0], []
    for patch in sorted(growing, key=lambda patch: -saving(patch) / patch.added_ops):
        if patch.added_ops <= budget:
            budget -= patch.added_ops
        else:
            refused.append(patch)
    return choice.without(refused, "refused for compile time")
