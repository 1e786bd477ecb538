"""Loops"""

import itertools
from collections.abc import Iterable
from typing import Any

from egraph_xla.ir.dtypes import integer_range, is_integer
from egraph_xla.language.analysis import Analysis
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term, cone, make, splat
from egraph_xla.ops import OPS, ShapeError

Terms = tuple[Term, ...]
_numbers = itertools.count(1 << 20)  # for new loops and carries; those of a program are smaller


def variable_of(op: str, attrs: tuple[Any, ...]) -> set[int]:
    """The number of the loop that gives this op its value, if one does."""
    return {attrs[0][0]} if op == "Carry" else {attrs[0]} if op in ("Trip", "Loop") else set()


def _open_loops(made: Term, *of_operands: frozenset[int]) -> frozenset[int]:
    found = frozenset[int]().union(*of_operands, variable_of(made.op, made.attrs))
    return found - {number_of(made.args[2])} if made.op == "Final" else found


open_loops = Analysis(lambda made: made.args, _open_loops)  # the numbers of the loops that a value lies within


def _made(term: Term, op: str) -> Term:
    if not isinstance(term, Term) or term.made.op != op:
        raise ShapeError(f"expected a `{op}`")
    return term.made


def number_of(loop: Term) -> int:
    return int(_made(loop, "Loop").attrs[0])


def remade(term: Term, args: Iterable[Term]) -> Term:
    made, args = term.made, tuple(args)
    return term if args == made.args else make(made.op, *OPS[made.op].grouped(args), *made.attrs)


@helper()
def carries(loop: Term) -> Terms:
    """All of them."""
    state = _made(loop, "Loop").args[1:]
    return state[: len(state) // 2]


@helper()
def nexts(loop: Term) -> Terms:
    """What each trip makes of its `carries`."""
    return _made(loop, "Loop").args[1 + len(carries(loop)) :]


@helper()
def start(carry: Term) -> Term:
    """The value that a carry has in the first trip."""
    return _made(carry, "Carry").args[0]


@helper()
def test_of(loop: Term) -> Term:
    """The pred that must hold for another trip."""
    return _made(loop, "Loop").args[0]


@helper()
def is_counted(loop: Term) -> bool:
    """Whether it makes a known number of trips. `trips`, `trip` and `counter` have no answer for any other."""
    test = test_of(loop).made
    if (test.op, test.attrs) != ("Compare", ("LT",)):
        return False
    count, limit = (own.made for own in test.args)
    return count.op == "Trip" and count.attrs[0] == number_of(loop) and limit.op == "Constant"


@helper()
def trip(loop: Term) -> Term:
    """Its `Trip`."""
    if not is_counted(loop):
        raise Reject
    return test_of(loop).made.args[0]


@helper()
def trips(loop: Term) -> int:
    """How many it makes, which may be 0."""
    trip(loop)
    return max(0, int(test_of(loop).made.args[1].made.attrs[0].first))


@helper()
def is_invariant(x: Term, loop: Term) -> bool:
    """Whether `x` is the same in every trip."""
    return number_of(loop) not in open_loops(x)


@helper()
def reads(x: Term, carry: Term) -> bool:
    """Whether `x` is computed from `carry` within one trip."""
    number = _made(carry, "Carry").attrs[0][0]
    return carry in cone([x], lambda own: number in open_loops(own))


@helper()
def counter(x: Term, loop: Term) -> tuple[int, int]:
    """For an integer scalar that goes in equal steps and never wraps around: its first value, and its step."""
    count, last, lines = trip(loop), max(0, trips(loop) - 1), dict[Term, tuple[int, int]]()
    for term in cone([x], lambda own: own is not count):
        if not is_integer(term.type.dtype) or term.type.shape:
            raise Reject
        first, step = lines[term] = _line(term.made, [lines.get(arg, (0, 1)) for arg in term.made.args])
        low, high = integer_range(term.type.dtype)
        if not all(low <= own <= high for own in (first, first + last * step)):
            raise Reject
    return lines.get(x, (0, 1))


def _line(made: Term, operands: list[tuple[int, int]]) -> tuple[int, int]:
    if made.op == "Constant":
        return int(made.attrs[0].first), 0
    if made.op == "Convert":
        return operands[0]
    if made.op not in ("Add", "Subtract", "Multiply"):
        raise Reject
    (a, b), (c, d) = operands
    if made.op == "Multiply" and b and d:
        raise Reject
    return {"Add": (a + c, b + d), "Subtract": (a - c, b - d), "Multiply": (a * c, a * d + b * c)}[made.op]


@helper()
def body(loop: Term) -> Terms:
    """The values that each trip and its test compute, without the carries."""
    roots = (test_of(loop), *nexts(loop))
    return tuple(cone(roots, lambda own: own.made.op != "Carry" and not is_invariant(own, loop)))


@helper()
def counted(count: int) -> Term:
    """A new loop of so many trips, with no carry yet."""
    if not isinstance(count, int):
        raise ShapeError("a loop makes a whole number of trips")
    trips = make("Trip", number := next(_numbers), "s32")
    return make("Loop", make("Compare", trips, splat(count, trips.type), "LT"), (), number)


@helper()
def carry(start: Term, loop: Term) -> Term:
    """A new carry for `loop`. Its `Final`, or `with-nexts`, says what becomes of it."""
    if not is_invariant(start, loop):
        raise ShapeError("a carry cannot start from a value within its loop")
    return make("Carry", start, (number_of(loop), next(_numbers)))


@helper()
def with_nexts(loop: Term, carries_: Terms, nexts_: Terms) -> Term:
    """`loop` with these next values for these carries, which may be new."""
    state = dict(zip(carries(loop), nexts(loop), strict=True)) | dict(zip(carries_, nexts_, strict=True))
    return make("Loop", test_of(loop), (*state, *state.values()), number_of(loop))


@helper()
def with_test(loop: Term, test: Term) -> Term:
    """`loop`, but it goes on while `test` holds."""
    return make("Loop", test, _made(loop, "Loop").args[1:], number_of(loop))


@helper()
def substitute(terms: Terms, variables: Terms, values: Terms) -> Terms:
    """`terms` with `values` in the places of `variables`, which are carries and trips."""
    new = dict(zip(variables, values, strict=True))
    if any(old.made.op not in ("Carry", "Trip") or old.type != own.type for old, own in new.items()):
        raise ShapeError("only a `Carry` or a `Trip` can be substituted, and only by a value of its type")
    numbers = {number for own in variables for number in variable_of(own.made.op, own.made.attrs)}
    for term in cone(terms, lambda own: own not in new and not numbers.isdisjoint(open_loops(own))):
        new[term] = remade(term, (new.get(arg, arg) for arg in term.made.args))
    return tuple(new.get(term, term) for term in terms)
