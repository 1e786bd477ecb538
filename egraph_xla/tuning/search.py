"""The tuner's one loop: a best-first search over sets of changes, against a deadline."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Protocol

from egraph_xla.errors import Error
from egraph_xla.ir.graph import Graph
from egraph_xla.search.patches import CycleError
from egraph_xla.tuning import bounds, policy
from egraph_xla.tuning.bounds import Refusal
from egraph_xla.tuning.change import Candidate, Change, Config, Move, Status, in_order, refuse, with_changes
from egraph_xla.tuning.measure import Measurer
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.timing import Comparison
from egraph_xla.tuning.whole_worker import INPUT

FIRST, IN_KERNELS, WITHOUT_RULES = "cut-outs", "kernels", "kernels alone"
AS_WRITTEN = Candidate(INPUT, Config(), 1.0)


class Neighbourhood(Protocol):
    def graph(self, config: Config) -> Graph: ...

    def moves(self, best: Candidate) -> Iterable[Move]: ...

    def stake(self, changes: Iterable[Change]) -> float:
        """Their share of the time."""


class Search:
    def __init__(self, space: Neighbourhood, measurer: Measurer, budget: float, log: dict[str, Any]) -> None:
        """With a `budget` in seconds, every move may run until then."""
        self._space, self._measurer, self._budget, self._log = space, measurer, budget, log
        self._halves: list[Move] = []  # of bundles that failed
        self._taken: set[str] = set()
        self._known: dict[Graph, Refusal] = {}

    def run(self, favoured: Config, name: str = FIRST) -> Candidate:
        best = self._after(Move(name, 1.0, lambda _: favoured, is_favoured=True), AS_WRITTEN)
        while move := self._next(best):
            best = self._after(move, best)
        return self._confirmed(best)

    def _next(self, best: Candidate) -> Move | None:
        if not self._has_time_for(1.0):  # listing the moves takes time too
            return None
        moves = [*self._halves, *(self._space.moves(best) if self._measurer.can_time else ())]
        move = max((own for own in moves if own.name not in self._taken), key=lambda own: own.value, default=None)
        return move if move and self._has_time_for(move.value) else None

    def _has_time_for(self, value: float) -> bool:
        seconds = policy.AT_LENGTH if value >= policy.LARGE_VALUE else policy.BRIEFLY * (value >= policy.LEAST_VALUE)
        return self._measurer.seconds_left(max(seconds, self._budget)) >= 0

    def _after(self, move: Move, best: Candidate) -> Candidate:
        """The best program once `move` has been tried."""
        self._taken.add(move.name)
        try:
            config = move.build(best.config)
            if config == best.config and move.name != FIRST:
                return best
            graph = self._space.graph(config)
        except (Error, CycleError) as error:
            self._note(move.name, best, dropped=str(error)[:300] or "its changes do not fit together")
            return best
        added, found = config - best.config, self._known.get(graph) or self._judged(move, config, graph, best)
        for change in added:
            change.was_raced = True
        if isinstance(found, Refusal):
            self._known[graph] = found
            self._halves += self._bisected(move, added, found)
            return best
        self._known[graph] = Refusal("no clear gain", f"it is the same program as {move.name}")
        refuse(best.config, best.config - config, "measured slower")
        for change in () if move.is_favoured else (own for own in added if own.support.verdict == "predicted"):
            change.support = Status("measured")
        self._measurer.discard(best.name)
        return found

    def _judged(self, move: Move, config: Config, graph: Graph, best: Candidate) -> Candidate | Refusal:
        found: Candidate | Refusal
        try:
            found = self._raced(move, config, graph, best)
        except Error as error:
            found = Refusal("not timed", str(error)[:300])
        if isinstance(found, Refusal):
            self._note(move.name, best, dropped=found.reason)
            self._measurer.discard(move.name)
        else:
            self._note(move.name, best, speedup=found.speedup and found.speedup / (best.speedup or 1))
        return found

    def _raced(self, move: Move, config: Config, graph: Graph, best: Candidate) -> Candidate | Refusal:
        needed = bounds.gain_needed(self._measurer, move.name, graph, config)
        if isinstance(needed, Refusal):
            return needed
        if not self._measurer.can_time:
            return Candidate(move.name, config)
        rule = policy.FOR_A_CLOSE_RACE if self._budget else policy.FOR_A_CHALLENGER
        rule = policy.FOR_THE_FAVOURED if move.is_favoured else rule
        found, so_far = self._measurer.compare(best.name, move.name, rule), best.speedup or 1.0
        median, low, high = found.speedup
        if needed and low * so_far < needed.gain:
            return needed.refusal
        if not passes(found, rule, all(change.is_plain for change in config)):
            return Refusal("measured slower" if high < 1 else "no clear gain", f"it runs at {median:.2f}x")
        return Candidate(move.name, config, median * so_far)

    def _bisected(self, move: Move, bundle: Config, refusal: Refusal) -> Iterator[Move]:
        """The likeliest causes go in the second half. A change takes the blame for wrong values only by itself."""
        is_wrong = refusal.verdict == "other results"
        refuse(bundle, bundle, "not timed" if is_wrong and len(bundle) > 1 else refusal.verdict)
        if len(bundle) < 2 or refusal is bounds.SAME or (not is_wrong and all(change.is_plain for change in bundle)):
            return
        suspicion = {change: bounds.suspicion(change, refusal) for change in in_order(bundle)}
        ranked = sorted(suspicion, key=lambda change: -suspicion[change])
        totals = list(itertools.accumulate(suspicion[change] for change in ranked))
        cut = min(len(ranked) - 1, 1 + sum(total < totals[-1] / 2 for total in totals))
        for part, half in enumerate((ranked[cut:], ranked[:cut]), 1):
            value = move.value if is_wrong else policy.EVEN_CHANCE * min(move.value, self._space.stake(half))
            name = f"{move.name}{'.' if move in self._halves else ', part '}{part}"
            yield Move(name, value, partial(with_changes, changes=half), move.is_favoured)

    def _confirmed(self, best: Candidate) -> Candidate:
        """The winner was the luckiest of several, so it meets the input afresh."""
        if best.speedup is None or best is AS_WRITTEN:
            return best
        entry = next(own for own in self._log["candidates"] if own["name"] == best.name)
        with contextlib.suppress(Error):
            if entry["against"] != INPUT:
                speedup = self._measurer.compare(INPUT, best.name, policy.FOR_A_CHALLENGER).speedup.median
                self._note(best.name, AS_WRITTEN, speedup=speedup)
                best = best._replace(speedup=speedup)
        if (best.speedup or 1) >= policy.LEAST_GAIN or all(change.is_plain for change in best.config):
            return best
        refuse(best.config, best.config, "no clear gain")
        return AS_WRITTEN

    def _note(self, name: str, rival: Candidate, **outcome: Any) -> None:
        self._log["candidates"].append({"name": name, "against": rival.name, **outcome})


def passes(comparison: Comparison, rule: StoppingRule, is_plain: bool) -> bool:
    """Plain changes stay unless they are shown to lose. Others go if a busy machine leaves any doubt."""
    median, low, high = comparison.speedup
    if rule.bar > 1:
        return low > 1 and median > rule.bar
    return median >= rule.bar or high >= 1 if is_plain else (low if comparison.busy else median) >= rule.bar
