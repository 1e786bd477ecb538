"""The last steps before a graph is written: what keeps XLA from spoiling it."""

from egraph_xla.costs.summation_error import asks_for_precision
from egraph_xla.ir.graph import Graph
from egraph_xla.lowering.simplifier_barriers import insert_barriers
from egraph_xla.lowering.workarounds import with_plain_vector_products


def legalize(found: Graph, source: Graph, numerics: str, target: str) -> Graph:
    if target == "cpu" and not asks_for_precision(source):
        found = with_plain_vector_products(found)
    return found if numerics == "fast" else insert_barriers(found, source, numerics == "exact")
