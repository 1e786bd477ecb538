"""Products with a mask of zeros and ones. XLA may turn one into a select, which forgets that 0 * NaN is NaN."""

from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.saturation.egraph import EGraph, ENode

_VIEWS = ("Reshape", "Transpose", "BroadcastInDim", "Slice", "Convert")


def new_products_with_masks(egraph: EGraph) -> set[ENode]:
    masks: set[int] = set()
    for node in egraph.nodes:
        if node.op in _VIEWS and (node.args[0] in masks or egraph.terms[node.args[0]].type.dtype == "pred"):
            masks.add(node.eclass)
    return {
        node
        for node in egraph.nodes
        if node.rule and node.op in ("Multiply", "DotGeneral") and is_inexact(node.type.dtype)
        if not masks.isdisjoint(node.args)
    }
