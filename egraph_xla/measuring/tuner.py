"""The longer search of `tune=True`. It starts from the default's result, and leaves it only for a faster one."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from egraph_xla.costs.constants import built_in_constants
from egraph_xla.errors import Error
from egraph_xla.measuring.guard import Entrant, Guard
from egraph_xla.measuring.plans import Plan
from egraph_xla.measuring.subject import Subject
from egraph_xla.measuring.timing import Duel, Terms
from egraph_xla.measuring.trials import Trials
from egraph_xla.search import caution
from egraph_xla.search.outcome import Choice, Variation
from egraph_xla.search.patches import CycleError, Patch, patched
from egraph_xla.search.settings import Settings

# A close race goes on until it is decided, so that a gain of a few percent is not lost in a short one's noise.
_CHALLENGE = Terms(bar=1.015, turn_seconds=0.02, rounds=61, seconds=3.0)
_KERNELS = ("convolution", "product", "multiply_add", "reduce", "window", "pooling", "scanned")
_FUSIONS = ("arithmetic", "selection", "indexed", "strided", "padded", "spread")


def search_longer(
    subject: Subject, trials: Trials, guard: Guard | None, default: Entrant, log: dict[str, Any], deadline: float
) -> Entrant:
    """Without a guard to race whole programs, cut-outs alone decide."""
    tuner, longest = _Tuner(subject, trials, guard, default, log), 0.0
    began = time.monotonic()
    for name, choice, plan in tuner.challengers(deadline - 2 * _CHALLENGE.seconds):
        with contextlib.suppress(Error, CycleError):
            tuner.challenge(name, choice, plan)
        longest, began = max(longest, time.monotonic() - began), time.monotonic()
        if began + longest + _CHALLENGE.seconds > deadline:
            break
    # The winner was the luckiest of many, so it is timed afresh.
    with contextlib.suppress(Error):
        if not guard or tuner.best is default or wins(guard.duel(default.name, tuner.best.name, _CHALLENGE)):
            return tuner.best
    return default


class _Tuner:
    def __init__(
        self, subject: Subject, trials: Trials, guard: Guard | None, default: Entrant, log: dict[str, Any]
    ) -> None:
        self._subject, self._trials, self._guard, self._log = subject, trials, guard, log
        self.best = self._default = default

    def challengers(self, deadline: float) -> Iterator[tuple[str, Choice, Plan]]:
        for name in sorted(self.best.plan) if self._guard else ():
            yield f"without {name}", self.best.choice, self.best.plan - {name}
        budget = caution.op_budget(self._subject.graph, is_guarded=bool(self._guard))
        for name, variation in _openings(self._subject.settings).items():
            if time.monotonic() > deadline:
                return
            try:
                whole = caution.within_ops(caution.as_proposed(self._subject.propose(variation)), budget)
            except Error as error:
                self._log["candidates"].append({"name": name, "dropped": str(error)[:300]})
                continue
            parts = self._trials.improve(self.best.choice, whole.rewrites, (deadline, deadline), trust=False)
            if parts.kept != self.best.choice.kept:
                yield f"parts of {name}", caution.within_ops(parts, budget), self.best.plan
            # Changes that lose one by one can win together, as those of a layout do.
            if self._guard:
                yield name, whole, self.best.plan
        for rule, patches in _by_leading_rule(self.best.choice).items() if self._guard else ():
            yield f"without {rule}", self.best.choice.without(patches, "measured slower"), self.best.plan

    def challenge(self, name: str, choice: Choice, plan: Plan) -> None:
        if not self._guard:
            patched(self._subject.graph, choice.kept)
            self.best = Entrant(name, caution.within_memory(self._subject.graph, choice), None, plan)
            return
        entrant = self._guard.admit(name, choice, plan)
        if isinstance(entrant, Entrant):
            duel = self._guard.duel(self.best.name, name, _CHALLENGE)
            self._log["candidates"].append({"name": name, "against": self.best.name, "speedup": duel.speedup.median})
            loser, self.best = (self.best, entrant) if wins(duel) else (entrant, self.best)
            if loser is not self._default:
                self._guard.session.unload(loser.name)


def wins(duel: Duel) -> bool:
    return duel.speedup.low > 1 and duel.speedup.median > _CHALLENGE.bar


def _by_leading_rule(choice: Choice) -> dict[str, list[Patch]]:
    """The most time at stake first."""
    groups: dict[str, list[Patch]] = defaultdict(list)
    for patch in choice.rewrites:
        groups[next(iter(patch.rules), "the changes that no rule made")].append(patch)
    return dict(sorted(groups.items(), key=lambda item: -sum(max(patch.nanoseconds) for patch in item[1])))


def _scaled(settings: Settings, words: Sequence[str], factor: float) -> tuple[tuple[str, float], ...]:
    return tuple(
        (kind, value * factor) for kind, value in settings.constants.items() if any(word in kind for word in words)
    )


def _openings(settings: Settings) -> dict[str, Variation]:
    """Each is what the model would choose if it were wrong in one of the ways that it tends to be."""
    return {
        "cost model": Variation(),
        "bolder": Variation(premium=0.9),
        "library kernels dearer": Variation(1.0, _scaled(settings, _KERNELS, 3)),
        "fusions dearer": Variation(None, _scaled(settings, _FUSIONS, 4)),
        "short rows dearer": Variation(1.0, _scaled(settings, ("scalar_", "narrow_", "short_row", "interleaved"), 5)),
        "joins stored": Variation(None, (("branching", 20 * settings.constants["memory_bytes"]),)),
        "transposes dearer": Variation(1.0, _scaled(settings, ("transposed", "strided"), 4)),
        "transposes cheaper": Variation(1.0, _scaled(settings, ("transposed", "strided", "interleaved"), 0.25)),
        "built-in costs": Variation(None, tuple(built_in_constants(settings.target).items())),
    }
