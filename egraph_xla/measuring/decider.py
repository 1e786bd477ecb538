"""Decides what to keep of the search's proposals: by measurement where it can, and else by the cost model."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

from egraph_xla.costs.constants import built_in_constants
from egraph_xla.costs.model import CostModel
from egraph_xla.errors import Error
from egraph_xla.measuring.device import Device, describe
from egraph_xla.measuring.guard import Entrant, Guard, Refusal
from egraph_xla.measuring.plans import Plan, Planner
from egraph_xla.measuring.subject import Decided, Subject
from egraph_xla.measuring.timing import Terms
from egraph_xla.measuring.trials import Trials, is_promising, work_removed
from egraph_xla.measuring.tuner import search_longer, wins
from egraph_xla.measuring.whole_worker import INPUT
from egraph_xla.report import Verdict
from egraph_xla.restructuring.catalogue import ONE_KERNEL, STORE_REDUCED, SUM_IN_BLOCKS
from egraph_xla.restructuring.kernels import calls_in_the_way
from egraph_xla.search import caution
from egraph_xla.search.outcome import CUT_SHORT, Choice, Proposal, Ruling, Variation, outcome_of
from egraph_xla.search.patches import CycleError, patched

_TOO_SHORT_TO_TIME = 3e4  # predicted nanoseconds; a call itself takes about as long
_GENEROUS, _BOLD = 1.02, 0.7  # premiums on new ops
# Seconds. Together they keep a first call within about 30 s more, unless XLA itself compiles the program slowly.
_FOR_TRIALS, _FOR_LARGE_STAKES, _FOR_COMPILING, _FOR_A_RUN, _IN_ALL = 2.0, 6.0, 20.0, 4.0, 23.0
_FOR_MORE = 9.0  # seconds from the start, within which a second program may race
_REMATCH = Terms(bar=1.03, turn_seconds=0.015, rounds=31, seconds=1.0)
_HEAD_START_NODES = 300  # from here on, the input is compiled while the search runs
# A restructuring of this share of the predicted time may race until this second.
_LARGE_SHARE, _FOR_A_LARGE_SHARE = 0.3, 26.0
_DEAR_CALLS = (("solver_launch", 1e6),)
_CLEAR_GAIN, _UNGUARDED_GAIN, _SECOND_ENTRANT, _LEAST_GAIN = 1.3, 2.0, 1.06, 1.02


def decide(subject: Subject) -> Decided:
    settings = subject.settings
    if not settings.measures:
        return _by_model(subject)
    log: dict[str, Any] = {"measured": False, "inputs": "made up" if subject.inputs is None else "given"}
    log |= {"candidates": [], "busy": False}
    try:
        log["device"] = describe(settings.target)
    except Error as error:
        decided = _by_model(subject)._replace(log=log | {"reason": str(error)})
    else:
        models = map(CostModel, (settings.constants, built_in_constants(settings.target)))
        if not settings.tune_budget and all(sum(m.node_times(subject.graph)) < _TOO_SHORT_TO_TIME for m in models):
            return _by_model(subject)._replace(log=log | {"reason": "it is too short to time"})
        with Device(settings.target, settings.memory_limit, subject.on_step, subject.deadline) as device:
            decided = _Measurer(subject, device, log).decide()
    if settings.tune_budget and decided.log and not decided.log["measured"] and "reason" in decided.log:
        return decided._replace(warnings=(f"the whole program was not tuned: {decided.log['reason']}",))
    return decided


def _by_model(subject: Subject) -> Decided:
    proposal = subject.propose(Variation())
    choice = caution.cautious_choice(subject.graph, proposal, CostModel(subject.settings.constants))
    planner = Planner(subject)
    return Decided(planner.reported(outcome_of(subject.graph, proposal, choice), choice, planner.sure(choice)))


class _Measurer:
    def __init__(self, subject: Subject, device: Device, log: dict[str, Any]) -> None:
        self._subject, self._device, self._log, self._started = subject, device, log, time.monotonic()
        self._graph, self._budget = subject.graph, subject.settings.tune_budget
        self._planner = Planner(subject)
        self._guard: Guard | None = None
        with self._noting_why_not():
            device.worker()  # it starts meanwhile
            self._guard = Guard(subject, self._planner, device, log, max(_FOR_COMPILING, self._budget))
            if len(self._graph.nodes) >= _HEAD_START_NODES:
                device.in_background(self._guard.compile_input)
        self._trials = Trials(self._graph, subject.settings, device, subject.on_step)

    @contextlib.contextmanager
    def _noting_why_not(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._guard, self._log["reason"] = None, str(error)[:500]

    def _in(self, seconds: float) -> float:
        return min(time.monotonic() + seconds, self._subject.deadline)

    def decide(self) -> Decided:
        proposal = self._subject.propose(Variation(_GENEROUS))
        choice = self._by_trials(proposal)
        self._trials.precede_a_race = False
        best = Entrant("cut-outs", choice)
        # Plain changes are safe, except that XLA compiles a loop as a whole, and may take another path for it.
        has_loops = any(scope.trips > 1 for scope in self._graph.scopes)
        if choice.rewrites or self._budget or has_loops or self._planner.could_change(choice):
            best = self._with_sums_in_blocks(self._with_loops_free_of_calls(self._guarded(choice)))
            best = self._with_more_restructurings(self._without_needless_storing(best))
        best = self._with_the_doubtful(best, proposal)
        if self._budget:
            guard = self._guard if self._guard and self._guard.can_run else None
            best = search_longer(self._subject, self._trials, guard, best, self._log, self._started + self._budget)
        if not _is_worth_its_risk(best):
            self._planner.verdicts.update(dict.fromkeys(best.plan, "no clear gain"))
            best = _as_written(best.choice, "no clear gain")
        trials, log = self._trials, self._log
        log |= {"winner": best.name, "speedup": best.speedup, "busy": log["busy"] or trials.was_busy}
        log["cutouts"] = {"timed": trials.timed, "remembered": trials.remembered}
        by = "measurement" if log["measured"] or trials.timed or trials.remembered else "model"
        if by == "model":
            log.setdefault("reason", "no change was large enough to time")
        outcome = self._planner.reported(outcome_of(self._graph, proposal, best.choice), best.choice, best.plan)
        return Decided(outcome, best.name == INPUT, by, log)

    def _by_trials(self, first: Proposal) -> Choice:
        budget = caution.op_budget(self._graph, is_guarded=bool(self._guard))
        proposed = caution.within_ops(caution.as_proposed(first), budget)
        plain = Choice({patch: ruling for patch, ruling in proposed.kept.items() if patch.is_plain}, proposed.declined)
        left = math.inf
        if proposed.rewrites and (guard := self._started_guard()):
            self._trials.precede_a_race = guard.can_run
            left = self._started + _IN_ALL + self._budget - time.monotonic() - guard.seconds_for_an_entrant
        deadlines = self._in(min(_FOR_TRIALS, left)), self._in(min(_FOR_LARGE_STAKES, left))
        choice = self._trials.improve(plain, proposed.rewrites, deadlines, trust=True)
        # What lost may have a runner-up, and what the model thinks a little worse may be better.
        for premium in (_GENEROUS, _BOLD):
            lost = [patch for patch, ruling in choice.declined.items() if ruling.verdict != "not timed"]
            if time.monotonic() + first.extraction_seconds > deadlines[0] or first.stop_reason in CUT_SHORT:
                break
            if lost or premium == _BOLD:
                banned = frozenset().union(*(patch.decisions for patch in lost))
                banned = banned.difference(*(patch.decisions for patch in choice.kept))
                choice = self._with_another(choice, Variation(premium, banned=banned), deadlines)
        return choice

    def _with_another(self, choice: Choice, variation: Variation, deadlines: tuple[float, float]) -> Choice:
        budget = caution.op_budget(self._graph, is_guarded=bool(self._guard))
        try:
            offered = caution.within_ops(caution.as_proposed(self._subject.propose(variation)), budget).rewrites
            if offered:
                self._device.wait()
            improved = caution.within_ops(self._trials.improve(choice, offered, deadlines, trust=False), budget)
            patched(self._graph, improved.kept)
        except (Error, CycleError):
            return choice
        return improved

    def _has_time_for_an_entrant(self, guard: Guard, seconds: float) -> bool:
        deadline = min(self._started + seconds, self._subject.deadline)
        return time.monotonic() + guard.seconds_for_an_entrant <= deadline

    def _challenged(self, guard: Guard, best: Entrant, name: str, choice: Choice, plan: Plan) -> Entrant | Refusal:
        """The challenger, if it clearly beats the best so far."""
        try:
            found = guard.admit(name, choice, plan)
            if isinstance(found, Refusal):
                return found
            is_ahead = (found.speedup or 0) > _SECOND_ENTRANT * (best.speedup or 1)
            if is_ahead and wins(guard.duel(best.name if best.speedup else INPUT, name, _REMATCH)):
                return found
        except Error as error:
            return Refusal("not timed", str(error))
        return Refusal("no clear gain", "it does not beat the best so far")

    def _with_loops_free_of_calls(self, best: Entrant) -> Entrant:
        """One small matrix is solved faster inline only if its loop then becomes one kernel, which no cut-out shows."""
        guard, (kept, declined) = self._guard, best.choice
        calls = calls_in_the_way(self._graph).difference(*(patch.removed for patch in kept))
        if not (calls and guard and guard.can_run and self._has_time_for_an_entrant(guard, _FOR_A_LARGE_SHARE)):
            return best
        try:
            offered = self._subject.propose(Variation(_GENEROUS, _DEAR_CALLS)).patches
            inline = {patch: Ruling("predicted") for patch in offered if not calls.isdisjoint(patch.removed)}
            gone = {old for patch in inline for old in work_removed(self._graph, patch)}
            others = {p: own for p, own in kept.items() if p.is_plain or gone.isdisjoint(work_removed(self._graph, p))}
            choice = Choice(others | inline, {p: own for p, own in declined.items() if calls.isdisjoint(p.removed)})
            plan = self._planner.sure(choice) | {ONE_KERNEL}
        except (Error, CycleError):
            return best
        found = self._challenged(guard, best, "with small matrices inline", choice, plan) if inline else best
        return best if isinstance(found, Refusal) else found

    def _with_sums_in_blocks(self, best: Entrant) -> Entrant:
        """It starts from the region as written, since rewrites for whole arrays often hide the axis to cut."""
        guard, planner = self._guard, self._planner
        if not (guard and guard.can_run and self._has_time_for_an_entrant(guard, _FOR_A_LARGE_SHARE)):
            return best
        if SUM_IN_BLOCKS in planner.verdicts or not (choice := planner.making_room_for(SUM_IN_BLOCKS, best.choice)):
            return best
        found = self._challenged(guard, best, SUM_IN_BLOCKS, choice, planner.sure(choice) | {SUM_IN_BLOCKS})
        planner.verdicts[SUM_IN_BLOCKS] = found.verdict if isinstance(found, Refusal) else "measured"
        return best if isinstance(found, Refusal) else found

    def _without_needless_storing(self, best: Entrant) -> Entrant:
        """Where the whole gains next to nothing, storing what is reduced may have cost what the rest has won."""
        guard, is_in_doubt = self._guard, STORE_REDUCED in best.plan and (best.speedup or 1) < _SECOND_ENTRANT
        if not (is_in_doubt and guard and guard.can_run and self._has_time_for_an_entrant(guard, _IN_ALL)):
            return best
        found = self._challenged(guard, best, "without storing", best.choice, best.plan - {STORE_REDUCED})
        if isinstance(found, Refusal):
            return best
        self._planner.verdicts[STORE_REDUCED] = "measured slower"
        return found

    def _with_more_restructurings(self, best: Entrant) -> Entrant:
        """Each of those that often lose has a race of its own."""
        guard, planner = self._guard, self._planner
        briefly, at_length = (seconds + self._budget / 2 for seconds in (_FOR_MORE, _FOR_A_LARGE_SHARE))
        while guard and guard.can_run and self._has_time_for_an_entrant(guard, at_length):
            if not (options := planner.options(best.choice, best.plan)):
                break
            name, share = options[0]
            if not self._has_time_for_an_entrant(guard, at_length if share >= _LARGE_SHARE else briefly):
                break
            found = self._challenged(guard, best, f"{best.name}, {name}", best.choice, best.plan | {name})
            planner.verdicts[name] = found.verdict if isinstance(found, Refusal) else "measured"
            best = best if isinstance(found, Refusal) else found
        return best

    def _with_the_doubtful(self, best: Entrant, proposal: Proposal) -> Entrant:
        """A change that does nothing for its cut-out can still let XLA fuse the whole in a better way."""
        kept, declined = best.choice
        taken = {old for patch in kept for old in patch.replaces}
        doubtful = {
            patch: Ruling("predicted")
            for patch in proposal.patches
            if patch in declined and declined[patch].verdict == "no clear gain" and is_promising(patch)
            if taken.isdisjoint(patch.replaces)
        }
        guard = self._guard
        if not (doubtful and guard and guard.can_run and self._has_time_for_an_entrant(guard, _FOR_MORE)):
            return best
        choice = Choice(kept | doubtful, {patch: own for patch, own in declined.items() if patch not in doubtful})
        found = self._challenged(guard, best, "with the doubtful changes", choice, best.plan)
        return best if isinstance(found, Refusal) else found

    def _started_guard(self) -> Guard | None:
        self._device.wait()
        with self._noting_why_not():
            if self._guard:
                self._guard.start(max(_FOR_A_RUN, self._budget / 8))
        return self._guard

    def _guarded(self, choice: Choice) -> Entrant:
        """The most of `choice` that holds up as a whole."""
        self._started_guard()
        if not (self._guard and self._guard.can_run):
            untimed = [patch for patch in choice.rewrites if choice.kept[patch].verdict == "predicted"]
            weak = [patch for patch in untimed if patch.nanoseconds[0] < _UNGUARDED_GAIN * patch.nanoseconds[1]]
            choice = choice.without(weak, "not timed")
        if not self._guard:
            choice = caution.within_ops(choice, caution.op_budget(self._graph, is_guarded=False))
            choice = caution.within_memory(self._graph, choice)
            return Entrant("cut-outs", choice, None, self._planner.sure(choice))
        name, attempt, plan = "cut-outs", 1, self._planner.sure(choice)
        while True:
            began = time.monotonic()
            found = self._guard.admit(name, choice, plan)
            if isinstance(found, Entrant):
                return found
            seconds, attempt = time.monotonic() - began, attempt + 1
            # Undoing changes one by one gains little, and could use up the time of this race, which may gain much.
            if attempt == 2 and (blocks := self._with_sums_in_blocks(Entrant(INPUT, choice))).speedup:
                return blocks
            is_late = time.monotonic() + seconds > min(self._started + _IN_ALL, self._subject.deadline)
            if is_late or not (choice.rewrites or plan):
                return _as_written(choice, found.verdict)
            # Restructurings go first, since no cut-out has spoken for them, and before them all the one that
            # loses most often. Each may yet win a race of its own.
            choice = choice if plan else _less_of(choice, found)
            plan = plan - {STORE_REDUCED} if STORE_REDUCED in plan else Plan()
            name = f"cut-outs, attempt {attempt}" if choice.rewrites else "plain changes"


def _is_worth_its_risk(best: Entrant) -> bool:
    """A program that only ties its race may lose a few percent on other inputs, or in another process."""
    return best.speedup is None or best.speedup >= _LEAST_GAIN or not (best.choice.rewrites or best.plan)


def _as_written(choice: Choice, verdict: Verdict) -> Entrant:
    choice = choice.without([patch for patch in choice.kept if not patch.is_forced], verdict)
    return Entrant("forced changes", choice) if choice.kept else Entrant(INPUT, choice, 1.0)


def _less_of(choice: Choice, refusal: Refusal) -> Choice:
    """Without the likeliest causes of a refusal, or failing that without all but the plain changes."""
    if refusal.verdict == "refused for memory":
        largest = max(map(caution.largest_new_value, choice.rewrites))
        least = min(largest, refusal.excess_bytes) / 2
        suspects = [patch for patch in choice.rewrites if caution.largest_new_value(patch) >= least]
    elif refusal.verdict == "refused for compile time":
        kept = caution.within_ops(choice, caution.added_ops(choice.rewrites) // 2).kept
        suspects = [patch for patch in choice.rewrites if patch not in kept]
    else:
        suspects = [patch for patch in choice.rewrites if (choice.kept[patch].speedup or 0) < _CLEAR_GAIN]
    return choice.without(suspects or choice.rewrites, refusal.verdict)
