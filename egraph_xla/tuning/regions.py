"""A rewrite's old and new values side by side. They can be compared even where a loop around them is chaotic."""

from egraph_xla.ir.graph import CAPTURE, NO_ORIGIN, PARAMETER, ROOT, STRUCTURAL, Graph, GraphBuilder, Node
from egraph_xla.search.patches import Overlay, Patch


def side_by_side(graph: Graph, patch: Patch) -> Graph:
    """Its results are the values that `patch` replaces, and then their replacements.

    All that leads to them in one trip is kept, since a rule may rely on it. What a trip starts with is an argument.
    """
    builder, given = GraphBuilder(), dict[int, int]()
    replaced = [old for old in patch.replaces if not graph.nodes[old].type.parts]

    def values_in(overlay: Overlay) -> list[int]:
        def is_given(number: int) -> bool:
            return (op := overlay.node(number).op) == "ClosedOver" or (op in STRUCTURAL and op != CAPTURE)

        places, roots = dict[int, int](), [overlay.resolve(old) for old in replaced]
        for number in overlay.postorder(roots, lambda number: () if is_given(number) else overlay.operands(number)):
            node = overlay.node(number)
            if is_given(number):
                position = given.setdefault(number, len(given))
                places[number] = builder.add(Node(PARAMETER, (), (ROOT, position), node.type))
            else:
                args = tuple(places[arg] for arg in overlay.operands(number))
                places[number] = (
                    args[0] if node.op == CAPTURE else builder.add(node._replace(args=args, origin=NO_ORIGIN))
                )
        return [places[root] for root in roots]

    results = (*values_in(Overlay(graph, [])), *values_in(Overlay(graph, [patch])))
    return Graph(tuple(builder.nodes), results)
