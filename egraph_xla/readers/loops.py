"""How often a while loop runs."""

import math
from collections.abc import Sequence

from egraph_xla.ir.dtypes import integer_range, is_integer
from egraph_xla.ir.graph import PARAMETER, Node


def count_trips(
    nodes: Sequence[Node], starts: Sequence[int], scopes: Sequence[int], condition: Sequence[int], body: Sequence[int]
) -> int | None:
    """The count for a counter that steps from a constant to a constant. `scopes` are those of the two regions."""

    def constant(index: int) -> int | None:
        node = nodes[index]
        return node.attrs[0].first if node.op == "Constant" and is_integer(node.type.dtype) else None

    test = nodes[condition[0]]
    if test.op != "Compare" or test.attrs != ("LT",) or nodes[test.args[0]].op != PARAMETER:
        return None
    scope, position = nodes[test.args[0]].attrs
    if scope != scopes[0] or (update := nodes[body[position]]).op != "Add":
        return None
    if nodes[update.args[0]][:3] != (PARAMETER, (), (scopes[1], position)):
        return None
    start, limit, step = constant(starts[position]), constant(test.args[1]), constant(update.args[1])
    if (
        start is None
        or limit is None
        or step is None
        or not 0 < step <= integer_range(update.type.dtype)[1] - limit + 1
    ):
        return None
    return max(0, math.ceil((limit - start) / step))
