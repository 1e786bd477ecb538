"""Products with a mask, as the selects that XLA makes of them.

Under `jax.jit`, `x * mask` hides a NaN in `x`, and programs rely on that. It does so only while the product stands
beside the mask's conversion, which any rewrite might move. A graph forgets the region in which an op was written, so
a mask from another region than its product is read as stored.
"""

from collections.abc import Sequence

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.ir.graph import Graph, GraphBuilder, Node, behind
from egraph_xla.ops import Trait, ops_with
from egraph_xla.transforms.editor import Editor

_LAYOUTS = ops_with(Trait.LAYOUT) | {"Materialize"}


def conversion_of_mask(nodes: Sequence[Node], index: int) -> int | None:
    source = behind(nodes, index, _LAYOUTS)
    node = nodes[source]
    is_mask = node.op == "Convert" and nodes[node.args[0]].type.dtype == "pred" and is_inexact(node.type.dtype)
    return source if is_mask else None


def stored_mask(builder: GraphBuilder, mask: int) -> int:
    node = builder.nodes[mask]
    if node.op == "Convert":
        return builder.add(Node("Materialize", (mask,), (), node.type, node.origin))
    return builder.add(node._replace(args=(stored_mask(builder, node.args[0]),)))


def with_masks_as_selects(graph: Graph) -> Graph:
    sides = [_side_of_mask(graph.nodes, node) for node in graph.nodes]
    if all(side is None for side in sides):
        return graph
    editor, moved = Editor(graph.scopes), list[int]()
    for node, side in zip(graph.nodes, sides, strict=True):
        args, editor.origin = [moved[arg] for arg in node.args], node.origin
        if side is not None:
            x = args[1 - side]
            args[1 - side] = editor.make("Select", [_pred(editor, args[side]), x, editor.splat(0, editor.type_of(x))])
            if node.op == "Multiply":
                moved.append(args[1 - side])
                continue
        moved.append(editor.add(node._replace(args=tuple(args))))
    return editor.finished(graph, moved)


def masked_products(graph: Graph) -> set[int]:
    """With the nodes from each back to its mask's conversion."""
    nodes, found = graph.nodes, set[int]()
    for index, node in enumerate(nodes):
        if (side := _side_of_mask(nodes, node)) is not None:
            chain = [index, node.args[side]]
            while nodes[chain[-1]].op != "Convert":
                chain.append(nodes[chain[-1]].args[0])
            found.update(chain)
    return found


def _side_of_mask(nodes: Sequence[Node], node: Node) -> int | None:
    # XLA makes a product and a sum of a dot whose operands have the same axes.
    is_product = node.op == "Multiply" or (node.op == "DotGeneral" and len({*einsum.parse(node.attrs[0])[:2]}) == 1)
    sides = (1, 0) if is_product and is_inexact(node.type.dtype) else ()
    return next((side for side in sides if conversion_of_mask(nodes, node.args[side]) is not None), None)


def _pred(editor: Editor, mask: int) -> int:
    node = editor.nodes[mask]
    if node.op == "Convert":
        return node.args[0]
    inner = _pred(editor, node.args[0])
    return inner if node.op == "Materialize" else editor.make(node.op, [inner], *node.attrs)
