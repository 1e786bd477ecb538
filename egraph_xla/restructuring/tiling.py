"""Runs a reduction over all pairs a block of rows at a time, in the cache, with memory linear in the points."""

from collections.abc import Iterator
from typing import NamedTuple

from networkx.utils import UnionFind

from egraph_xla.ir.graph import FLOATING, STRUCTURAL, Graph, Scope
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import Trait, ops_with
from egraph_xla.restructuring.batching import FIRST, Batcher, Slab, slab
from egraph_xla.restructuring.components import Components
from egraph_xla.restructuring.editor import Editor
from egraph_xla.restructuring.loops import Loop

_LARGE = 2 << 20  # bytes of a value that does not stay in the cache
_LEAST_GROWTH = 16  # of a region's largest value over all that it reads and gives
_BLOCK_BYTES, _FEWEST_ROWS, _FEWEST_BLOCKS = 2 << 20, 16, 4
_INDEX = TensorType("s32", ())
_STORING = ops_with(Trait.LIBRARY) | {"Materialize"}


class _Region(NamedTuple):
    slabs: dict[int, Slab]  # in order
    outputs: dict[int, int]  # the axis of each that is cut
    length: int
    rows: int


def tiled(graph: Graph, only_stored: bool) -> Graph | None:
    """With `only_stored`, a region that XLA may run as one fusion, on all threads and with no memory, is left."""

    def is_wanted(current: Graph, region: _Region) -> bool:
        read = (
            arg for index in region.slabs if current.nodes[index].op in _STORING for arg in current.nodes[index].args
        )
        return not only_stored or any(current.nodes[arg].type.nbytes >= _LARGE for arg in read)

    current = graph
    while region := next((own for own in _regions(current) if is_wanted(current, own)), None):
        current = _with_loop(current, region)
    return None if current is graph else current


def _regions(graph: Graph) -> Iterator[_Region]:
    nodes, scopes, roots, together = graph.nodes, graph.node_scopes(), set(graph.roots), UnionFind()
    if any(scope.partitioned for scope in graph.scopes):
        return
    large = {index for index, node in enumerate(nodes) if node.type.nbytes >= _LARGE and node.op not in STRUCTURAL}
    large -= {index for index in large if not nodes[index].args}
    users: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        for arg in node.args:
            users[arg].append(index)
            if arg in large:
                together.union(index, arg)
    for own in sorted(together.to_sets(), key=min):
        members = _with_all_between(graph, own)
        outputs = [at for at in members if at in roots or not members.issuperset(users[at])]
        inputs = {
            arg for index in members for arg in nodes[index].args if nodes[arg].args or nodes[arg].op in STRUCTURAL
        }
        interface = sum(nodes[index].type.nbytes for index in {*outputs, *(inputs - members)})
        largest = max(nodes[index].type.nbytes for index in members)
        # Invariant work must not be drawn into the loop that uses it.
        places = {scopes[index] for index in members if index in outputs or nodes[index].op != "BroadcastInDim"}
        if largest >= _LEAST_GROWTH * interface and len(places) == 1 and FLOATING not in places:
            yield from _cuts(graph, members, sorted(outputs, reverse=True), largest)


def _with_all_between(graph: Graph, nodes: set[int]) -> set[int]:
    span, after, before = range(min(nodes), max(nodes) + 1), set(nodes), set(nodes)
    for index in span:
        after.update([index] if not after.isdisjoint(graph.nodes[index].args) else ())
    for index in reversed(span):
        before.update(graph.nodes[index].args if index in before else ())
    return after & before


def _cuts(graph: Graph, members: set[int], outputs: list[int], largest: int) -> Iterator[_Region]:
    """The ways to cut a region along one axis that all its values have."""
    for first, length in enumerate(graph.nodes[outputs[0]].type.shape):
        rows = max(_FEWEST_ROWS, 1 << (_BLOCK_BYTES * length // largest).bit_length() >> 1)
        axes = _axes_from(graph, members, {outputs[0]: first}) if length >= _FEWEST_BLOCKS * rows else None
        for output in outputs[1:]:
            if axes and output not in axes:
                alike = (at for at, size in enumerate(graph.nodes[output].type.shape) if size == length)
                axes = next(filter(None, (_axes_from(graph, members, axes | {output: at}) for at in alike)), None)
        if axes:
            slabs = {index: own for index in sorted(members) if (own := _slab(graph, index, axes[index]))}
            yield _Region(slabs, {output: axes[output] for output in outputs}, length, rows)


def _slab(graph: Graph, index: int, axis: int) -> Slab | None:
    node = graph.nodes[index]
    return slab(node, [graph.nodes[arg].type for arg in node.args], axis)


def _axes_from(graph: Graph, members: set[int], known: dict[int, int]) -> dict[int, int] | None:
    axes = dict(known)
    for index in sorted(members, reverse=True):
        if index in axes:
            if not (found := _slab(graph, index, axes[index])):
                return None
            for arg, axis in zip(graph.nodes[index].args, found.axes, strict=True):
                if arg in members and (axis is None or axes.setdefault(arg, axis) != axis):
                    return None
    return axes


def _with_loop(graph: Graph, region: _Region) -> Graph:
    editor, moved, nodes = Editor(graph.scopes), dict[int, int](), graph.nodes
    later = set(region.slabs)
    for index, node in enumerate(nodes):
        if index not in later and later.isdisjoint(node.args):
            moved[index] = editor.add(node._replace(args=tuple(moved[arg] for arg in node.args)))
        else:
            later.add(index)
    scopes = graph.node_scopes()
    moved |= _blocks(editor, graph, region, moved, max(scopes[index] for index in region.slabs))
    for index in sorted(later - region.slabs.keys()):
        moved[index] = editor.add(nodes[index]._replace(args=tuple(moved[arg] for arg in nodes[index].args)))
    return editor.finished(graph, moved)


def _blocks(editor: Editor, graph: Graph, region: _Region, moved: dict[int, int], outer: int) -> dict[int, int]:
    """The last block overlaps the one before it, since a dynamic slice is clamped."""
    (slabs, outputs, length, rows), test_scope = region, len(editor.scopes)
    editor.scopes += [Scope(outer, False, -(-length // rows))] * 2
    editor.origin = origin = graph.nodes[max(outputs)].origin
    loop = Loop(editor, outer, test_scope, test_scope + 1, (), 0, (), (), frozenset(), origin)
    loop = loop.with_carry(editor.splat(0, _INDEX), lambda row: editor.make("Add", [row, editor.splat(rows, _INDEX)]))
    loop = loop.with_test(editor.make("Compare", [loop.carry(0, test_scope), editor.splat(length, _INDEX)], "LT"))
    row, batcher, blocks = loop.carry(0), Batcher(editor, rows, FIRST), dict[int, int]()
    components = Components(editor, lambda index: editor.type_of(index).size >= rows * _FEWEST_ROWS**2)

    def operand(arg: int, axis: int | None) -> int:
        if axis is None or arg in blocks:
            return moved[arg] if axis is None else blocks[arg]
        whole = editor.nodes[moved[arg]]
        if whole.op == "Constant" and whole.attrs[0].is_splat:
            return batcher.spread(editor.index(moved[arg], axis, 0))
        return editor.move_axis(editor.make("DynamicSlice", [moved[arg], row], axis, rows), axis, FIRST)

    for index, (axes, attrs) in slabs.items():
        node = graph.nodes[index]
        editor.origin = node.origin
        block = batcher.make(node.op, list(map(operand, node.args, axes)), [a is not None for a in axes], attrs)
        blocks[index] = components.of_reduction(block)
    for index, axis in outputs.items():
        block = editor.move_axis(blocks[index], FIRST, axis)
        loop = loop.with_stack(graph.nodes[index].type, block, row, axis)
    results = loop.closed(range(1, len(loop.starts))).results
    return {index: results[at] for at, index in enumerate(outputs, 1)}
