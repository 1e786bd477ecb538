"""A graph that is being rebuilt."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.ir.graph import NO_ORIGIN, STRUCTURAL, Graph, GraphBuilder, Node, Scope, innermost
from egraph_xla.ir.types import Literal, Number, Shape, TensorType
from egraph_xla.language.terms import Term
from egraph_xla.ops import Trait, evaluate, infer, ops_with

_VIEWS = ops_with(Trait.VIEW)
_LARGEST_FOLDED = 64  # elements


class Editor:
    """Nodes are only ever added. What nothing needs is dropped at the end."""

    def __init__(self, scopes: Sequence[Scope], start: Graph | None = None) -> None:
        self._builder = GraphBuilder(start.nodes if start else ())
        self.nodes = self._builder.nodes
        self.scopes = list(scopes)
        self.scope_of = start.node_scopes() if start else []
        self.origin = NO_ORIGIN  # of the nodes that `make` adds

    def add(self, node: Node) -> int:
        index = self._builder.add(node)
        if index == len(self.scope_of):
            inherited = (self.scope_of[arg] for arg in node.args)
            self.scope_of.append(node.attrs[0] if node.op in STRUCTURAL else innermost(inherited))
        return index

    def type_of(self, index: int) -> TensorType:
        return self.nodes[index].type

    def make(self, op: str, args: Sequence[int], *attrs: Any) -> int:
        """A modelled node, in its simplest form."""
        node = Node(op, tuple(args), attrs, infer(op, tuple(map(self.type_of, args)), attrs), self.origin)
        simpler = self._simpler(node) if args else None
        return self.add(node) if simpler is None else simpler

    def _simpler(self, node: Node) -> int | None:
        op, inner = node.op, self.nodes[node.args[0]]
        if op in _VIEWS and inner.op == "Constant" and inner.attrs[0].is_splat and node.type.size:
            return self.make("Constant", (), Literal(node.type, inner.attrs[0].data))
        operands = [self.nodes[arg] for arg in node.args]
        types = [own.type for own in (node, *operands)]
        is_constant = all(own.op == "Constant" for own in operands) and not node.type.parts
        if is_constant and all(0 < type.size <= _LARGEST_FOLDED and not is_inexact(type.dtype) for type in types):
            return self.make(
                "Constant", (), Literal.of(evaluate(op, [own.attrs[0].array for own in operands], node.attrs))
            )
        if op in ("Transpose", "BroadcastInDim") and (node.attrs[0], node.type) == (
            (*range(node.type.rank),),
            inner.type,
        ):
            return node.args[0]
        if op == inner.op == "Reshape":
            return self.reshape(inner.args[0], node.type.shape)
        if op in ("Reshape", "Slice") and node.type == inner.type:
            return node.args[0]
        if op == inner.op == "Transpose":
            return self.make(op, inner.args, tuple(inner.attrs[0][axis] for axis in node.attrs[0]))
        if op == inner.op == "BroadcastInDim":
            return self.make(op, inner.args, tuple(node.attrs[0][axis] for axis in inner.attrs[0]), node.type.shape)
        if op == "BroadcastInDim":
            kept = [at for at, axis in enumerate(node.attrs[0]) if inner.type.shape[at] == node.type.shape[axis]]
            if len(kept) < inner.type.rank:
                squeezed = self.reshape(node.args[0], (inner.type.shape[at] for at in kept))
                return self.broadcast(squeezed, (node.attrs[0][at] for at in kept), node.type.shape)
        return None

    def build(self, term: Term) -> int:
        """The node of a term, whose leaves have nodes as their ids."""
        return term.fold(lambda leaf: leaf.id, lambda part, args: self.make(part.op, args, *part.attrs))

    def splat(self, value: Number, type: TensorType) -> int:
        return self.make("Constant", (), Literal.splat(value, type))

    def reshape(self, x: int, shape: Iterable[int]) -> int:
        return self.make("Reshape", [x], tuple(shape))

    def broadcast(self, x: int, axes: Iterable[int], shape: Shape) -> int:
        return self.make("BroadcastInDim", [x], tuple(axes), shape)

    def move_axis(self, x: int, axis: int, to: int) -> int:
        shape = self.type_of(x).shape
        order = [at for at in range(len(shape)) if at != axis % len(shape)]
        order.insert(to % len(shape), axis % len(shape))
        longer = [at for at in order if shape[at] != 1]
        if longer == sorted(longer):
            return self.reshape(x, (shape[at] for at in order))
        return self.make("Transpose", [x], tuple(order))

    def index(self, x: int, axis: int, at: int) -> int:
        """`x` at one place of `axis`, which is dropped."""
        shape = self.type_of(x).shape
        starts = tuple(at * (own == axis) for own in range(len(shape)))
        part = self.make("Slice", [x], starts, (*shape[:axis], at + 1, *shape[axis + 1 :]), (1,) * len(shape))
        return self.reshape(part, shape[:axis] + shape[axis + 1 :])

    def cone(self, roots: Iterable[int], is_inside: Callable[[int], bool]) -> list[int]:
        """What `roots` need, as far as it is inside, each after its operands."""
        found, pending = set[int](), list(roots)
        while pending:
            if (index := pending.pop()) not in found and is_inside(index):
                found.add(index)
                pending += self.nodes[index].args
        return sorted(found)

    def substituted(self, nodes: Iterable[int], replacements: Mapping[int, int]) -> dict[int, int]:
        """What each of `nodes`, which are in order, becomes. It also holds the replacements."""
        new = dict(replacements)
        for index in nodes:
            node = self.nodes[index]
            if index not in new:
                new[index] = self.copy(node, [new.get(arg, arg) for arg in node.args])
        return new

    def copy(self, node: Node, args: Sequence[int]) -> int:
        if node.op in STRUCTURAL or tuple(args) == node.args:
            return self.add(node._replace(args=tuple(args)))
        self.origin = node.origin
        return self.make(node.op, args, *node.attrs)

    def finished(self, source: Graph, moved: Mapping[int, int] | Sequence[int]) -> Graph:
        """`moved` says where the roots of `source` are now."""
        results, effects = (tuple(moved[root] for root in roots) for roots in (source.results, source.effects))
        return Graph(tuple(self.nodes), results, tuple(self.scopes), effects).pruned()


def simplified(graph: Graph) -> Graph:
    """With its chains of views merged and its indices folded, which is the form that transforms expect."""
    editor, moved = Editor(graph.scopes), list[int]()
    for node in graph.nodes:
        args, editor.origin = tuple(moved[arg] for arg in node.args), node.origin
        is_modelled = args and node.op not in STRUCTURAL
        moved.append(editor.make(node.op, args, *node.attrs) if is_modelled else editor.add(node._replace(args=args)))
    return editor.finished(graph, moved)
