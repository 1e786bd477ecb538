"""Takes work out of a counted loop and does it for all steps at once.

Work goes before the loop if it depends on no carry, and after it if no carry depends on it.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import cache, partial

from egraph_xla.costs.fusion import peaks_of
from egraph_xla.costs.loops import Prices
from egraph_xla.ir.dtypes import is_integer
from egraph_xla.ir.graph import STRUCTURAL, Graph
from egraph_xla.ops import Trait, ops_with
from egraph_xla.options import TARGETS
from egraph_xla.transforms.accumulators import Accumulator, final_value
from egraph_xla.transforms.cuts import MOVES, STAYS, Cut
from egraph_xla.transforms.loops import Loop, Replacement, with_loops_changed
from egraph_xla.transforms.steps import MOST_TRIPS, Stack, Steps
from egraph_xla.transforms.transform import RARELY_LOSES, Context, Transform

_FEWEST_TRIPS = 4
_STACK_BYTES, _STACK_SHARE = 12 << 20, 0.1  # that a loop may add before it, and again after it
_LEAST_SHARE = 0.04  # of a loop's predicted time, that a change must save
_VIEWS, _LAYOUTS = ops_with(Trait.VIEW), ops_with(Trait.LAYOUT)
_PRODUCTS = ("DotGeneral", "Multiply", "Reduce")
_PRICES_OF_A_BYTE = (2, 8, 32, 128)  # times that of writing it; each is tried until the stacks fit


def _split(is_before: bool, graph: Graph, context: Context) -> Graph | None:
    """Outside `exact`, sums of products that a loop accumulates leave it too."""
    budget = cache(lambda: _STACK_BYTES + _STACK_SHARE * peaks_of(graph).in_order)

    def change(loop: Loop) -> Replacement | None:
        if not _FEWEST_TRIPS <= (trips := loop.trips() or 0) <= MOST_TRIPS:
            return None
        fission = _Fission(Steps(loop, trips), context.prices, budget())
        return fission.hoisted() if is_before else fission.sunk(regroups=context.numerics != "exact")

    return with_loops_changed(graph, context.sites, change)


BEFORE_LOOP = Transform(
    "batch-before-loop",
    "Do the work that depends on no carry for all steps at once, before the loop.",
    partial(_split, True),
    RARELY_LOSES,
    least_saving=0.15,
    targets=TARGETS,
)
AFTER_LOOP = replace(
    BEFORE_LOOP,
    name="batch-after-loop",
    summary="Do the work that no carry depends on for all steps at once, after the loop.",
    apply=partial(_split, False),
)


class _Fission:
    def __init__(self, steps: Steps, prices: Prices, budget: float) -> None:
        self._steps, self._prices, self._budget = steps, prices, budget
        self._loop, self._editor, self._nodes = steps.loop, steps.editor, steps.editor.nodes
        self._users = steps.users
        self._total = sum(map(self._cost_in_loop, steps.body))

    def _cost_in_loop(self, index: int) -> float:
        is_structural = self._nodes[index].op in STRUCTURAL
        return 0.0 if is_structural else self._steps.trips * self._prices.step(*self._steps.form(index))

    def _bytes(self, index: int) -> int:
        return self._steps.trips * self._nodes[index].type.nbytes

    def _gain(self, index: int) -> float:
        """Of doing a node for all steps at once."""
        if self._nodes[index].op not in _VIEWS and self._bytes(index) > self._budget:
            return -math.inf
        return self._cost_in_loop(index) - self._steps.batched_time(index, self._prices)

    def hoisted(self) -> Replacement | None:
        steps, editor, gains = self._steps, self._editor, dict[int, float]()
        for index in steps.body:
            known = (
                arg in gains or arg in steps.free or not steps.loop.is_inside(arg) for arg in self._nodes[index].args
            )
            if index not in steps.free and all(known) and (gain := self._gain(index)) > -math.inf:
                gains[index] = gain
        for price in _PRICES_OF_A_BYTE:
            cut = Cut()
            for index, gain in gains.items():
                cut.offer(index, gain)
                for arg in (arg for arg in self._nodes[index].args if arg in gains):
                    cut.charge(index, arg)
                users = [user if user in gains else STAYS for user in self._users[index]]
                reading = steps.trips * self._prices.launch / 8
                cut.charge_if_any_stays(index, users, reading + price * self._prices.byte * self._bytes(index))
            moved, saving = cut.solve()
            read = [index for index in gains if index in moved and not moved.issuperset(self._users[index])]
            if saving <= _LEAST_SHARE * self._total or not read:
                return None
            if sum(map(self._bytes, read)) <= self._budget:
                (loop, row), stacks, rows = steps.with_row(), steps.stacks(read, {}), {}
                for index in read:
                    editor.origin, shape = self._nodes[index].origin, self._nodes[index].type.shape
                    rows[index] = editor.reshape(editor.make("DynamicSlice", [stacks[index], row], 0, 1), shape)
                return loop.substituted(rows).closed(loop.used)
        return None

    def _as_sum(self, position: int, regroups: bool) -> list[int] | None:
        """The additions from a carry to its update, if all that they add may be regrouped."""
        chain, index = [], self._loop.carry(position)
        while len(self._users[index]) == 1 and isinstance(user := self._users[index][0], int):
            chain.append(index := user)
        if index != self._loop.updates[position] or not chain or any(self._nodes[own].op != "Add" for own in chain):
            return None
        dtype, terms = self._nodes[index].type.dtype, self._terms(position, chain)
        are_products = all(self._nodes[self._behind_layouts(term)].op in _PRODUCTS for term in terms)
        return chain if is_integer(dtype) or (regroups and are_products and dtype in ("f32", "f64")) else None

    def _terms(self, position: int, chain: list[int]) -> list[int]:
        sums = (self._loop.carry(position), *chain)
        return [arg for index in chain for arg in self._nodes[index].args if arg not in sums]

    def _behind_layouts(self, index: int) -> int:
        return [index, *self._layouts_behind(index)][-1]

    def _layouts_behind(self, index: int) -> Iterator[int]:
        while self._nodes[index].op in _LAYOUTS and self._loop.is_inside(index):
            yield (index := self._nodes[index].args[0])

    def _summed_dot(self, term: int) -> list[int]:
        """From a term to a dot that serves it alone, whose stack is then never made; or nothing."""
        path = [term, *self._layouts_behind(term)]
        is_dot = self._nodes[path[-1]].op == "DotGeneral" and all(self._steps.varies(path[-1]))
        return path if is_dot and all(len(self._users[index]) == 1 for index in path) else []

    def sunk(self, regroups: bool) -> Replacement | None:
        steps, loop, prices = self._steps, self._loop, self._prices
        outputs = [at for at in range(len(loop.starts)) if steps.is_only_updated(at)]
        stacks = steps.collected()
        sums = {at: chain for at in outputs if (chain := self._as_sum(at, regroups))}
        if not stacks and not sums:
            return None
        gains = {
            index: gain for index in steps.body if index not in steps.free and (gain := self._gain(index)) > -math.inf
        }
        # A stack's update always leaves, and an accumulator's additions leave together.
        sides: dict[Hashable, Hashable] = {loop.updates[at]: MOVES for at in stacks}
        terms = {at: self._terms(at, chain) for at, chain in sums.items()}
        for at, chain in sums.items():
            sides |= dict.fromkeys(chain, ("sum", at))
            for path in filter(None, map(self._summed_dot, terms[at])):
                summed = prices.summed_dot(*self._steps.form(path[-1])[1:], steps.trips)
                gains |= dict.fromkeys(path, 0.0) | {path[-1]: self._cost_in_loop(path[-1]) - summed}
        gains = {index: gain for index, gain in gains.items() if index not in sides}
        collected = {stack.value for stack in stacks.values()}
        buffers = {loop.carry(at) for at in (*stacks, *sums)}
        values = [index for index in steps.body if not (index in steps.free or index in sides or index in buffers)]
        for price in _PRICES_OF_A_BYTE:
            cut = Cut()
            for at, chain in sums.items():
                cut.offer(("sum", at), steps.trips * prices.launch + sum(map(self._cost_in_loop, chain)) / 2)
            for index in values:
                users = [sides.get(user, user if user in gains else STAYS) for user in self._users[index]]
                own = index if index in gains else STAYS
                if index in gains:
                    cut.offer(index, gains[index])
                    for user in users:
                        cut.charge(index, user)
                if users := [user for user in users if user != STAYS]:
                    writing = (1 if index in collected else price) * prices.byte * self._bytes(index)
                    cut.charge_if_any_moves(own, users, steps.trips * prices.launch + writing)
            moved, saving = cut.solve()
            leaving = {at: chain for at, chain in sums.items() if ("sum", at) in moved}
            wanted = [*collected, *(term for at in leaving for term in terms[at])]
            after = self._editor.cone(wanted, (moved | steps.free).__contains__)
            read = (*wanted, *(arg for index in after for arg in self._nodes[index].args))
            kept = [index for index in dict.fromkeys(read) if loop.is_inside(index) and index not in after]
            saving += sum(steps.trips * prices.launch for value in collected if value in steps.free)
            if saving <= _LEAST_SHARE * self._total:
                return None
            if sum(map(self._bytes, kept)) - sum(map(self._bytes, collected)) <= self._budget:
                return self._with_work_after(kept, stacks, leaving)
        return None

    def _with_work_after(self, kept: list[int], stacks: dict[int, Stack], sums: dict[int, list[int]]) -> Replacement:
        steps, editor, first = self._steps, self._editor, self._loop
        loop, row = steps.with_row()
        places = {index: len(loop.starts) + at for at, index in enumerate(kept)}
        for index in kept:
            editor.origin, type = self._nodes[index].origin, self._nodes[index].type
            whole = type.with_shape((steps.trips, *type.shape))
            loop = loop.with_stack(whole, editor.reshape(index, (1, *type.shape)), row, 0)
        closed = loop.closed({*first.used.difference(stacks, sums), *places.values()})
        given, results = {index: closed.results[at] for index, at in places.items()}, dict(closed.results)
        accumulators = [self._accumulator(at, chain, given) for at, chain in sums.items()]
        wanted = [*(stack.value for stack in stacks.values()), *(x for own in accumulators for x in own.stacked(steps))]
        found = steps.stacks(wanted, given)
        for at, stack in stacks.items():
            editor.origin = self._nodes[first.updates[at]].origin
            results[at] = steps.as_collected(stack, found[stack.value])
        results |= {own.position: final_value(own, steps, found) for own in accumulators}
        return Replacement(results, closed.loop)

    def _accumulator(self, position: int, chain: list[int], stacked: dict[int, int]) -> Accumulator:
        terms = self._terms(position, chain)
        paths = {term: path for term in terms if (path := self._summed_dot(term)) and stacked.keys().isdisjoint(path)}
        return Accumulator(position, chain, terms, paths)
