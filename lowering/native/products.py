"""Lays out the factors of products and convolutions for the loops that read them."""

import math
from collections.abc import Sequence

from egraph_xla.ir import einsum
from egraph_xla.ir.einsum import Labels
from egraph_xla.ir.graph import ROOT, Node, behind
from egraph_xla.ir.types import TensorType
from egraph_xla.lowering.native import halves
from egraph_xla.lowering.native.machine import Processor
from egraph_xla.ops import OPS
from egraph_xla.ops.dots import label_sizes
from egraph_xla.transforms.editor import Editor

_SHORTEST_ROW = 8  # elements, from which a product runs well in vectors along it
_TO_TRANSPOSE, _TO_PACK = 12, 64  # uses of each element, that repay such a copy
_LONG_VECTOR = 1024  # elements; a shorter one stays in the first cache
_FIRST_CACHE = 32 << 10  # bytes
_PANEL = "panel"  # as a label


def without_transposes(editor: Editor, dot: Node) -> Node:
    """Its spec then tells how its factors lie in memory."""
    (*sides, result), args = einsum.parse(dot.attrs[0]), list(dot.args)
    for at, factor in enumerate(editor.nodes[arg] for arg in dot.args):
        if factor.op == "Transpose":
            order = factor.attrs[0]
            sides[at], args[at] = tuple(sides[at][order.index(axis)] for axis in sorted(order)), factor.args[0]
    return dot._replace(args=tuple(args), attrs=(einsum.spec_of(sides[0], sides[1], result), *dot.attrs[1:]))


def transposed(dot: Node, transpose: Node) -> Node:
    """The product that gives the transpose of its result."""
    left, right, result = einsum.parse(dot.attrs[0])
    spec = einsum.spec_of(left, right, (result[axis] for axis in transpose.attrs[0]))
    return dot._replace(attrs=(spec, *dot.attrs[1:]), type=transpose.type)


def laid_out(editor: Editor, node: Node, processor: Processor) -> int:
    types = [editor.type_of(arg) for arg in node.args]
    uses = OPS[node.op].flops(node.type, *types, *node.attrs) / 2 / max(1, *(own.size for own in types))
    if node.type.dtype in halves.TYPES and uses > 1:
        args = tuple(editor.make("Convert", [arg], "f32") for arg in node.args)  # once, and not for each use
        wide = node._replace(args=args, type=TensorType("f32", node.type.shape))
        return editor.make("Convert", [laid_out(editor, wide, processor)], node.type.dtype)
    if node.op == "Convolution":
        return _convolution(editor, node)
    left, right, result = einsum.parse(node.attrs[0])
    is_inner = left == right and result == einsum.among(left, result) and node.type.dtype not in halves.TYPES
    return _as_a_sum(editor, node) if is_inner and types[0].size >= _LONG_VECTOR else _product(editor, node, processor)


def _as_a_sum(editor: Editor, dot: Node) -> int:
    """It uses each element once, so it is best taken in the pass that computes them, and in their shape."""
    left, _, result = einsum.parse(dot.attrs[0])
    if result:
        axes = einsum.positions(einsum.without(left, result), left)
        return editor.make("Reduce", [editor.make("Multiply", dot.args)], "Add", axes)
    shape = editor.type_of(behind(editor.nodes, dot.args[0], ("Reshape",))).shape
    terms = editor.make("Multiply", [editor.reshape(own, shape) for own in dot.args])
    return editor.make("Reduce", [terms], "Add", tuple(range(len(shape))))


def _product(editor: Editor, dot: Node, processor: Processor) -> int:
    """Vectors run along the result's rows if those are long, and else along the sum."""
    (*sides, result), args = einsum.parse(dot.attrs[0]), list(dot.args)
    sizes = label_sizes(dot.attrs[0], *(editor.type_of(arg).shape for arg in args))
    long = [label for label in (*result[-1:], *einsum.without(sides[0], result)[-1:]) if sizes[label] >= _SHORTEST_ROW]
    if not (long and all(sizes.values())):
        return editor.add(dot)
    labels: list[tuple[str, ...]] = [*sides, result]
    for at, own in enumerate(sides):
        uses = math.prod(sizes[label] for label in einsum.without(result, own)) * _trips(editor, args[at], dot.args)
        free = einsum.without(own, sides[1 - at])
        along = long[0] if long[0] in own else own[-1] if own[-1:] and own[-1] in free else None
        width = along in free and _panel_width(editor, args[at], sizes[along], processor)
        if along and width and uses >= _TO_PACK:
            args[at], labels[at] = _in_panels(editor, args[at], own, along, width, result)
            labels[2] = _with_panels(labels[2], along)
        elif long[0] in own[:-1] and uses >= _TO_TRANSPOSE:
            labels[at] = (*einsum.without(own, long[:1]), long[0])
            args[at] = _copied(editor, args[at], own, labels[at])
    return editor.reshape(editor.make(dot.op, args, einsum.spec_of(*labels), *dot.attrs[1:]), dot.type.shape)


def _convolution(editor: Editor, convolution: Node) -> int:
    """Vectors run along the features of the result, so the kernel has those last."""
    (x, w), (layout, *rest) = convolution.args, convolution.attrs
    inputs, own, result = einsum.parse(layout)
    outputs = editor.type_of(w).shape[own.index("o")]
    if own[-1] == "o" or outputs < _SHORTEST_ROW or convolution.type.size < _TO_TRANSPOSE * outputs:
        return editor.add(convolution)
    order = (*einsum.without(own, "o"), "o")
    layout = "{},{}->{}".format(*map("".join, (inputs, order, result)))
    return editor.make(convolution.op, [x, _copied(editor, w, own, order)], layout, *rest)


def _trips(editor: Editor, factor: int, factors: Sequence[int]) -> float:
    """Of the loops that hold the product, but not this factor."""
    scope, trips = max(editor.scope_of[own] for own in factors), 1.0
    while scope > max(ROOT, editor.scope_of[factor]):
        scope, trips = editor.scopes[scope].parent, trips * editor.scopes[scope].trips
    return trips


def _panel_width(editor: Editor, factor: int, columns: int, processor: Processor) -> int:
    """That of a tile. A loop down a long row's columns would meet few sets of the cache, and many pages."""
    type = editor.type_of(factor)
    lanes = processor.vector_bytes * type.size // type.nbytes
    widths = (lanes * vectors for vectors in (processor.registers // 8, 3, 2) if not columns % (lanes * vectors))
    width = next(widths, 0)
    return width if type.nbytes > _FIRST_CACHE and columns > 4 * width else 0


def _with_panels(labels: Labels, along: str) -> Labels:
    at = labels.index(along)
    return (*labels[:at], _PANEL + along, *labels[at:])


def _in_panels(
    editor: Editor, factor: int, labels: Labels, along: str, width: int, result: Labels
) -> tuple[int, Labels]:
    """Each panel has `width` places of the label `along`, and all terms of their sums follow each other."""
    shape, at, split = editor.type_of(factor).shape, labels.index(along), _with_panels(labels, along)
    order = (
        *einsum.among(einsum.without(labels, [along]), result),
        _PANEL + along,
        *einsum.without(labels, result),
        along,
    )
    panels = editor.reshape(factor, (*shape[:at], shape[at] // width, width, *shape[at + 1 :]))
    return _copied(editor, panels, split, order), order


def _copied(editor: Editor, x: int, labels: Labels, order: Labels) -> int:
    return editor.make("Materialize", [editor.make("Transpose", [x], einsum.positions(order, labels))])
