"""Holds a whole program against the input: its memory, its compile time, its results and its speed."""

import math
import time
from typing import Any, NamedTuple

from egraph_xla.errors import Error, OptimizationError
from egraph_xla.ir.graph import RESULT
from egraph_xla.measuring.device import Device
from egraph_xla.measuring.plans import Plan, Planner
from egraph_xla.measuring.session import Session
from egraph_xla.measuring.subject import Subject
from egraph_xla.measuring.timing import Duel, Terms
from egraph_xla.measuring.whole_worker import INPUT, Compiled
from egraph_xla.report import Verdict
from egraph_xla.search.outcome import Choice
from egraph_xla.search.patches import CycleError
from egraph_xla.system.machine import available_memory
from egraph_xla.system.worker import WorkerFailure

_MEMORY_GROWTH, _MEMORY_SLACK = 1.3, 32 << 20
_LARGE_GAIN, _MEMORY_GROWTH_FOR_LARGE_GAIN = 2.3, 2.0  # the gain should still be 2x on another run
_COMPILE_GROWTH, _COMPILE_SLACK = 2.6, 1.7  # a little inside the 3x plus 2 s that is promised
_MOST_NODES, _MOST_CONSTANT_BYTES = 20_000, 1 << 28
_NO_SLOWER = Terms(bar=0.98, turn_seconds=0.015, rounds=31, seconds=1.2)
_DRAWN_BYTES_PER_SECOND = 1e8


class Refusal(NamedTuple):
    verdict: Verdict
    reason: str
    excess_bytes: float = 0.0


class Entrant(NamedTuple):
    name: str
    choice: Choice
    speedup: float | None = None  # over the input, if it was raced
    plan: Plan = Plan()


class Guard:
    """Raises Error if the input may not be, or cannot be, compiled on its own."""

    def __init__(self, subject: Subject, planner: Planner, device: Device, log: dict[str, Any], seconds: float) -> None:
        nodes = subject.graph.nodes
        constants = sum(len(node.attrs[-1].data) for node in nodes if node.op in ("Constant", "ClosedOver"))
        opaque = ((node.type, nodes[node.args[0]].attrs[1].name) for node in nodes if node.op == RESULT)
        constants += sum(type.nbytes for type, name in opaque if name == "stablehlo.constant")
        if len(nodes) > _MOST_NODES or subject.program.payloads or constants > _MOST_CONSTANT_BYTES:
            raise OptimizationError("it is too large to compile twice more")
        self._subject, self._planner, self._device, self._log = subject, planner, device, log
        self.session = Session(subject.program, device, subject.inputs, seconds, subject.graph)
        self._names: dict[str, str] = {}
        self._is_finite = self._has_started = False
        self.can_run = False

    def compile_input(self) -> Compiled:
        return self.session.compile(INPUT)

    def start(self, seconds: float) -> None:
        """Runs the input, if that takes about `seconds` at most. If not, later checks only compile."""
        if self._has_started:
            return
        self._input = input = self.compile_input()
        self._has_started = True
        try:
            if 3 * input.peak_bytes > min(self._device.memory, available_memory()):
                raise OptimizationError("it needs too much memory to run twice")
            self.session.start(seconds + (input.peak_bytes - input.temporary_bytes) / _DRAWN_BYTES_PER_SECOND)
            self._is_finite = self._log["finite_results"] = self.session.check(INPUT).finite
            self.can_run = self._planner.is_raced = True
        except Error as error:
            self._log["reason"] = f"the input was not run to its end: {error}"[:500]

    @property
    def seconds_for_an_entrant(self) -> float:
        return self._input.seconds + 2 * _NO_SLOWER.seconds

    def admit(self, name: str, choice: Choice, plan: Plan) -> Entrant | Refusal:
        """The entrant, if it is no slower than the input and keeps the other bounds."""
        self._subject.on_step("timing the whole program")
        try:
            text = self.session.text_of(self._subject.lowered(self._planner.graph(choice, plan)))
        except CycleError:
            return Refusal("not timed", "its changes do not fit together")
        if text in self._names:
            return Refusal("no clear gain", f"it is the same program as {self._names[text]}")
        self._names[text] = name
        self.session.add(name, text)
        try:
            found = self._judged(name, choice, plan)
        except Error as error:
            found = Refusal("not timed", str(error)[:300])
        entry = {"dropped": found.reason} if isinstance(found, Refusal) else {"speedup": found.speedup}
        self._log["candidates"].append({"name": name, "against": INPUT, **entry})
        if isinstance(found, Refusal):
            self.session.unload(name)
        return found

    def _judged(self, name: str, choice: Choice, plan: Plan) -> Entrant | Refusal:
        input, is_plain = self._input, not (choice.rewrites or plan)
        allowed = math.inf if is_plain else _COMPILE_GROWTH * input.seconds + _COMPILE_SLACK
        too_slow = Refusal("refused for compile time", f"XLA takes over {allowed:.1f} s to compile it")
        try:
            compiled = self.session.compile(name, min(allowed + 2, 2 * self.session.seconds))
        except WorkerFailure as failure:
            if failure.cause != "time limit":
                raise
            return too_slow
        if compiled.seconds > allowed:
            return too_slow
        excess = compiled.temporary_bytes - _MEMORY_GROWTH * input.temporary_bytes - _MEMORY_SLACK
        sizes = f"{compiled.temporary_bytes >> 20} MiB of temporaries, and the input {input.temporary_bytes >> 20}"
        too_large = Refusal("refused for memory", f"it needs {sizes}", excess)
        may_earn_it = self.can_run and compiled.temporary_bytes <= _MEMORY_GROWTH_FOR_LARGE_GAIN * input.temporary_bytes
        if excess > 0 and not may_earn_it:
            return too_large
        if not self.can_run:
            return Entrant(name, choice, None, plan)
        if self._is_finite and (choice.kept or plan) and not self.session.agrees(name):
            return Refusal(
                "other results", f"its results differ from the input's by {self.session.check(name).error:.1e}"
            )
        self._log |= {"chaotic_results": chaotic} if (chaotic := self.session.chaotic_results) else {}
        duel = self.duel(INPUT, name, _NO_SLOWER)
        self._log.update(measured=True, input_seconds=duel.seconds)
        if excess > 0 and duel.speedup.low < _LARGE_GAIN:
            return too_large
        if not is_no_slower(duel, is_plain):
            return Refusal("measured slower", f"it runs at {duel.speedup.median:.2f}x")
        return Entrant(name, choice, duel.speedup.median, plan)

    def duel(self, rival: str, name: str, terms: Terms) -> Duel:
        seconds = max(0.0, min(terms.seconds, self._subject.deadline - time.monotonic()))
        found = self.session.duel(rival, name, terms._replace(seconds=seconds))
        self._log["busy"] |= found.busy
        return found


def is_no_slower(duel: Duel, is_plain: bool) -> bool:
    """Plain changes stay unless they are shown to lose. Others go if a busy machine leaves any doubt."""
    median, low, high = duel.speedup
    if is_plain:
        return median >= _NO_SLOWER.bar - 0.01 or high >= 1
    return (low if duel.busy else median) >= _NO_SLOWER.bar
