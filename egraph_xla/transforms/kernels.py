"""Picks the loops of tiny kernels that XLA may be able to compile as one kernel each."""

from collections.abc import Collection

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.graph import OPAQUE, STRUCTURAL, WHILE, Graph, Node
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.blocks import Blocks
from egraph_xla.ops.dots import Matrices, as_matrices
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import is_plain_loop
from egraph_xla.transforms.transform import Context, Transform
from egraph_xla.transforms.written_out import dot_written_out

# Such a kernel runs on one thread, and without XLA's libraries.
_LARGEST_VALUE, _LARGEST_PRODUCT = 2048, 8192  # elements, and multiplications
_FEWEST_RUNS = 8  # which is what a loop of unknown length is taken to have
_DEEPEST_WRITTEN_OUT = 32  # terms of a product
_REFUSED = ops_with(Trait.LIBRARY) | {"SelectAndScatter", "SelectRarely"}
_SCATTERS = ("Scatter", "ScatterAdd", "ScatterBlocks", "ScatterEach")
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


def _calls_in_the_way(graph: Graph) -> set[int]:
    """The factorizations and solves that alone keep a loop from being one kernel."""
    fitting, placed = _fitting_scopes(graph, _SOLVERS), enumerate(zip(graph.nodes, graph.node_scopes(), strict=True))
    return {index for index, (node, scope) in placed if node.op in _SOLVERS and scope in fitting}


def _with_loops_as_kernels(graph: Graph, context: Context) -> Graph | None:
    fitting = _fitting_scopes(graph)
    loops = [node for node in graph.nodes if is_plain_loop(graph, node) and node.attrs[1].regions[0][0] in fitting]
    chosen = {scope for node in loops if context.sites.admit(node.origin) for scope, _ in node.attrs[1].regions}
    inside, marked = set[int](), list(graph.scopes)
    for number, own in enumerate(graph.scopes):
        if own.parent in inside or number in chosen:
            inside.add(number)
            marked[number] = own._replace(is_one_kernel=own.parent not in inside)
    if not chosen:
        return None
    editor, moved = Editor(marked), list[int]()
    for node, scope in zip(graph.nodes, graph.node_scopes(), strict=True):
        moved.append(editor.copy(node, [moved[arg] for arg in node.args]))
        if scope in inside and node.op == "DotGeneral" and _is_for_the_library(_product(graph, node)):
            editor.origin = node.origin
            moved[-1] = dot_written_out(editor, editor.nodes[moved[-1]])
    return editor.finished(graph, moved)


# One small matrix is solved faster inline only if its loop then becomes one kernel.
ONE_KERNEL = Transform(
    "loop-as-one-kernel",
    "Have XLA compile a loop of tiny kernels as one.",
    _with_loops_as_kernels,
    obstacles=_calls_in_the_way,
    obstacle_prices=(("solver_launch", 1e6),),
)


def _product(graph: Graph, dot: Node) -> Matrices:
    return as_matrices(dot.attrs[0], *(graph.nodes[arg].type.shape for arg in dot.args))


def _is_for_the_library(product: Matrices) -> bool:
    return min(product.rows, product.depth, product.columns) > 1


def _is_at_one_place(graph: Graph, scatter: Node) -> bool:
    """XLA makes such a scatter an update of a slice."""
    coordinates = len(Blocks(*scatter.attrs[0]).indexed) if scatter.op == "ScatterBlocks" else 1
    return graph.nodes[scatter.args[1]].type.size == coordinates


def _fits(graph: Graph, node: Node, ignored: Collection[str]) -> bool:
    operands = [graph.nodes[arg].type for arg in node.args]
    if node.op == OPAQUE:
        return node.attrs[1].name in _ACCEPTED_OPAQUE or node.attrs[1].name.startswith("chlo.")
    if node.op == "DotGeneral":
        product = _product(graph, node)
        can_be_written_out = product.depth <= _DEEPEST_WRITTEN_OUT and DTYPES[node.type.dtype].bits >= 32
        is_inline = can_be_written_out or not _is_for_the_library(product)
        return is_inline and node.type.size * product.depth <= _LARGEST_PRODUCT
    if node.op in _SCATTERS:
        return _is_at_one_place(graph, node) and operands[2].size <= _LARGEST_VALUE
    if node.op in STRUCTURAL:
        return True
    looped = operands[1] if node.op.startswith("DynamicUpdate") else operands[0] if node.op == "Reduce" else node.type
    return (node.op not in _REFUSED or node.op in ignored) and looped.size <= _LARGEST_VALUE
