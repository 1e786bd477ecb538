"""Checks at run time"""

from egraph_xla.ir.dtypes import float_info
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Term

ACCURACY = object()  # what a check gives to ask for `rounding.with_error_check`


@helper()
def is_accurate() -> object:
    """As a `:check`: the right side, which regroups sums and products, has lost no digits and stayed in range."""
    return ACCURACY


@helper()
def epsilon(x: Term) -> float:
    """The distance from 1 to the next number of a float or complex term's type."""
    return float(float_info(x.type.dtype).eps)


@helper()
def smallest_normal(x: Term) -> float:
    """The least size that such a term keeps. A CPU flushes smaller numbers to zero."""
    return float(float_info(x.type.dtype).smallest_normal)
