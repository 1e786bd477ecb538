"""Chooses the form of an elementary function: one written here, one from the built-in rules, or C's.

Each has one form for any number of lanes, so equal arguments give equal results.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from egraph_xla.ir.graph import PARAMETER, ROOT, Graph, Node
from egraph_xla.ir.types import Literal, TensorType
from egraph_xla.language import library
from egraph_xla.lowering.native import exponentials, special
from egraph_xla.lowering.native.lanes import Lanes
from egraph_xla.ops import OPS
from egraph_xla.ops.kernels import Forms
from egraph_xla.search.rewriting import rewrite

_Table = dict[str, Callable[..., Lanes]]


def apply(code: Any, op: str, operands: Sequence[Lanes], forms: Forms) -> Lanes:
    dtype, last, graph = operands[0].dtype, operands[-1].known, None
    is_in_vectors = (op, dtype) in forms.in_vectors or not OPS[op].in_c
    if written := _always(code).get(op) or (is_in_vectors and _for_vectors(code).get(op)):
        return written(*operands)
    if op == "Power" and forms.has_fixed_powers and last is not None and last.size == 1:
        graph = _by_the_rules("scalar.egg", op, dtype, Literal.of(last[0]))
    if not graph and is_in_vectors:
        graph = _by_the_rules("functions.egg", op, dtype)
    return _evaluated(code, graph, operands) if graph else operands[0].library(OPS[op].in_c, *operands[1:])


def _always(code: Any) -> _Table:
    """Those that are as quick as C's on one element."""
    return {
        "Exponential": exponentials.exponential,
        "ExponentialMinusOne": exponentials.exponential_minus_one,
        "Logistic": lambda x: 1 / (exponentials.exponential(-x) + 1),
        "Tanh": exponentials.tanh,
        "Log": exponentials.logarithm,
        "LogPlusOne": exponentials.logarithm_plus_one,
        "Remainder": partial(special.remainder, code),
    }


def _for_vectors(code: Any) -> _Table:
    def of_the_rules(op: str, *operands: Lanes) -> Lanes:
        return apply(code, op, operands, Forms(((op, operands[0].dtype),)))

    return {
        "Exp2": exponentials.power_of_two,
        "Log2": exponentials.binary_logarithm,
        "Sinh": exponentials.sinh,
        "Cosh": exponentials.cosh,
        "Asinh": exponentials.asinh,
        "Acosh": exponentials.acosh,
        "Atanh": exponentials.atanh,
        "Tan": lambda x: of_the_rules("Sine", x) / of_the_rules("Cosine", x),
        "Atan": lambda x: of_the_rules("Atan2", x, x.like(1)),
        "Cbrt": special.cube_root,
        "Erf": special.erf,
        "Erfc": special.erfc,
        "Lgamma": partial(special.log_gamma, code),
        "Digamma": partial(special.digamma, code),
    }


@cache
def _by_the_rules(file: str, op: str, dtype: str, last: Literal | None = None) -> Graph | None:
    """What the rules of one file make of the op alone. Its `last` operand may be a constant."""
    type, count = TensorType(dtype, ()), len(OPS[op].operands)
    operands = [Node(PARAMETER, (), (ROOT, at), type) for at in range(count)]
    operands[-1:] = [Node("Constant", (), (last,), type)] if last else operands[-1:]
    nodes = (*operands, Node(op, tuple(range(count)), (), type))
    graph = rewrite(Graph(nodes, (count,)), library.built_in_rules("standard", file), heeds_worth=False)
    return graph if graph.nodes != nodes else None


def _evaluated(code: Any, graph: Graph, operands: Sequence[Lanes]) -> Lanes:
    """Those forms are as accurate with their products and sums fused."""
    nodes, values = graph.nodes, list[Lanes]()
    uses = Counter(arg for node in nodes for arg in node.args)
    for node in nodes:
        products = [arg for arg in node.args if nodes[arg].op == "Multiply" and uses[arg] == 1]
        if node.op == PARAMETER:
            values.append(operands[node.attrs[1]])
        elif node.op == "Add" and products:
            x, y = (values[arg] for arg in nodes[products[0]].args)
            values.append(x.multiply_add(y, values[node.args[node.args[0] == products[0]]]))
        else:
            arrays = [code.computed(nodes[arg].type, lambda _, own=values[arg]: own) for arg in node.args]
            values.append(OPS[node.op].element(code, (), *arrays, *node.attrs))
    return values[graph.results[0]]
