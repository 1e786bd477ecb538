"""Lets the device choose among extractions of one e-graph."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from egraph_xla.costs.constants import built_in_constants
from egraph_xla.errors import Error
from egraph_xla.ir.graph import Graph
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.measuring.session import Ratio, Session, ratio, runnable_text
from egraph_xla.measuring.versions import versions
from egraph_xla.mlir.program import Program
from egraph_xla.report import Report
from egraph_xla.search.outcome import Decision, Outcome, Variation
from egraph_xla.search.settings import Settings
from egraph_xla.system import cache
from egraph_xla.system.progress import progress_bar

_MARGIN = 1.02  # a challenger's whole interval must lie above 1, and its median above this
_SCREENING, _FINAL = (11, 0.8), (21, 2.5)  # rounds and seconds of a race
_KERNELS = ("convolution", "product", "multiply_add", "reduce", "window", "pooling", "scanned")
_FUSIONS = ("arithmetic", "selection", "indexed", "strided", "padded", "spread")


class Candidate(NamedTuple):
    program: Program
    outcome: Outcome
    variation: Variation


Search = Callable[[Variation], Candidate]


def tune(
    program: Program,
    graph: Graph,
    first: Candidate,
    search: Search,
    settings: Settings,
    inputs: Sequence[Array] | None,
    report: Report,
) -> Candidate:
    """The fastest candidate, which may be the input. If the input cannot be run, the cost model's choice."""
    report.tuning = {"measured": False, "inputs": "made up" if inputs is None else "given", "candidates": []}
    try:
        if inputs is None and any(scope.depends_on_data for scope in graph.scopes):
            raise Error("a loop's length depends on the data, and no inputs were given")
        # Starting JAX and compiling once take some seconds, however small the budget.
        session = Session(program, settings.target, inputs, max(30.0, settings.tune_budget), settings.memory_limit)
        with session.open(), progress_bar(f"tuning {program.name}", settings.tune_budget) as bar:
            rules = [replace(r, status="lost on cost") if r.status == "used" else r for r in first.outcome.rules]
            unchanged = first.outcome._replace(
                graph=graph, differences=[], rules=rules, work=(first.outcome.work[0],) * 2
            )
            tuner = _Tuner(session, Candidate(program, unchanged, Variation()), settings, inputs, report.tuning, bar)
            return tuner.run(first, search)
    except Error as error:
        report.tuning["reason"] = str(error)[:500]
        report.warnings.append(f"not tuned, so the cost model decided: {report.tuning['reason']}")
        return first


def _scaled(settings: Settings, words: Sequence[str], factor: float) -> tuple[tuple[str, float], ...]:
    return tuple(
        (kind, value * factor) for kind, value in settings.constants.items() if any(word in kind for word in words)
    )


def _openings(settings: Settings) -> dict[str, Variation]:
    """Each is what the model would choose if it were wrong in one of the ways that it tends to be."""
    return {
        "bolder": Variation(premium=0.9),
        "library kernels dearer": Variation(1.0, _scaled(settings, _KERNELS, 3)),
        "fusions dearer": Variation(None, _scaled(settings, _FUSIONS, 4)),
        "short rows dearer": Variation(1.0, _scaled(settings, ("scalar_", "narrow_", "short_row", "interleaved"), 5)),
        "joins stored": Variation(None, (("branching", 20 * settings.constants["memory_bytes"]),)),
        "only large gains": Variation(premium=2.5),
        "transposes dearer": Variation(1.0, _scaled(settings, ("transposed", "strided"), 4)),
        "transposes cheaper": Variation(1.0, _scaled(settings, ("transposed", "strided", "interleaved"), 0.25)),
        "built-in costs": Variation(None, tuple(built_in_constants(settings.target).items())),
    }


class _Ban(NamedTuple):
    """Something to undo: all that a rule made, or the changes that it leads at one type."""

    rule: str
    type: TensorType | None = None

    def __str__(self) -> str:
        return f"without {self.rule}" + (f" at {self.type}" if self.type else "")


def _bans(outcome: Outcome) -> dict[_Ban, frozenset[Decision]]:
    """By the time at stake. A rule as a whole counts twice, so that it tends to be tried first."""
    stakes: dict[_Ban, float] = defaultdict(float)
    members: dict[_Ban, set[Decision]] = defaultdict(set)
    for difference in outcome.differences:
        for decision in sorted(difference.decisions):
            local = _Ban(difference.rules[0], min(difference.decisions).type)
            for ban, weight in ((_Ban(decision.rule), 2.0), (local, 1.0)):
                stakes[ban] += weight * max(difference.nanoseconds) / len(difference.decisions)
                members[ban].add(decision)
    floor = 0.005 * sum(stakes.values())
    return {ban: frozenset(members[ban]) for ban in sorted(stakes, key=lambda ban: -stakes[ban]) if stakes[ban] > floor}


class _Entrant(NamedTuple):
    """A candidate as the device knows it."""

    name: str
    text: str
    candidate: Candidate


class _Tuner:
    def __init__(
        self,
        session: Session,
        input: Candidate,
        settings: Settings,
        inputs: Sequence[Array] | None,
        log: dict[str, Any],
        bar: Any,
    ) -> None:
        self._session, self._settings, self._log, self._bar = session, settings, log, bar
        self._started = time.monotonic()
        log["device"] = session.describe()
        log["measured"], log["finite_results"] = True, session.load("input").finite
        self._context = cache.digest(log["device"], versions(), session.text, *(a.tobytes() for a in inputs or ()))
        self._input = self._best = _Entrant("input", session.text, input)
        self._texts = {session.text}

    def run(self, first: Candidate, search: Search) -> Candidate:
        self._challenge("cost model", first)
        longest = 0.0
        for name, variation in self._variations(first):
            began = time.monotonic()
            self._bar.update(min(began - self._started, self._settings.tune_budget) - self._bar.n)
            if began + longest + 2 * _FINAL[1] > self._started + self._settings.tune_budget:
                break
            try:
                self._challenge(name, search(variation))
            except Error as error:
                self._log["candidates"].append({"name": name, "dropped": str(error)[:300]})
            longest = max(longest, time.monotonic() - began)
        # The screening picked the luckiest of many, so the winner is timed afresh.
        final = Ratio(1.0, 1.0, 1.0)
        if self._best is not self._input:
            final = self._measured(self._best, self._input, _FINAL)
        winner = self._best if _wins(final) else self._input
        self._log.update(winner=winner.name, speedup=1.0 if winner is self._input else final.median)
        return winner.candidate

    def _variations(self, first: Candidate) -> Iterator[tuple[str, Variation]]:
        yield from _openings(self._settings).items()
        tried: set[tuple[_Ban, frozenset[Decision]]] = set()
        while True:
            # If nothing has won yet, parts of the model's choice still might.
            base = first if self._best is self._input else self._best.candidate
            untried = [item for item in _bans(base.outcome).items() if item not in tried]
            if not untried:
                return
            tried.add(untried[0])
            ban, decisions = untried[0]
            yield str(ban), base.variation._replace(banned=base.variation.banned | decisions)

    def _challenge(self, name: str, candidate: Candidate) -> None:
        text = runnable_text(candidate.program)
        if text in self._texts:
            return
        self._texts.add(text)
        entrant = _Entrant(f"{len(self._texts) - 1}: {name}", text, candidate)
        try:
            measured = self._measured(entrant, self._best, _SCREENING)
        except Error as error:
            self._log["candidates"].append({"name": entrant.name, "dropped": str(error)[:300]})
            return
        self._log["candidates"].append({"name": entrant.name, "against": self._best.name, "speedup": measured.median})
        if _wins(measured):
            self._best = entrant
        self._session.keep_only(self._best.name)

    def _load(self, entrant: _Entrant) -> None:
        loaded = self._session.load(entrant.name, entrant.text)
        if not self._session.agrees(entrant.name):
            self._session.keep_only(self._best.name)
            raise Error(f"its results differ from the input's by {loaded.error:.1e}")

    def _measured(self, entrant: _Entrant, rival: _Entrant, race: tuple[int, float]) -> Ratio:
        key = cache.digest("race", self._context, entrant.text, rival.text, race)
        stored = cache.get(key)
        if stored:
            return Ratio(*json.loads(stored))
        for own in (entrant, rival):
            if not self._session.has(own.name):
                self._load(own)
        measured = ratio(*self._session.race([rival.name, entrant.name], *race))
        cache.put(key, json.dumps(measured).encode())
        return measured


def _wins(measured: Ratio) -> bool:
    return measured.low > 1 and measured.median > _MARGIN
