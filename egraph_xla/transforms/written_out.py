"""Small products and reductions as elementwise arithmetic on slices."""

import functools
import math

from egraph_xla.ir import einsum
from egraph_xla.ir.graph import Node
from egraph_xla.ops.dots import label_sizes
from egraph_xla.transforms.editor import Editor


def dot_written_out(editor: Editor, dot: Node) -> int:
    *own, result = einsum.parse(dot.attrs[0])
    summed = einsum.without(own[0], result)
    sizes = label_sizes(dot.attrs[0], *(editor.type_of(arg).shape for arg in dot.args))
    depth, factors = math.prod(sizes[label] for label in summed), []
    for arg, labels in zip(dot.args, own, strict=True):
        kept = einsum.among(result, labels)
        ordered = editor.make("Transpose", [arg], einsum.positions((*summed, *kept), labels))
        factors.append(
            (editor.reshape(ordered, (depth, *(sizes[label] for label in kept))), einsum.positions(kept, result))
        )
    rows = [
        [editor.broadcast(editor.index(x, 0, at), axes, dot.type.shape) for x, axes in factors] for at in range(depth)
    ]
    return _stored_total(editor, "Add", [editor.make("Multiply", pair) for pair in rows])


def reduction_written_out(editor: Editor, reduction: Node) -> int:
    (x,), (combiner, over), shape = reduction.args, reduction.attrs, reduction.type.shape
    ordered = editor.make("Transpose", [x], (*over, *einsum.without(range(editor.type_of(x).rank), over)))
    rows = editor.reshape(ordered, (count := editor.type_of(x).size // reduction.type.size, *shape))
    return _stored_total(editor, combiner, [editor.index(rows, 0, at) for at in range(count)])


def _stored_total(editor: Editor, combiner: str, terms: list[int]) -> int:
    return editor.make("Materialize", [functools.reduce(lambda a, b: editor.make(combiner, [a, b]), terms)])
