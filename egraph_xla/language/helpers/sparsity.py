"""Where a matrix has zeros"""

import numpy as np

from egraph_xla.ir.types import Array
from egraph_xla.language.helpers.known import constant, is_exactly_known, known
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term
from egraph_xla.ops import OPS, Trait, evaluate
from egraph_xla.ops.values import widened

_DEPTH = 6


def _may_be_nonzero(x: Term, depth: int) -> Array:
    made = x.made
    if is_exactly_known(x):
        return np.asarray(widened(known(x).array) != 0)
    is_view = bool(made.op) and Trait.VIEW in OPS[made.op].traits
    followed = ("Select", "Multiply", "Add", "Subtract", "Divide", "Negate", "Convert", "Cholesky")
    if not depth or not (is_view or made.op in followed):
        return np.broadcast_to(True, x.type.shape)
    first, *others = (_may_be_nonzero(arg, depth - 1) for arg in made.args)
    if made.op == "Select":
        is_chosen = is_exactly_known(made.args[0])
        return np.where(first, *others) if is_chosen else others[0] | others[1]
    if made.op == "Cholesky":  # it fills in from each row's first element
        return np.tril(np.logical_or.accumulate(first, -1)) | np.eye(x.type.shape[-1], dtype=bool)
    if made.op in ("Multiply", "Add", "Subtract"):
        return first & others[0] if made.op == "Multiply" else first | others[0]
    return evaluate(made.op, [first], made.attrs) if is_view else first


@helper()
def triangles(x: Term) -> tuple[bool, bool]:
    """Whether the matrices `x` may have anything but zeros below their diagonal, and above it."""
    pattern = _may_be_nonzero(x, _DEPTH).any(tuple(range(x.type.rank - 2)))
    return bool(np.tril(pattern, -1).any()), bool(np.triu(pattern, 1).any())


@helper()
def diagonals(matrix: Term, most: int) -> tuple[tuple[int, Term], ...]:
    """Each diagonal of a known matrix that is not all zeros: its offset, and its element in each row. No answer if
    there are none, or more than `most`."""
    array = _sparse(matrix, most)
    rows, columns = np.nonzero(widened(array))
    offsets, at = np.unique(columns - rows, return_inverse=True)
    if len(offsets) > most:
        raise Reject
    elements = np.zeros((len(offsets), len(array)), array.dtype)
    elements[at, rows] = array[rows, columns]
    return tuple(zip(map(int, offsets), map(constant, elements), strict=True))


@helper()
def nonzeros(matrix: Term, most: int) -> tuple[tuple[Term, Term], ...]:
    """The first element of each row of a known matrix that is not zero, then the second, and so on: its column, and its
    value. A row that has run out gives zeros. No answer if there are none, or a row has more than `most`."""
    array = _sparse(matrix, most)
    rows, columns = np.nonzero(widened(array))
    turns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    places, values = (np.zeros((turns.max() + 1, len(array)), dtype) for dtype in (np.int32, array.dtype))
    places[:] = (widened(array) == 0).argmax(1)  # any other column could turn an infinity into NaN
    places[turns, rows], values[turns, rows] = columns, array[rows, columns]
    return tuple(zip(map(constant, places), map(constant, values), strict=True))


def _sparse(matrix: Term, most: int) -> Array:
    array = known(matrix).array
    if not 0 < np.count_nonzero(widened(array), 1).max() <= most:
        raise Reject
    return array
