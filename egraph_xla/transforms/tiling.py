"""Runs a reduction over all pairs a block of rows at a time, in the cache, with memory linear in the points."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.graph import FLOATING, STRUCTURAL, Graph
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.batching import FIRST, Unbatched
from egraph_xla.transforms.batching import Batcher, unbatch
from egraph_xla.transforms.components import Components
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import INDEX, Loop
from egraph_xla.transforms.sites import Sites
from egraph_xla.transforms.transform import RARELY_LOSES, Context, Transform
from egraph_xla.transforms.union_find import UnionFind

_LARGE = 2 << 20  # bytes of a value that does not stay in the cache
_LEAST_GROWTH = 16  # of a region's largest value over all that it reads and gives
_BLOCK_BYTES, _FEWEST_ROWS, _FEWEST_BLOCKS = 2 << 20, 16, 4
_MOST_SUMMED = 256  # blocks, which are added in one chain
_STORING = ops_with(Trait.LIBRARY) | {"Materialize"}


class _Region(NamedTuple):
    unbatched: dict[int, Unbatched]  # in order
    outputs: dict[int, int]  # the axis of each that is cut; for a sum over that axis, `~axis` of its first operand
    length: int
    rows: int


def _reduced_in_blocks(graph: Graph, context: Context) -> Graph | None:
    """Without a race, a region is left that XLA may run as one fusion, on all threads and with no memory."""

    def is_wanted(current: Graph, region: _Region) -> bool:
        read = (
            arg
            for index in region.unbatched
            if current.nodes[index].op in _STORING
            for arg in current.nodes[index].args
        )
        return context.is_raced or any(current.nodes[arg].type.nbytes >= _LARGE for arg in read)

    return _tiled(graph, context.sites, is_wanted, sums=False)


def _summed_in_blocks(graph: Graph, context: Context) -> Graph | None:
    """Also where a result sums over the rows, as a total energy or the gradient of a shared weight does."""
    if context.numerics == "exact":
        return None
    return _tiled(graph, context.sites, lambda _, region: min(region.outputs.values()) < 0, sums=True)


# Rules that were refused for memory have room in a block.
PAIRS_IN_BLOCKS = Transform(
    "reduce-pairs-in-blocks",
    "Run a reduction over all pairs a block of rows at a time.",
    _reduced_in_blocks,
    RARELY_LOSES,
    makes_room_for_rules=True,
)
SUM_IN_BLOCKS = Transform(
    "sum-in-blocks",
    "Sum over many rows a block at a time, with all that leads up to the sum.",
    _summed_in_blocks,
    makes_room_for_rules=True,
    starts_as_written=True,
)


def _tiled(graph: Graph, sites: Sites, is_wanted: Callable[[Graph, _Region], bool], sums: bool) -> Graph | None:
    def is_taken(region: _Region) -> bool:
        return is_wanted(current, region) and sites.admit(current.nodes[max(region.outputs)].origin)

    current = graph
    while region := next(filter(is_taken, _regions(current, sums)), None):
        current = _with_loop(current, region)
    return None if current is graph else current


def _regions(graph: Graph, sums: bool) -> Iterator[_Region]:
    nodes, scopes, roots, together = graph.nodes, graph.node_scopes(), set(graph.roots), UnionFind[int]()
    if any(scope.partitioned for scope in graph.scopes):
        return
    # A race judges sums, so smaller regions may try. They also hold many more values at once.
    least, growth = (_LARGE // 4, _LEAST_GROWTH / 8) if sums else (_LARGE, _LEAST_GROWTH)
    large = {index for index, node in enumerate(nodes) if node.type.nbytes >= least and node.op not in STRUCTURAL}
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
        places = {scopes[index] for index in outputs}
        places |= {scopes[index] for index in members if nodes[index].op != "BroadcastInDim"} - {FLOATING}
        if largest >= growth * interface and len(places) == 1 and FLOATING not in places:
            yield from _cuts(graph, members, sorted(outputs, reverse=True), largest, sums)


def _with_all_between(graph: Graph, nodes: set[int]) -> set[int]:
    span, after, before = range(min(nodes), max(nodes) + 1), set(nodes), set(nodes)
    for index in span:
        after.update([index] if not after.isdisjoint(graph.nodes[index].args) else ())
    for index in reversed(span):
        before.update(graph.nodes[index].args if index in before else ())
    return after & before


def _cuts(graph: Graph, members: set[int], outputs: list[int], largest: int, sums: bool) -> Iterator[_Region]:
    """The ways to cut a region along one axis that all its values have."""
    for first, length in _lengths(graph, outputs[0], sums).items():
        rows = max(_FEWEST_ROWS, 1 << ((_BLOCK_BYTES >> sums) * length // largest).bit_length() >> 1)
        fits = length >= _FEWEST_BLOCKS * rows and not (sums and length > _MOST_SUMMED * rows)
        axes = _axes_from(graph, members, {outputs[0]: first}) if fits else None
        for output in outputs[1:]:
            if axes and output not in axes:
                alike = (at for at, size in _lengths(graph, output, sums).items() if size == length)
                axes = next(filter(None, (_axes_from(graph, members, axes | {output: at}) for at in alike)), None)
        if axes:
            unbatched = {index: own for index in sorted(members) if (own := _unbatch(graph, index, axes[index]))}
            yield _Region(unbatched, {output: axes[output] for output in outputs}, length, rows)


def _lengths(graph: Graph, index: int, sums: bool) -> dict[int, int]:
    node = graph.nodes[index]
    summed = {~axis: size for axis, size in enumerate(graph.nodes[node.args[0]].type.shape)} if sums else {}
    return dict(enumerate(node.type.shape)) | summed


def _unbatch(graph: Graph, index: int, axis: int) -> Unbatched | None:
    node = graph.nodes[index]
    if axis >= 0:
        return unbatch(node, [graph.nodes[arg].type for arg in node.args], axis)
    # A narrower type is summed in f32, which a carry would not keep.
    if node.op not in ("Reduce", "DotGeneral") or DTYPES[node.type.dtype].bits < 32:
        return None
    if node.op == "Reduce":
        return Unbatched((~axis,), node.attrs) if node.attrs[0] == "Add" and ~axis in node.attrs[1] else None
    left, right, result = einsum.parse(node.attrs[0])
    return None if left[~axis] in result else Unbatched((~axis, right.index(left[~axis])), node.attrs)


def _axes_from(graph: Graph, members: set[int], known: dict[int, int]) -> dict[int, int] | None:
    axes = dict(known)
    for index in sorted(members, reverse=True):
        if index in axes:
            if not (found := _unbatch(graph, index, axes[index])):
                return None
            for arg, axis in zip(graph.nodes[index].args, found.axes, strict=True):
                if arg in members and (axis is None or axes.setdefault(arg, axis) != axis):
                    return None
    return axes


def _with_loop(graph: Graph, region: _Region) -> Graph:
    editor, moved, nodes = Editor(graph.scopes), dict[int, int](), graph.nodes
    later = set(region.unbatched)
    for index, node in enumerate(nodes):
        if index not in later and later.isdisjoint(node.args):
            moved[index] = editor.add(node._replace(args=tuple(moved[arg] for arg in node.args)))
        else:
            later.add(index)
    scopes = graph.node_scopes()
    moved |= _blocks(editor, graph, region, moved, max(scopes[index] for index in region.unbatched))
    for index in sorted(later - region.unbatched.keys()):
        moved[index] = editor.add(nodes[index]._replace(args=tuple(moved[arg] for arg in nodes[index].args)))
    return editor.finished(graph, moved)


def _blocks(editor: Editor, graph: Graph, region: _Region, moved: dict[int, int], outer: int) -> dict[int, int]:
    """The last block overlaps the one before it, since a dynamic slice is clamped."""
    unbatched, outputs, length, rows = region
    editor.origin = graph.nodes[max(outputs)].origin
    loop = Loop.counted(editor, outer, -(-length // rows), editor.splat(0, INDEX), rows, length)
    row, batcher, blocks = loop.carry(0), Batcher(editor, rows, FIRST), dict[int, int]()
    components = Components(editor, lambda index: editor.type_of(index).size >= rows * _FEWEST_ROWS**2)

    def operand(arg: int, axis: int | None) -> int:
        if axis is None or arg in blocks:
            return moved[arg] if axis is None else blocks[arg]
        whole = editor.nodes[moved[arg]]
        if whole.op == "Constant" and whole.attrs[0].is_splat:
            return batcher.spread(editor.index(moved[arg], axis, 0))
        if whole.op == "Iota":  # sliced, it would be stored whole
            dtype, shape, counted = whole.attrs
            line = editor.make("Iota", [], dtype, (shape[counted],), 0)
            line = editor.make("DynamicSlice", [line, row], 0, rows) if counted == axis else line
            place = 0 if counted == axis else counted + (counted < axis)
            return editor.broadcast(line, [place], (rows, *shape[:axis], *shape[axis + 1 :]))
        return editor.move_axis(editor.make("DynamicSlice", [moved[arg], row], axis, rows), axis, FIRST)

    def counted_once(block: int, axis: int) -> int:
        """With its axis back in place, and zeros for the rows that the block before it had."""
        if length % rows:
            type, places = editor.type_of(block), editor.make("Iota", [], "s32", (rows,), 0)
            overlap = editor.make("Add", [row, editor.splat(rows - length, INDEX)])
            is_new = editor.make("Compare", [places, editor.broadcast(overlap, [], (rows,))], "GE")
            block = editor.make("Select", [editor.broadcast(is_new, [0], type.shape), block, editor.splat(0, type)])
        return editor.move_axis(block, FIRST, axis)

    for index, (axes, attrs) in unbatched.items():
        node = graph.nodes[index]
        editor.origin = node.origin
        args = list(map(operand, node.args, axes))
        if outputs.get(index, 0) < 0:
            block = editor.make(node.op, [counted_once(a, at or 0) for a, at in zip(args, axes, strict=True)], *attrs)
        else:
            block = batcher.make(node.op, args, [a is not None for a in axes], attrs)
        blocks[index] = components.of_reduction(block)
    for index, axis in outputs.items():
        type = graph.nodes[index].type
        if axis < 0:
            loop = loop.with_carry(editor.splat(0, type), partial(_added, editor, blocks[index]))
        else:
            loop = loop.with_stack(type, editor.move_axis(blocks[index], FIRST, axis), row, axis)
    results = loop.closed(range(1, len(loop.starts))).results
    return {index: results[at] for at, index in enumerate(outputs, 1)}


def _added(editor: Editor, block: int, total: int) -> int:
    return editor.make("Add", [total, block])
