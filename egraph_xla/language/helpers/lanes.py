"""The lanes of a mapped program"""

from collections import Counter

from egraph_xla.language.helpers import loops
from egraph_xla.language.helpers.builders import convert, reshape
from egraph_xla.language.helpers.loops import Terms
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Term, make
from egraph_xla.ops import OPS

_FURTHEST = 40  # ops between a term and what counts as its own


def _near(term: Term) -> set[Term]:
    found, edge = {term}, {term}
    for _ in range(_FURTHEST):
        found |= (edge := {arg for own in edge if own.made.op != "Final" for arg in own.made.args} - found)
    return found


def _own(terms: Terms) -> list[set[Term]]:
    """For each, the values near it that are not near another."""
    near = list(map(_near, terms))
    counts = Counter(term for own in near for term in own)
    return [{term for term in own if counts[term] == 1} for own in near]


def _flops(made: Term) -> int:
    return OPS[made.op].flops(made.type, *OPS[made.op].grouped(made.operand_types), *made.attrs) if made.op else 0


@helper()
def own_flops(terms: Terms) -> tuple[int, ...]:
    """For each term, about how many operations only it needs."""

    def flops(made: Term) -> int:
        if made.op == "Final" and any(_row_of_a_mapped_loop(made, axis) for axis in range(made.type.rank)):
            whole = loops.with_nexts(made.args[2], made.args[:1], made.args[1:2])
            return loops.trips(whole) * sum(_flops(own.made) for own in loops.body(whole))
        return _flops(made)

    return tuple(sum(flops(term.made) for term in own) for own in _own(terms))


@helper()
def lanes(terms: Terms, axis: int, at: Term) -> Terms:
    """Each term at the place `at` of `axis`, which is dropped. What only one of them needs is computed only there."""
    followed, done = set[Term]().union(*_own(terms)), dict[tuple[Term, int], Term]()

    def lane(x: Term, axis: int) -> Term:
        if (x, axis) not in done:
            shape = x.type.shape[:axis] + x.type.shape[axis + 1 :]
            is_followed = x in followed or x.made.op in ("BroadcastInDim", "Constant")
            found = (is_followed and from_operands(x.made, axis)) or make("DynamicSlice", x, at, axis, 1)
            done[x, axis] = reshape(found, shape)
        return done[x, axis]

    def from_operands(made: Term, axis: int) -> Term | None:
        if made.op == "Constant" and made.attrs[0].is_splat:
            shape = made.type.shape[:axis] + made.type.shape[axis + 1 :]
            return make("Constant", made.attrs[0]._replace(type=made.type.with_shape(shape)))
        if row := _row_of_a_mapped_loop(made, axis):
            trip = loops.trip(made.args[2])
            return loops.substitute((row,), (trip,), (convert(at, trip.type.dtype),))[0]
        rule, shapes = OPS[made.op].batching if made.args else None, [own.shape for own in made.operand_types]
        fits = rule and rule.fits(made.type.shape, shapes[0])
        if not (rule and fits and (found := rule.unbatch(made.type.shape, shapes, made.attrs, axis))):
            return None
        args = (arg if own is None else lane(arg, own) for arg, own in zip(made.args, found.axes, strict=True))
        return make(made.op, *args, *found.attrs)

    return tuple(lane(term, axis) for term in terms)


def _row_of_a_mapped_loop(made: Term, axis: int) -> Term | None:
    """What each trip writes, if the loop does nothing but fill the places of `axis` in turn."""
    if made.op != "Final" or not loops.is_counted(loop := made.args[2]) or loops.trips(loop) != made.type.shape[axis]:
        return None
    carry, update = made.args[0], made.args[1].made
    if (update.op, update.attrs) != ("DynamicUpdateSlice", (axis,)) or update.args[::2] != (carry, loops.trip(loop)):
        return None
    row = update.args[1]
    is_alone = row.type.shape[axis] == 1 and not any(loops.reads(row, own) for own in (carry, *loops.carries(loop)))
    return row if is_alone else None
