"""How a value is computed, for functions that walk a term. In the search, that is the first way known."""

from typing import Any

from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term
from egraph_xla.ops import OPS


@helper()
def op_name(x: Term) -> str:
    """The constructor that gives `x`, or "" for an argument and for the result of an op that is not modelled."""
    return x.made.op


@helper()
def operands(x: Term) -> tuple[Term, ...]:
    """Those of that op."""
    if not x.made.op:
        raise Reject
    return x.made.args


@helper()
def attributes(x: Term) -> tuple[Any, ...]:
    """Those of that op."""
    operands(x)
    return x.made.attrs


@helper()
def is_elementwise(x: Term) -> bool:
    """Whether that op is."""
    return bool(x.made.op) and OPS[x.made.op].elementwise
