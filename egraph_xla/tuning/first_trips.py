"""A program whose long loops stop early, for timing in place of one that runs for too long."""

import math
from dataclasses import replace

from egraph_xla.ir.graph import OPAQUE, ROOT, WHILE, Graph, Node
from egraph_xla.ir.types import Literal
from egraph_xla.tuning import policy


def with_first_trips(graph: Graph, share: float) -> Graph | None:
    """Its outermost counted loops make about that share of their trips. None if none of them gets shorter."""
    nodes, scopes, limits = list(graph.nodes), list(graph.scopes), dict[int, Node]()
    for loop in (node for node in nodes if node.op == OPAQUE and node.attrs[1].name == WHILE):
        (test, _), (body, _) = loop.attrs[1].regions
        fewer = max(policy.FEWEST_TRIPS, math.ceil(share * scopes[body].trips))
        if loop.attrs[0] == ROOT and not scopes[body].depends_on_data and fewer < scopes[body].trips:
            compare = loop.args[loop.attrs[1].operands]
            counter, limit = (nodes[arg] for arg in nodes[compare].args)
            start, end = nodes[loop.args[counter.attrs[1]]].attrs[0].first, limit.attrs[0].first
            earlier = start + math.ceil((end - start) * fewer / scopes[body].trips)
            limits[compare] = Node("Constant", (), (Literal.splat(earlier, limit.type),), limit.type)
            for own in (test, body):
                scopes[own] = scopes[own]._replace(trips=float(fewer))
    if not limits:
        return None
    # The new limits come first, since a node must follow its operands.
    shift, places = len(limits), {compare: at for at, compare in enumerate(limits)}
    moved = [node._replace(args=tuple(arg + shift for arg in node.args)) for node in nodes]
    for compare, at in places.items():
        moved[compare] = moved[compare]._replace(args=(moved[compare].args[0], at))
    results, effects = (tuple(root + shift for root in roots) for roots in (graph.results, graph.effects))
    return replace(graph, nodes=(*limits.values(), *moved), results=results, scopes=tuple(scopes), effects=effects)
