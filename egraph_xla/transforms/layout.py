"""Moves a batch axis last through a whole region, loops included.

XLA vectorises along the last axis. With the batch there, small vectors and matrices become arithmetic across it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

from egraph_xla.costs import regions
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.graph import CAPTURE, PARAMETER, RESULT, STRUCTURAL, WRITTEN_ANEW, Graph, Node
from egraph_xla.ir.types import Shape, TensorType
from egraph_xla.ops import OPS, Trait
from egraph_xla.ops.batching import LAST, Unbatched
from egraph_xla.ops.dots import as_matrices
from egraph_xla.ops.work import VECTOR
from egraph_xla.transforms.batching import Batcher, unbatch
from egraph_xla.transforms.cuts import STAYS, Cut
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import is_plain_loop
from egraph_xla.transforms.transform import Context, Transform
from egraph_xla.transforms.union_find import UnionFind
from egraph_xla.transforms.written_out import dot_written_out, reduction_written_out

_DEEPEST_PRODUCT, _LARGEST_PRODUCT = 16, 1024  # terms of a sum, and products in all, of a dot that is written out
_LEAST_SAVING = 2e4  # nanoseconds


def _with_batch_last(graph: Graph, context: Context) -> Graph | None:
    plan = _Plan(graph)
    moved, saving = plan.cut().solve()
    if saving <= _LEAST_SAVING:
        return None
    moving = (index for index in plan.axes if plan.carries.get(index, index) in moved)
    # A carry goes with its loop.
    owners = {index: plan.carries[index][0] if index in plan.carries else index for index in moving}
    return _rebuilt(graph, plan, {at for at, owner in owners.items() if context.sites.admit(graph.nodes[owner].origin)})


BATCH_LAST = Transform(
    "batch-axis-last",
    "Move the batch axis last, so that small vectors and matrices are computed across it.",
    _with_batch_last,
    is_for_xla=True,
)


def _has_short_rows(type: TensorType) -> bool:
    return next((size < VECTOR for size in reversed(type.shape) if size > 1), False)


def _is_last(shape: Shape, axis: int) -> bool:
    return math.prod(shape[axis + 1 :]) == 1


class _Plan:
    """Gives each value the one axis that it would have last, and prices the choice."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.nodes
        weights = graph.scope_weights()
        self._runs = [weights[scope] for scope in graph.node_scopes()]
        self._partitioned = any(scope.partitioned for scope in graph.scopes)
        # A carry has one layout at its start, in both regions and as a result. It goes by its loop and its position.
        self.carries: dict[int, tuple[int, int]] = {}
        self.feeds: dict[int, dict[int, Hashable]] = {}  # for a loop, the carry that each of its arguments feeds
        self._find_carries()
        self.unbatched: dict[tuple[int, int], Unbatched] = {}
        self.axes = self._axes()

    def _find_carries(self) -> None:
        loops = {index: node for index, node in enumerate(self._nodes) if is_plain_loop(self._graph, node)}
        owners = {scope: index for index, node in loops.items() for scope, _ in node.attrs[1].regions}
        for index, node in enumerate(self._nodes):
            if node.op == PARAMETER and node.attrs[0] in owners:
                self.carries[index] = owners[node.attrs[0]], node.attrs[1]
            elif node.op == RESULT and node.args[0] in loops:
                self.carries[index] = node.args[0], node.attrs[1]
        for index, node in loops.items():
            count = node.attrs[1].operands
            self.feeds[index] = {at + skip: (index, at) for at in range(count) for skip in (0, count + 1)}

    def _unbatch(self, index: int, axis: int) -> Unbatched | None:
        node = self._nodes[index]
        if node.op == CAPTURE:
            return Unbatched((axis,), node.attrs)
        found = unbatch(node, self._operands(index), axis) if node.op not in ("Gather", "WideDot") else None
        if found and node.op == "DotGeneral" and not _is_small_product(node, self._operands(index), axis):
            return found if None in found.axes else None
        return found

    def _operands(self, index: int) -> list[TensorType]:
        return [self._nodes[arg].type for arg in self._nodes[index].args]

    def _long_axes(self, index: int) -> Iterator[int]:
        type = self._nodes[index].type
        return (axis for axis, size in enumerate(type.shape) if size >= VECTOR and type.size and not type.parts)

    def _axes(self) -> dict[int, int]:
        same = UnionFind[Hashable]()
        for index, node in enumerate(self._nodes):
            for at, carry in self.feeds.get(index, {}).items():
                for axis in self._long_axes(node.args[at]):
                    same.union((carry, axis), (node.args[at], axis))
            for axis in self._long_axes(index):
                if index in self.carries:
                    same.union((self.carries[index], axis), (index, axis))
                elif found := self._unbatch(index, axis):
                    self.unbatched[index, axis] = found
                    pairs = zip(node.args, found.axes, strict=True)
                    same.union((index, axis), *((arg, own) for arg, own in pairs if own is not None))
        gains: dict[Hashable, float] = defaultdict(float)
        for index, axis in self.unbatched:
            gains[same[index, axis]] += self._gain(index, axis)
        axes = {}
        for index in range(len(self._nodes)):
            own = [axis for axis in self._long_axes(index) if index in self.carries or (index, axis) in self.unbatched]
            if own and gains[same[index, best := max(own, key=lambda axis: (gains[same[index, axis]], axis))]] > 0:
                axes[index] = best
        return {} if self._partitioned else axes

    def _gain(self, index: int, axis: int) -> float:
        node = self._nodes[index]
        if node.op == CAPTURE or Trait.ALIAS in OPS[node.op].traits:
            return 0.0
        operands = self._operands(index)
        if node.op == "DotGeneral":
            if not _is_small_product(node, operands, axis) or all(
                own is None or _is_last(x.shape, own)
                for x, own in zip(operands, self.unbatched[index, axis].axes, strict=True)
            ):
                return 0.0
            product = as_matrices(node.attrs[0], operands[0].shape, operands[1].shape)
            work = regions.nanoseconds_lost_on_small_products(node.type.size * product.depth, node.type.shape[axis])
            return self._runs[index] * work
        if node.op == "Reduce" and not _is_short_reduction(node, operands[0]):
            own = self.unbatched[index, axis].axes[0] or 0
            loss = self._runs[index] * regions.LONG_REDUCTION_NANOSECONDS * operands[0].size
            return 0.0 if _is_last(operands[0].shape, own) else -loss
        looped = operands[0] if node.op == "Reduce" else operands[1] if node.op == "DynamicUpdateSlice" else node.type
        each = regions.nanoseconds_lost_on_short_rows(node.op)
        return self._runs[index] * each * looped.size * _has_short_rows(looped)

    def side(self, index: int) -> Hashable:
        return self.carries.get(index, index) if index in self.axes else STAYS

    def cut(self) -> Cut:
        cut = Cut()
        carried: dict[Hashable, int] = {
            self.carries[index]: axis for index, axis in self.axes.items() if index in self.carries
        }
        # For each value, who reads it with which axis last, if they move.
        readers: dict[int, list[tuple[Hashable, int | None]]] = defaultdict(list)
        for index, node in enumerate(self._nodes):
            found = self.unbatched.get((index, self.axes.get(index, -1)))
            if found:
                cut.offer(index, self._gain(index, self.axes[index]))
            for at, arg in enumerate(node.args):
                carry = self.feeds.get(index, {}).get(at)
                reader = (carry, carried.get(carry)) if carry else (index, found.axes[at]) if found else (STAYS, None)
                readers[arg].append(reader if reader[1] is not None else (STAYS, None))
        for root in self._graph.results:
            readers[root].append((STAYS, None))
        for index, own in readers.items():
            node, axis = self._nodes[index], self.axes.get(index)
            for wanted in {wanted for _, wanted in own if wanted is not None}:
                cost = self._transposing(index, wanted)
                cut.charge_if_any_moves(
                    self.side(index) if wanted == axis else STAYS, [r for r, a in own if a == wanted], cost
                )
            if axis is not None:
                cut.charge_if_any_stays(
                    self.side(index), [r if a == axis else STAYS for r, a in own], self._transposing(index, axis)
                )
        return cut

    def _transposing(self, index: int, axis: int) -> float:
        node = self._nodes[index]
        if _is_last(node.type.shape, axis) or node.op in ("Constant", "Iota"):
            return 0.0
        return self._runs[index] * regions.nanoseconds_to_transpose(node.type)


def _is_small_product(node: Node, operands: list[TensorType], axis: int) -> bool:
    product = as_matrices(node.attrs[0], operands[0].shape, operands[1].shape)
    each = node.type.size // node.type.shape[axis] * product.depth
    return 0 < product.depth <= _DEEPEST_PRODUCT and each <= _LARGEST_PRODUCT and DTYPES[node.type.dtype].bits >= 32


def _is_short_reduction(node: Node, x: TensorType) -> bool:
    return 0 < x.size <= _DEEPEST_PRODUCT * node.type.size and (DTYPES[x.dtype].bits >= 32 or x.dtype == "pred")


def _rebuilt(graph: Graph, plan: _Plan, moving: set[int]) -> Graph:
    editor, plain, last = Editor(graph.scopes), list[int](), dict[int, int]()
    carried: dict[Hashable, int] = {plan.carries[index]: plan.axes[index] for index in moving if index in plan.carries}

    def with_last(index: int, axis: int | None) -> int:
        if axis is None:
            return plain[index]
        return last[index] if index in last and plan.axes[index] == axis else editor.move_axis(plain[index], axis, LAST)

    for index, node in enumerate(graph.nodes):
        editor.origin = node.origin
        if index in plan.feeds:
            args = [with_last(arg, carried.get(plan.feeds[index].get(at))) for at, arg in enumerate(node.args)]
            attrs = node.attrs[0], node.attrs[1]._replace(source=WRITTEN_ANEW)
            plain.append(editor.add(node._replace(args=tuple(args), attrs=attrs)))
            continue
        if index not in moving:
            plain.append(editor.copy(node, [plain[arg] for arg in node.args]))
            continue
        axis, shape = plan.axes[index], node.type.shape
        axes, attrs = plan.unbatched.get((index, axis), Unbatched((None,) * len(node.args), node.attrs))
        args = [with_last(arg, own) for arg, own in zip(node.args, axes, strict=True)]
        varies, batcher = [own is not None for own in axes], Batcher(editor, shape[axis], LAST)
        if node.op in STRUCTURAL:
            type = node.type.with_shape((*shape[:axis], *shape[axis + 1 :], shape[axis]))
            last[index] = editor.add(node._replace(args=tuple(args), type=type))
        else:
            last[index] = batcher.make(node.op, args, varies, attrs)
            op = editor.nodes[last[index]].op
            if op == node.op == "DotGeneral" and _is_small_product(
                node, [graph.nodes[arg].type for arg in node.args], axis
            ):
                # XLA would move the batch first again for a dot.
                last[index] = dot_written_out(editor, editor.nodes[last[index]])
            elif op == node.op == "Reduce" and _is_short_reduction(node, graph.nodes[node.args[0]].type):
                last[index] = reduction_written_out(editor, editor.nodes[last[index]])
        plain.append(editor.move_axis(last[index], LAST, axis))
    return editor.finished(graph, plain)
