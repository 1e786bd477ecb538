"""The restructurings by name, in the order in which they apply, and what each of them did to a graph."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from egraph_xla.costs.fusion import peaks_of
from egraph_xla.ir.graph import NO_ORIGIN, OPAQUE, STRUCTURAL, WHILE, Graph
from egraph_xla.ops import Trait, ops_with
from egraph_xla.restructuring import (
    complex_parts,
    fission,
    folding,
    kernels,
    layout,
    lockstep,
    packing,
    storing,
    tiling,
    turning,
    unrolling,
)
from egraph_xla.restructuring.editor import simplified
from egraph_xla.restructuring.prices import Prices

GROUP = "restructurings"  # names all of them, as a file's name does its rules
ONE_KERNEL, SUM_IN_BLOCKS, STORE_REDUCED = "loop-as-one-kernel", "sum-in-blocks", "store-before-reductions"
_STACK_BYTES, _STACK_SHARE = 12 << 20, 0.1  # that a loop may add before it, and again after it


class Circumstances(NamedTuple):
    prices: Prices
    numerics: str
    is_raced: bool  # whether the result will be timed against the input
    source: Graph  # the input

    @property
    def functions(self) -> set[int]:
        """The origins of the input's elementary functions."""
        return {node.origin for node in self.source.nodes if node.op in ops_with(Trait.APPROXIMATE)}


class Restructuring(NamedTuple):
    name: str
    summary: str
    apply: Callable[[Graph, Circumstances], Graph | None]
    # From this share of the predicted time saved on, it is made without a race of its own. None is never.
    sure_saving: float | None
    needs_a_loop: bool = True
    needs_a_cpu: bool = False


def _budget(graph: Graph) -> float:
    return _STACK_BYTES + _STACK_SHARE * peaks_of(graph).in_order


_ALWAYS = -float("inf")
RESTRUCTURINGS = (
    Restructuring(
        "unroll-hash-rounds",
        "Write out the rounds of a hash, such as the one behind random numbers, as one kernel.",
        lambda graph, _: unrolling.unrolled(graph),
        _ALWAYS,
    ),
    Restructuring(
        "share-counters",
        "Index by one counter for all the lanes of a mapped `while`, with slices rather than gathers and scatters.",
        lambda graph, _: lockstep.with_shared_counters(graph),
        -0.05,  # The model overprices its scalar ops. A larger loss is work that is now done twice.
    ),
    Restructuring(
        "pack-carries",
        "Join the small carries that a loop updates alike into one array.",
        lambda graph, _: packing.packed(graph),
        _ALWAYS,
    ),
    Restructuring(
        "batch-before-loop",
        "Do the work that depends on no carry for all steps at once, before the loop.",
        lambda graph, given: fission.before_loops(graph, given.prices, _budget(graph)),
        0.15,
    ),
    Restructuring(
        "batch-after-loop",
        "Do the work that no carry depends on for all steps at once, after the loop.",
        lambda graph, given: fission.after_loops(graph, given.prices, _budget(graph), given.numerics != "exact"),
        0.15,
    ),
    Restructuring(
        "complex-by-parts",
        "Run complex arithmetic on real and imaginary parts, which vectorise.",
        lambda graph, given: None if given.numerics == "exact" else complex_parts.by_parts(graph),
        None,
        needs_a_loop=False,
        needs_a_cpu=True,
    ),
    Restructuring(
        "reduce-pairs-in-blocks",
        "Run a reduction over all pairs a block of rows at a time.",
        lambda graph, given: tiling.tiled(graph, only_stored=not given.is_raced),
        _ALWAYS,
        needs_a_loop=False,
        needs_a_cpu=True,
    ),
    Restructuring(
        SUM_IN_BLOCKS,
        "Sum over many rows a block at a time, with all that leads up to the sum.",
        lambda graph, given: None if given.numerics == "exact" else tiling.summed_in_blocks(graph),
        None,
        needs_a_loop=False,
        needs_a_cpu=True,
    ),
    Restructuring(
        "batch-axis-last",
        "Move the batch axis last, so that small vectors and matrices are computed across it.",
        lambda graph, _: layout.with_batch_last(graph),
        None,
        needs_a_loop=False,
        needs_a_cpu=True,
    ),
    Restructuring(
        "fold-long-reductions",
        "Combine the parts of a long leading axis element by element, and reduce what is left.",
        lambda graph, _: folding.with_reductions_folded(graph),
        None,
        needs_a_loop=False,
        needs_a_cpu=True,
    ),
    Restructuring(
        STORE_REDUCED,
        "Store what is reduced, so that XLA's own code computes it.",
        lambda graph, given: storing.with_reduced_values_stored(graph) if given.is_raced else None,
        _ALWAYS,
        needs_a_loop=False,
        needs_a_cpu=True,
    ),
    Restructuring(
        "store-repeated-work",
        "Store the values that XLA would compute many times over.",
        lambda graph, given: storing.with_repeated_work_stored(graph, given.is_raced, given.functions),
        _ALWAYS,
        needs_a_loop=False,
        needs_a_cpu=True,
    ),
    Restructuring(
        "turn-long-kernels",
        "Run a long kernel over short rows, such as a random draw of vectors, along its longest axis.",
        lambda graph, _: turning.with_long_rows(graph),
        _ALWAYS,
        needs_a_loop=False,
        needs_a_cpu=True,
    ),
    Restructuring(
        ONE_KERNEL,
        "Have XLA compile a loop of tiny kernels as one.",
        lambda graph, _: kernels.with_loops_as_kernels(graph),
        None,
        needs_a_cpu=True,
    ),
)
NAMES = (GROUP, *(own.name for own in RESTRUCTURINGS))


def _named(pattern: str) -> set[str]:
    return {own.name for own in RESTRUCTURINGS if any(fnmatch.fnmatchcase(n, pattern) for n in (own.name, GROUP))}


def selected(disable: Iterable[str], enable: Iterable[str]) -> list[Restructuring]:
    off, on = (set[str]().union(*map(_named, patterns)) for patterns in (disable, enable))
    return [own for own in RESTRUCTURINGS if own.name in on or own.name not in off]


class Step(NamedTuple):
    """One restructuring, applied."""

    graph: Graph
    origins: frozenset[int]  # of the ops that it changed
    origin: int  # of the dearest of those
    nanoseconds: tuple[float, float]  # of those ops, before and after
    total: float  # of the whole program, before

    @property
    def share(self) -> float:
        return self.nanoseconds[0] / self.total

    @property
    def saving(self) -> float:
        return (self.nanoseconds[0] - self.nanoseconds[1]) / self.total


def applied(restructuring: Restructuring, before: Graph, given: Circumstances) -> Step | None:
    """None if it finds nothing to change. `before` is already `simplified`."""
    if restructuring.needs_a_loop and not any(
        node.op == OPAQUE and node.attrs[1].name == WHILE for node in before.nodes
    ):
        return None
    if not (found := restructuring.apply(before, given)):
        return None
    after = simplified(found)
    old, new = _ops(before), _ops(after)
    origins = frozenset(origin for origin, *_ in (old - new) + (new - old))
    times = [given.prices.node_times(own) for own in (before, after)]
    changed = [
        [(time, node.origin) for node, time in zip(own.nodes, own_times, strict=True) if node.origin in origins]
        for own, own_times in zip((before, after), times, strict=True)
    ]
    first, second = (sum(time for time, _ in own) for own in changed)
    return Step(after, origins, max(changed[0], default=(0, NO_ORIGIN))[1], (first, second), max(1.0, sum(times[0])))


def _ops(graph: Graph) -> Counter[tuple[Any, ...]]:
    """What tells a changed op from one that was only copied."""
    weights = graph.scope_weights()
    return Counter(
        (node.origin, node.op, node.type, weights[scope], scope > 0 and graph.scopes[scope].is_one_kernel)
        for node, scope in zip(graph.nodes, graph.node_scopes(), strict=True)
        if node.op not in STRUCTURAL and node.args
    )
