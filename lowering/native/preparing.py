"""A kernel's graph in the form that the schedule expects."""

from collections import Counter
from dataclasses import replace

from egraph_xla.ir.dtypes import integer_range
from egraph_xla.ir.graph import CAPTURE, OPAQUE, RESULT, ROOT, Graph, Node, OpaqueOp, Scope
from egraph_xla.ir.types import UNMODELLED
from egraph_xla.lowering.native import products
from egraph_xla.lowering.native.machine import Processor
from egraph_xla.lowering.native.mapping import with_mapped_loops
from egraph_xla.lowering.native.schedule import is_a_view
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import Loop, Replacement, with_loops_changed
from egraph_xla.transforms.sites import SiteMap, Sites
from egraph_xla.transforms.steps import MOST_TRIPS, Steps


def prepared(graph: Graph, processor: Processor, may_map: bool = True) -> Graph:
    """Every carry is needed, each guard is a branch, and a `Materialize` is a copy for a product."""
    graph = with_mapped_loops(graph, processor) if may_map else graph
    graph = with_loops_changed(graph, Sites(SiteMap(graph)), _without_needless_carries) or graph
    graph = _with_plain_products(graph)
    editor, moved = Editor(graph.scopes), list[int]()
    for node in graph.nodes:
        args = tuple(moved[arg] for arg in node.args)
        if node.op in ("DotGeneral", "Convolution"):
            moved.append(products.laid_out(editor, node._replace(args=args), processor))
        elif node.op == "Kernel":
            stored = tuple(editor.make("Materialize", [arg]) if is_a_view(editor.nodes[arg]) else arg for arg in args)
            attrs = prepared(node.attrs[0], processor, may_map=False), node.attrs[1]
            moved.append(editor.add(node._replace(args=stored, attrs=attrs)))
        elif node.op == "Guarded":
            moved.append(_as_branch(editor, node._replace(args=args)))
        elif node.op == "Part" and (branch := editor.nodes[args[0]]).op == OPAQUE:
            moved.append(editor.add(Node(RESULT, args, (branch.attrs[0], *node.attrs), node.type)))
        else:
            moved.append(editor.add(node._replace(args=args)))
    return editor.finished(graph, moved)


def _with_plain_products(graph: Graph) -> Graph:
    """With no transposes around them, and without the barriers that were meant for XLA."""
    editor, moved = Editor(graph.scopes), list[int]()
    uses = Counter([*graph.roots, *(arg for node in graph.nodes for arg in node.args)])
    for old in graph.nodes:
        node = old._replace(args=tuple(moved[arg] for arg in old.args))
        if node.op == "Transpose" and graph.nodes[old.args[0]].op == "DotGeneral" and uses[old.args[0]] == 1:
            node = products.transposed(editor.nodes[node.args[0]], node)
        elif node.op == "DotGeneral":
            node = products.without_transposes(editor, node)
        moved.append(node.args[0] if node.op == "Materialize" else editor.add(node))
    return editor.finished(graph, moved)


def _without_needless_carries(loop: Loop) -> Replacement:
    """A carry that the loop fills row by row starts as whatever its memory held."""
    editor, starts, trips = loop.editor, list(loop.starts), loop.trips()
    for position in Steps(loop, trips).collected() if trips and trips <= MOST_TRIPS else ():
        op = editor.add(Node(OPAQUE, (), (loop.outer, OpaqueOp("undefined", len(editor.nodes), 0, ())), UNMODELLED))
        starts[position] = editor.add(Node(RESULT, (op,), (loop.outer, 0), editor.type_of(starts[position])))
    loop = replace(loop, starts=tuple(starts))
    return (_with_bounded_counters(loop, trips) if trips else loop).closed(loop.used)


def _with_bounded_counters(loop: Loop, trips: int) -> Loop:
    """One clamp that changes nothing tells LLVM the range, and it then drops the clamp of each index."""
    editor, bounded = loop.editor, {}
    for position in range(len(loop.starts)):
        if counter := loop.counter(position):
            own, ends = loop.carry(position), sorted((counter.start, counter.start + (trips - 1) * counter.step))
            least, most = integer_range(editor.type_of(own).dtype)
            if least <= ends[0] and ends[1] <= most:
                low, high = (editor.splat(end, editor.type_of(own)) for end in ends)
                bounded[own] = editor.make("Minimum", [editor.make("Maximum", [own, low]), high])
    counting = {at: loop.updates[at] for at in range(len(loop.starts)) if loop.carry(at) in bounded}
    loop = loop.substituted(bounded)
    return loop.with_updates(counting.get(at, own) for at, own in enumerate(loop.updates))


def _as_branch(editor: Editor, guarded: Node) -> int:
    (holds, *values), (written,) = guarded.args, guarded.attrs
    outer, count = max(ROOT, *(editor.scope_of[arg] for arg in guarded.args)), len(written.results)
    fast, slow = len(editor.scopes), len(editor.scopes) + 1
    editor.scopes += [Scope(outer, True, 1.0)] * 2
    given = [editor.add(Node(CAPTURE, (own,), (slow,), editor.type_of(own))) for own in values[count:]]
    results = written.run(given, lambda node, args: editor.add(node._replace(args=tuple(args))))
    op = OpaqueOp("stablehlo.if", -1, 1, ((fast, count), (slow, count)))
    return editor.add(Node(OPAQUE, (holds, *values[:count], *results), (outer, op), UNMODELLED))
