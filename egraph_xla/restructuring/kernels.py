"""Picks the loops of tiny kernels that XLA may be able to compile as one kernel each."""

from collections.abc import Collection
from dataclasses import replace

from egraph_xla.ir.graph import OPAQUE, STRUCTURAL, WHILE, Graph, Node
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.dots import as_matrices
from egraph_xla.restructuring.loops import is_plain_loop

# Such a kernel runs on one thread, and without XLA's libraries.
_LARGEST_VALUE, _LARGEST_PRODUCT = 2048, 4096  # elements, and multiplications
_FEWEST_RUNS = 64
_REFUSED = ops_with(Trait.LIBRARY) | {
    "Scatter",
    "ScatterAdd",
    "ScatterBlocks",
    "ScatterEach",
    "SelectAndScatter",
    "SelectRarely",
}
_SOLVERS = ops_with(Trait.BACKWARD_STABLE)
_ACCEPTED_OPAQUE = {
    WHILE,
    *(f"stablehlo.{name}" for name in ["dynamic_slice", "dynamic_update_slice", "gather", "reduce"]),
}


def _fitting_scopes(graph: Graph, ignored: Collection[str] = ()) -> set[int]:
    scopes, weights, unfit = graph.node_scopes(), graph.scope_weights(), set[int]()
    for node, scope in zip(graph.nodes, scopes, strict=True):
        while scope > 0 and scope not in unfit and not _fits(graph, node, ignored):
            unfit.add(scope)
            scope = graph.scopes[scope].parent
    loops = [[scope for scope, _ in node.attrs[1].regions] for node in graph.nodes if is_plain_loop(graph, node)]
    return {scope for own in loops if unfit.isdisjoint(own) and weights[own[1]] >= _FEWEST_RUNS for scope in own}


def calls_in_the_way(graph: Graph) -> set[int]:
    """The factorizations and solves that alone keep a loop from being one kernel."""
    fitting, placed = _fitting_scopes(graph, _SOLVERS), enumerate(zip(graph.nodes, graph.node_scopes(), strict=True))
    return {index for index, (node, scope) in placed if node.op in _SOLVERS and scope in fitting}


def with_loops_as_kernels(graph: Graph) -> Graph | None:
    chosen = _fitting_scopes(graph)
    inside, marked = set[int](), list(graph.scopes)
    for number, own in enumerate(graph.scopes):
        if own.parent in inside or number in chosen:
            inside.add(number)
            marked[number] = own._replace(is_one_kernel=own.parent not in inside)
    return replace(graph, scopes=tuple(marked)) if chosen else None


def _fits(graph: Graph, node: Node, ignored: Collection[str]) -> bool:
    operands = [graph.nodes[arg].type for arg in node.args]
    if node.op == OPAQUE:
        return node.attrs[1].name in _ACCEPTED_OPAQUE or node.attrs[1].name.startswith("chlo.")
    if node.op == "DotGeneral":
        return (
            node.type.size * as_matrices(node.attrs[0], operands[0].shape, operands[1].shape).depth <= _LARGEST_PRODUCT
        )
    if node.op in STRUCTURAL:
        return True
    looped = operands[1] if node.op.startswith("DynamicUpdate") else operands[0] if node.op == "Reduce" else node.type
    return (node.op not in _REFUSED or node.op in ignored) and looped.size <= _LARGEST_VALUE
