"""Runs complex arithmetic on real and imaginary parts. XLA keeps the two interleaved, and does not vectorise that."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, real_part
from egraph_xla.ir.graph import Graph, Node
from egraph_xla.ir.types import Literal, TensorType
from egraph_xla.ops import Trait, ops_with
from egraph_xla.restructuring.editor import Editor

# Each part of the result is the same op on that part of the complex operands.
_LINEAR = ops_with(Trait.PICKS) | {"Negate", "Select", "Concatenate", "Pad", "Reduce"}
_PRODUCTS = ("Multiply", "DotGeneral")
_FEWEST_ELEMENTS = 256


class _Parts(NamedTuple):
    """None stands for zeros, which no product is made with."""

    real: int | None
    imaginary: int | None


def _is_complex(type: TensorType) -> bool:
    return type.dtype in DTYPES and DTYPES[type.dtype].kind == "complex"


def by_parts(graph: Graph) -> Graph | None:
    if not any(n.op in _PRODUCTS and _is_complex(n.type) and n.type.size >= _FEWEST_ELEMENTS for n in graph.nodes):
        return None
    splitter = _Splitter(graph)
    for node in graph.nodes:
        splitter.add(node)
    return splitter.editor.finished(graph, splitter.whole)


class _Splitter:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self.editor = graph.nodes, Editor(graph.scopes)
        self.whole: list[int] = []
        self._computed: dict[int, _Parts] = {}

    def add(self, node: Node) -> None:
        editor, self.editor.origin = self.editor, node.origin
        is_from_parts = bool(node.args) and node.args[0] in self._computed
        if _is_complex(node.type) and node.type.size and (parts := self._split(node)):
            self._computed[len(self.whole)] = parts
            found = editor.make("Complex", self._filled(parts, node.type))
        elif is_from_parts and node.op in ("Real", "Imag", "Abs"):
            real, imaginary = self._filled(self._parts(node.args[0]), node.type)
            found = self._size(real, imaginary) if node.op == "Abs" else real if node.op == "Real" else imaginary
        else:
            found = editor.copy(node, [self.whole[arg] for arg in node.args])
        self.whole.append(found)

    def _parts(self, index: int) -> _Parts:
        node = self._nodes[index]
        if index in self._computed:
            return self._computed[index]
        if node.op != "Constant":
            return _Parts(*(self.editor.make(op, [self.whole[index]]) for op in ("Real", "Imag")))
        type, elements = TensorType(real_part(node.type.dtype), node.type.shape), node.attrs[0].elements
        literals = (Literal(type, Literal.of(np.array(own)).data) for own in (elements.real, elements.imag))
        return _Parts(*(self.editor.make("Constant", (), own) if own.elements.any() else None for own in literals))

    def _filled(self, parts: Sequence[int | None], like: TensorType) -> list[int]:
        type = TensorType(real_part(like.dtype), like.shape)
        return [self.editor.splat(0, type) if own is None else own for own in parts]

    def _split(self, node: Node) -> _Parts | None:
        make, first = self.editor.make, self._nodes[node.args[0]].type if node.args else node.type
        if node.op == "Complex":
            return _Parts(*(self.whole[arg] for arg in node.args))
        if node.op == "Convert":
            parts = self._parts(node.args[0]) if _is_complex(first) else (self.whole[node.args[0]], None)
            dtype = real_part(node.type.dtype)
            return _Parts(*(None if own is None else make("Convert", [own], dtype) for own in parts))
        if node.op in ("Add", "Subtract"):
            return _Parts(*(self._sum(node.op, *pair) for pair in zip(*map(self._parts, node.args), strict=True)))
        if node.op in _PRODUCTS:
            (a, b), (c, d) = map(self._parts, node.args)
            ac, bd, ad, bc = (self._product(node, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
            return _Parts(self._sum("Subtract", ac, bd), self._sum("Add", ad, bc))
        if node.op in _LINEAR and "Multiply" not in node.attrs:
            return _Parts(*(self._on_part(node, which) for which in range(2)))
        return None

    def _on_part(self, node: Node, which: int) -> int | None:
        parts = {arg: self._parts(arg)[which] for arg in node.args if _is_complex(self._nodes[arg].type)}
        if set(parts.values()) == {None}:
            return None
        args = [
            self._filled([parts[arg]], self._nodes[arg].type)[0] if arg in parts else self.whole[arg]
            for arg in node.args
        ]
        return self.editor.make(node.op, args, *node.attrs)

    def _sum(self, op: str, x: int | None, y: int | None) -> int | None:
        if x is None or y is None:
            return x if y is None else y if op == "Add" else self.editor.make("Negate", [y])
        return self.editor.make(op, [x, y])

    def _product(self, node: Node, x: int | None, y: int | None) -> int | None:
        return None if x is None or y is None else self.editor.make(node.op, [x, y], *node.attrs)

    def _size(self, real: int, imaginary: int) -> int:
        """Without a square that could overflow."""

        def make(op: str, *args: Any) -> int:
            return self.editor.make(op, [*args[:2]], *args[2:])

        zero, one, infinity = (self.editor.splat(value, self.editor.type_of(real)) for value in (0, 1, math.inf))
        large, small = (make(op, make("Abs", real), make("Abs", imaginary)) for op in ("Maximum", "Minimum"))
        ratio = make("Divide", small, large)
        size = make("Multiply", large, make("Sqrt", make("Add", one, make("Multiply", ratio, ratio))))
        is_end = make("Or", make("Compare", large, zero, "EQ"), make("Compare", large, infinity, "EQ"))
        return self.editor.make("Select", [is_end, large, size])
