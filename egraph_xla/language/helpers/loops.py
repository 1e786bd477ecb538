"""Loops"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from egraph_xla.ir.dtypes import integer_range, is_integer
from egraph_xla.language.analysis import Analysis
from egraph_xla.language.helpers.builders import convert, reshape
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
        first, step = lines[term] = _line(term.made, [lines.get(arg, (0, 1)) for arg in term.made.args], last)
        low, high = integer_range(term.type.dtype)
        if not all(low <= own <= high for own in (first, first + last * step)):
            raise Reject
    return lines.get(x, (0, 1))


def _line(made: Term, operands: list[tuple[int, int]], last: int) -> tuple[int, int]:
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


def _shared(terms: Terms) -> set[Term]:
    seen, shared = set[Term](), set[Term]()
    for term in terms:
        own = set(cone([term], lambda _: True))
        seen, shared = seen | own, shared | (seen & own)
    return shared


@helper()
def own_flops(terms: Terms) -> tuple[int, ...]:
    """For each term, the operations that none of the others needs. Those within a loop count once for each trip."""

    def flops(made: Term) -> int:
        if made.op == "Final" and is_counted(loop := made.args[2]):
            return trips(loop) * sum(flops(own.made) for own in body(with_nexts(loop, made.args[:1], made.args[1:2])))
        return OPS[made.op].flops(made.type, *OPS[made.op].grouped(made.operand_types), *made.attrs) if made.op else 0

    shared = _shared(terms)
    return tuple(sum(flops(own.made) for own in cone([term], lambda x: x not in shared)) for term in terms)


@helper()
def lanes(terms: Terms, axis: int, at: Term) -> Terms:
    """Each term at the place `at` of `axis`, which is dropped. What only one of them needs is computed only there."""
    shared = _shared(terms)
    done: dict[tuple[Term, int], Term] = {}

    def lane(x: Term, axis: int) -> Term:
        if (x, axis) not in done:
            done[x, axis] = _lane(x, axis, at, lane if x not in shared or x.made.op == "BroadcastInDim" else None)
        return done[x, axis]

    return tuple(lane(term, axis) for term in terms)


def _row_of_a_mapped_loop(made: Term, axis: int) -> Term | None:
    """What each trip writes, if the loop does nothing but fill the places of `axis` in turn."""
    if made.op != "Final" or not is_counted(loop := made.args[2]) or trips(loop) != made.type.shape[axis]:
        return None
    update = made.args[1].made
    if (update.op, update.attrs) != ("DynamicUpdateSlice", (axis,)) or update.args[::2] != (made.args[0], trip(loop)):
        return None
    row = update.args[1]
    is_alone = row.type.shape[axis] == 1 and not any(reads(row, own) for own in (made.args[0], *carries(loop)))
    return row if is_alone else None


def _lane(x: Term, axis: int, at: Term, inner: Callable[[Term, int], Term] | None) -> Term:
    made, shape = x.made, x.type.shape[:axis] + x.type.shape[axis + 1 :]
    if made.op == "Constant" and made.attrs[0].is_splat:
        return make("Constant", made.attrs[0]._replace(type=x.type.with_shape(shape)))
    if inner and (row := _row_of_a_mapped_loop(made, axis)):
        count = trip(made.args[2])
        return reshape(substitute((row,), (count,), (convert(at, count.type.dtype),))[0], shape)
    rule, shapes = OPS[made.op].batching if made.args else None, [own.shape for own in made.operand_types]
    if inner and rule and rule.fits(x.type.shape, shapes[0]):
        if found := rule.unbatch(x.type.shape, shapes, made.attrs, axis):
            args = (arg if own is None else inner(arg, own) for arg, own in zip(made.args, found.axes, strict=True))
            return make(made.op, *args, *found.attrs)
    return reshape(make("DynamicSlice", x, at, axis, 1), shape)
