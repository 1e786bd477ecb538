"""A loop whose carries each follow `h = a * h + b`, as a scan of logarithmic depth over all its steps."""

import math
from dataclasses import replace
from typing import NamedTuple

from egraph_xla.ir.dtypes import is_inexact, is_integer
from egraph_xla.ir.graph import Graph
from egraph_xla.language.helpers.builders import concatenate, slice_
from egraph_xla.language.rounding import with_error_check
from egraph_xla.language.terms import Term, make, splat
from egraph_xla.transforms.loops import RARELY, Loop, Replacement, with_loops_changed
from egraph_xla.transforms.steps import MOST_TRIPS, Steps
from egraph_xla.transforms.transform import Context, Transform

_FEWEST_TRIPS = 16  # fewer are better unrolled
_MOST_BYTES = 16 << 20  # of a value's rows; a step that large keeps the device busy


class _Affine(NamedTuple):
    """`factor * carry + offset`, with a row for each step. None is a factor of 1, or an offset of 0."""

    factor: Term | None
    offset: Term | None


def _in_parallel(graph: Graph, context: Context) -> Graph | None:
    def change(loop: Loop) -> Replacement | None:
        is_long = _FEWEST_TRIPS <= (trips := loop.trips() or 0) <= MOST_TRIPS
        return _Recurrences(Steps(loop, trips), context).solved() if is_long and not loop.effects else None

    return with_loops_changed(graph, context.sites, change)


PARALLEL_SCAN = Transform(
    "scan-in-parallel",
    "Run a loop of linear recurrences, such as discounted sums, as an associative scan.",
    _in_parallel,
    targets=("gpu",),
)


class _Recurrences:
    def __init__(self, steps: Steps, context: Context) -> None:
        self._steps, self._loop, self._editor = steps, steps.loop, steps.editor
        self._numerics, self._prices = context.numerics, context.prices
        self._rows: dict[int, int] = {}  # of each solved carry, on entering each step
        self._finals: dict[int, int] = {}
        self._checks: list[int] = []

    def solved(self) -> Replacement | None:
        """A carry may read others, if those do not read it."""
        steps, loop = self._steps, self._loop
        stacks, live = steps.collected(), loop.live(loop.used)
        pending = [at for at in live if at not in stacks and (at in loop.used or not loop.counter(at))]
        while pending:
            if (solved := next(filter(self._solve, pending), None)) is None:
                return None
            pending.remove(solved)
        if not all(self._is_known(stack.value) for stack in stacks.values()):
            return None
        finals = self._finals | {at: steps.as_collected(own, self._stack(own.value)) for at, own in stacks.items()}
        return self._unless_accurate(finals) if self._checks else Replacement(finals)

    def _is_known(self, index: int) -> bool:
        """Whether its rows follow from those of the solved carries."""
        steps, nodes = self._steps, self._editor.nodes
        cone = self._editor.cone([index], lambda own: self._loop.is_inside(own) and own not in self._rows)
        is_small = all(steps.trips * nodes[own].type.nbytes <= _MOST_BYTES for own in cone)
        return is_small and all(own in steps.free or steps.batched_time(own, self._prices) < math.inf for own in cone)

    def _stack(self, index: int) -> int:
        return self._steps.stacks([index], self._rows)[index]

    def _term(self, index: int) -> Term:
        return Term(self._editor.type_of(index), id=index)

    def _solve(self, position: int) -> bool:
        steps, editor, loop = self._steps, self._editor, self._loop
        update, type = loop.updates[position], editor.type_of(loop.starts[position])
        start = make("Reshape", self._term(loop.starts[position]), (1, *type.shape))
        may_regroup = is_integer(type.dtype) or (is_inexact(type.dtype) and self._numerics != "exact")
        if self._is_known(update):  # it only hands a value on to the next step
            states = concatenate((start, self._in_order(self._term(self._stack(update)))), 0)
        elif may_regroup and steps.trips * type.nbytes <= _MOST_BYTES and (step := self._affine(update, position)):
            factors, offsets = (own and self._in_order(own) for own in step)
            if offsets is None:
                return False
            states = _scanned(factors, concatenate((start, offsets), 0))
        else:
            return False
        editor.origin = editor.nodes[update].origin
        states, holds = with_error_check(states) if self._numerics != "fast" else (states, None)
        self._checks += [editor.build(holds)] if holds else []
        every = self._term(editor.build(states))
        self._rows[loop.carry(position)] = editor.build(self._in_order(_rows(every, 0, steps.trips)))
        self._finals[position] = editor.index(every.id, 0, steps.trips)
        return True

    def _in_order(self, rows: Term) -> Term:
        return make("Reverse", rows, (0,)) if self._steps.is_reversed else rows

    def _affine(self, update: int, position: int) -> _Affine | None:
        """Along the one path from a carry to its update."""
        found, index = _Affine(None, None), self._loop.carry(position)
        needed = set(self._loop.inside([update]))
        while index != update:
            users = [user for user in self._steps.users[index] if isinstance(user, int) and user in needed]
            if len(users) != 1 or (node := self._editor.nodes[users[0]]).op not in ("Add", "Subtract", "Multiply"):
                return None
            is_first = node.args[0] == index
            if not self._is_known(node.args[is_first]):
                return None
            other, (factor, offset) = self._term(self._stack(node.args[is_first])), found
            if node.op == "Multiply":
                factor = make(node.op, factor, other) if factor else other
                found = _Affine(factor, offset and make(node.op, offset, other))
            elif node.op == "Add" or is_first:
                alone = other if node.op == "Add" else make("Negate", other)
                found = _Affine(factor, make(node.op, offset, other) if offset else alone)
            else:
                factor = make("Negate", factor or splat(1, other.type))
                found = _Affine(factor, make(node.op, other, offset) if offset else other)
            index = users[0]
        return found

    def _unless_accurate(self, finals: dict[int, int]) -> Replacement:
        """The written loop stays, and makes no trip if the checks hold."""
        loop, editor = self._loop, self._editor
        holds, editor.origin = self._checks[0], loop.origin
        for other in self._checks[1:]:
            holds = editor.make("And", [holds, other])
        for number in (loop.test_scope, loop.body_scope):
            editor.scopes[number] = editor.scopes[number]._replace(trips=RARELY)
        written = replace(loop, test=editor.make("And", [loop.test, editor.make("Not", [holds])])).closed(loop.used)

        def either(at: int) -> int:
            spread = editor.broadcast(holds, (), editor.type_of(finals[at]).shape)
            return editor.make("Select", [spread, finals[at], written.results[at]])

        return Replacement({at: either(at) for at in loop.used}, written.loop)


def _rows(x: Term, first: int, end: int) -> Term:
    rest = x.type.shape[1:]
    return slice_(x, (first, *(0 for _ in rest)), (end - first, *rest), (1,) * x.type.rank)


def _scanned(factors: Term | None, states: Term) -> Term:
    """Hillis and Steele's scan. `states` has the start and then the offsets; `factors` has no row for the start."""
    count, reach = states.type.shape[0], 1
    while reach < count:
        earlier = _rows(states, 0, count - reach)
        later = make("Add", make("Multiply", factors, earlier) if factors else earlier, _rows(states, reach, count))
        states = concatenate((_rows(states, 0, reach), later), 0)
        if factors and 2 * reach < count:
            factors = make("Multiply", _rows(factors, reach, count - reach), _rows(factors, 0, count - 2 * reach))
        reach *= 2
    return states
