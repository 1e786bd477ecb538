"""Terms and graphs in the notation of rules."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from egraph_xla.ir.graph import OPAQUE, PARAMETER, RESULT, ROOT, STRUCTURAL, Graph
from egraph_xla.language.expressions import WORDS
from egraph_xla.language.terms import Term
from egraph_xla.ops import OPS

_LINE = 100


def show_attribute(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{' '.join(map(show_attribute, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return f'"{value}"' if isinstance(value, str) and value not in WORDS else str(value)


def show_op(op: str, operands: Sequence[str], attrs: tuple[Any, ...]) -> str:
    if op == "Constant":
        return f"(Splat {attrs[0].first})" if attrs[0].is_a_number else "(Constant _)"
    if op == "ClosedOver":
        return f"arg{attrs[0]}"
    operands = [x if isinstance(x, str) else f"[{' '.join(x)}]" for x in OPS[op].grouped(operands)]
    return f"({' '.join([op, *operands, *map(show_attribute, attrs)])})"


def show_term(term: Term, leaves: Mapping[Term, str]) -> str:
    return term.fold(leaves.__getitem__, lambda part, operands: show_op(part.op, operands, part.attrs)[:2000])


def show_graph(graph: Graph) -> str:
    """One `let` for each value that is shared or long. Each right side is a valid pattern."""
    uses = Counter([*graph.roots, *graph.roots, *(arg for node in graph.nodes for arg in node.args)])
    texts: list[str] = []
    lines = []
    for index, node in enumerate(graph.nodes):
        name, operands = f"v{index}", [texts[arg] for arg in node.args]
        if node.op == PARAMETER:
            scope, position = node.attrs
            name = f"arg{position}" if scope == ROOT else f"region{scope}-arg{position}"
            lines.append(f"; {name}:{node.type}")
        elif node.op == OPAQUE:
            lines.append(f"; {name} is {node.attrs[1].name}, which rules do not see into, of {' '.join(operands)}")
        elif node.op in STRUCTURAL:
            lines.append(
                f"; {name}:{node.type} is {f'result {node.attrs[1]} of ' if node.op == RESULT else ''}{operands[0]}"
            )
        else:
            text = show_op(node.op, operands, node.attrs)
            is_literal = not node.args and node.op not in ("Iota", "Trip") and index not in graph.roots
            if len(text) < _LINE and (uses[index] == 1 or is_literal) and node.op not in ("Carry", "Loop"):
                name = text
            else:
                lines.append(f"(let {name} {text}) ; {node.type}")
        texts.append(name)
    return "\n".join([*lines, f"; results: {' '.join(texts[result] for result in graph.results)}"])
