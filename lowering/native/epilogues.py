"""Finishes the results of a product while they are still in its registers, as with a bias or a running sum."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence

from egraph_xla.ir.graph import Graph, Node
from egraph_xla.ir.types import Shape, TensorType
from egraph_xla.lowering.native.builder import Builder
from egraph_xla.lowering.native.indices import At
from egraph_xla.lowering.native.lanes import Value
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.kernels import cheap_ops
from egraph_xla.ops.movement import merges_axes, place_before_reshape

_PRODUCTS = ("DotGeneral", "Convolution")
_CHEAP = cheap_ops()
_FREE = ops_with(Trait.VIEW) - ops_with(Trait.BRANCHING) | {"Constant", "DynamicSlice"}
_MOST_OPS = 6  # they are written out for each register of a tile
_FEWEST_RESULTS = 4096  # fewer stay in the first cache


def products_by_reader(graph: Graph, is_stored: Sequence[bool], scopes: Sequence[int]) -> dict[int, int]:
    """The stored nodes that a few cheap ops give from a product that nothing else reads, each with that product."""
    nodes, users, found = graph.nodes, defaultdict[int, set[int]](set), dict[int, int]()
    for index, node in enumerate(nodes):
        for arg in node.args:
            users[arg].add(index)
    for root in graph.roots:
        users[root].clear()

    def reader_of(index: int) -> int | None:
        if len(users[index]) != 1 or scopes[user := min(users[index])] != scopes[index]:
            return None
        if not _keeps_places(nodes[index], nodes[user]):
            return None
        return user if is_stored[user] else reader_of(user)

    def ops_of(index: int) -> float:
        node = nodes[index]
        own = 1 if node.op in _CHEAP else 0 if node.op in _FREE else _MOST_OPS + 1
        return own + sum(ops_of(arg) for arg in set(node.args) if not is_stored[arg])

    for index, node in enumerate(nodes):
        reader = reader_of(index) if node.op in _PRODUCTS and node.type.size >= _FEWEST_RESULTS else None
        if reader is not None and nodes[reader].op != "Reshape" and ops_of(reader) <= _MOST_OPS:
            found[reader] = index
    return found


def _keeps_places(x: Node, user: Node) -> bool:
    """A reshape may only join axes, as after a product in panels."""
    return user.op in _CHEAP or (user.op == "Reshape" and not merges_axes(user.type.shape, x.type.shape))


class Epilogue:
    """In place of a product's result. An element that is written to it can be read only until the next is."""

    def __init__(self, builder: Builder, type: TensorType, shape: Shape, finish: Callable[[At], None]) -> None:
        """`finish` is called for each element, with its place in `shape`."""
        self._builder, self._final_shape, self._finish = builder, shape, finish
        self.dtype, self.shape = type.dtype, type.shape

    def __getitem__(self, at: At) -> Value:
        return self._value

    def __setitem__(self, at: At, value: Value) -> None:
        self._value, trial = value, self._builder.trial
        with trial.once_for_a_result() if trial else contextlib.nullcontext():
            self._finish(place_before_reshape(at, self._final_shape, self.shape))
