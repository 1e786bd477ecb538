"""How often a while loop runs."""

import math
from collections.abc import Sequence

from egraph_xla.ir.dtypes import is_integer
from egraph_xla.ir.graph import PARAMETER, Node


def count_trips(
    nodes: Sequence[Node], starts: Sequence[int], condition: Sequence[int], body: Sequence[int]
) -> float | None:
    """The count for a counter that steps from a constant to a constant, and at least 1."""

    def constant(index: int) -> int | None:
        node = nodes[index]
        return node.attrs[0].first if node.op == "Constant" and is_integer(node.type.dtype) else None

    test = nodes[condition[0]]
    if test.op != "Compare" or test.attrs != ("LT",) or nodes[test.args[0]].op != PARAMETER:
        return None
    position = nodes[test.args[0]].attrs[1]
    update = nodes[body[position]] if position < len(body) else None
    if update is None or update.op != "Add":
        return None
    counter = nodes[update.args[0]]
    if counter.op != PARAMETER or counter.attrs[1] != position:
        return None
    start, limit, step = constant(starts[position]), constant(test.args[1]), constant(update.args[1])
    if start is None or limit is None or step is None or step <= 0:
        return None
    return float(max(1, math.ceil((limit - start) / step)))
