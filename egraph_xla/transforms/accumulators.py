"""The sums that a loop accumulates, taken after it from the stacks of their terms."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from egraph_xla.costs.loops import spec_of_sum
from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.language.helpers.builders import combine
from egraph_xla.language.rounding import with_error_check
from egraph_xla.language.terms import Term, make
from egraph_xla.transforms.loops import INDEX, RARELY, Loop
from egraph_xla.transforms.steps import Steps


class Accumulator(NamedTuple):
    position: int  # among the carries
    additions: Sequence[int]  # from the carry to its update
    terms: Sequence[int]
    dots: Mapping[int, Sequence[int]]  # for a term that has no stack, the nodes from it down to its dot

    def stacked(self, steps: Steps) -> list[int]:
        """The values of the loop's body whose stacks it needs."""
        nodes = steps.editor.nodes
        return [x for term in self.terms for x in (nodes[self.dots[term][-1]].args if term in self.dots else [term])]


def final_value(own: Accumulator, steps: Steps, stacks: Mapping[int, int]) -> int:
    """Each term is summed over all steps at once. If that loses digits, a loop adds them as the program did."""
    editor, start = steps.editor, steps.loop.starts[own.position]
    editor.origin = editor.nodes[own.additions[-1]].origin

    def given(index: int) -> Term:
        return Term(editor.type_of(index), id=index)

    def total(term: int) -> Term:
        if term not in own.dots:
            return make("Reduce", given(stacks[term]), "Add", (0,))
        *views, dot = (editor.nodes[index] for index in own.dots[term])
        found = make(dot.op, *(given(stacks[arg]) for arg in dot.args), spec_of_sum(dot.attrs[0]), *dot.attrs[1:])
        for view in reversed(views):
            found = make(view.op, found, *view.attrs)
        return found

    whole = combine("Add", (given(start), *map(total, own.terms)))
    value, holds = with_error_check(whole) if is_inexact(whole.type.dtype) else (whole, None)
    fast = editor.build(value)
    return _unless_accurate(own, steps, stacks, fast, editor.build(holds)) if holds else fast


def _unless_accurate(own: Accumulator, steps: Steps, stacks: Mapping[int, int], fast: int, holds: int) -> int:
    """A loop of no trips if the check `holds`."""
    editor, written = steps.editor, steps.loop
    zero, trips, last = (editor.splat(number, INDEX) for number in (0, steps.trips, steps.trips - 1))
    loop = Loop.counted(editor, written.outer, RARELY, editor.make("Select", [holds, trips, zero]), 1, steps.trips)
    row = editor.make("Subtract", [last, loop.carry(0)]) if steps.is_reversed else loop.carry(0)
    rows = {
        index: editor.reshape(editor.make("DynamicSlice", [stacks[index], row], 0, 1), editor.type_of(index).shape)
        for index in own.stacked(steps)
    }
    nodes = sorted([*own.additions, *(index for path in own.dots.values() for index in path)])
    spread = editor.broadcast(holds, (), editor.type_of(fast).shape)
    loop = loop.with_carry(
        editor.make("Select", [spread, fast, written.starts[own.position]]),
        lambda total: editor.substituted(nodes, rows | {written.carry(own.position): total})[own.additions[-1]],
    )
    return loop.closed([1]).results[1]
