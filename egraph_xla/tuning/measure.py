"""What the tuner asks of a machine, and the answers of a real one."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from egraph_xla.errors import Error, OptimizationError
from egraph_xla.ir.graph import RESULT, Graph
from egraph_xla.lowering.runtime import Precompiled
from egraph_xla.lowering.standalone import signature, standalone_text
from egraph_xla.search.patches import CycleError
from egraph_xla.system.machine import available_memory
from egraph_xla.system.worker import WorkerFailure
from egraph_xla.tuning import policy
from egraph_xla.tuning.accuracy import tolerance
from egraph_xla.tuning.change import Change
from egraph_xla.tuning.cutout_worker import Form, difference_of_halves, time_forms
from egraph_xla.tuning.cutouts import Cutout, index_bound
from egraph_xla.tuning.device import Device
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.profiles import seconds_by_origin
from egraph_xla.tuning.regions import side_by_side
from egraph_xla.tuning.session import Session
from egraph_xla.tuning.task import TuningTask
from egraph_xla.tuning.timing import Comparison
from egraph_xla.tuning.whole_worker import INPUT, Compiled


class Measurer(Protocol):
    """Whole programs go by name. Any call may raise Error."""

    can_run: bool
    can_time: bool  # not if a call is too short
    input: Compiled
    compile_patience: float  # times the bound on a candidate's compile

    def seconds_left(self, seconds: float) -> float:
        """Until so long after the start, once one more candidate has raced."""

    def compile(self, name: str, graph: Graph, seconds: float) -> Compiled | None:
        """None if it takes much longer than that."""

    def difference(self, name: str) -> float:
        """Of its results from the input's, or 0 if they agree."""

    def hidden_difference(self, change: Change) -> float:
        """The same for one change by itself, if the results could not all be compared."""

    def compare(self, rival: str, name: str, rule: StoppingRule) -> Comparison: ...

    def discard(self, name: str) -> None: ...


class DeviceMeasurer:
    """`log` is the report's `tuning`. Until `start`, it can only time cut-outs."""

    compile_patience, share_for_cutouts = 1.0, 1.0

    def __init__(self, task: TuningTask, device: Device, log: dict[str, Any], is_too_short: bool) -> None:
        self._task, self._device, self._log, self._started = task, device, log, time.monotonic()
        self.input, self.is_too_short = Compiled(0.0, 0, 0), is_too_short
        self._differences: dict[Change, float] = {}
        self.can_compile = self.can_run = self.can_time = self.is_machine_full = False
        self._is_compiling = self._has_started = False
        with self._noting_why_not():
            device.worker()  # it starts meanwhile
            _require_small(task)
            seconds = max(self._patience * policy.FOR_COMPILING, task.settings.tune_budget)
            self._session = Session(
                task.program, device, task.inputs, seconds, task.graph, True, task.is_a_call, self._precompiled
            )
            self.can_compile = True
            if len(task.graph.nodes) >= policy.HEAD_START_NODES:
                self.start_early()

    @property
    def _patience(self) -> float:
        return policy.PATIENCE[self._task.settings.target]

    @property
    def _precompiled(self) -> Precompiled | None:
        return None

    @property
    def _seconds_for_a_run(self) -> float:
        return max(policy.FOR_A_RUN, self._task.settings.tune_budget / 8)

    def _quiet(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _noting_why_not(self, what: str = "") -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._log["reason"] = f"{what}{error}"[:500]

    def start_early(self) -> None:
        """The input is compiled while the caller goes on."""
        if self.can_compile and not (self._is_compiling or self._has_started):
            self._is_compiling = True
            with self._noting_why_not():
                self._device.in_background(lambda: self._session.compile(INPUT))

    def start(self, first: Callable[[], Graph] | None = None) -> None:
        """Compiles and runs the input, as far as it can. Meanwhile it writes the kernels of the `first` candidate."""
        if self._has_started or not self.can_compile:
            return
        if first:
            self.start_early()
            with contextlib.suppress(Error, CycleError):  # the race will meet it again
                self._task.lowered(first())
        self._has_started, self.can_compile = True, False
        self._device.wait()
        with self._noting_why_not():
            self.input, self.can_compile = self._session.compile(INPUT), True
        with self._noting_why_not("the input was not run to its end: "):
            if self.can_compile:
                self._run_input()

    def _run_input(self) -> None:
        peak, temporaries = self.input.peak_bytes, self.input.temporary_bytes
        self.is_machine_full = 3 * peak > min(self._device.memory, available_memory())
        if self.is_machine_full:
            raise OptimizationError("it needs too much memory to run twice")
        self._session.start(self._seconds_for_a_run + (peak - temporaries) / policy.DRAWN_BYTES_PER_SECOND)
        self._log["finite_results"] = self._session.check(INPUT).finite
        self.can_run, self.can_time = True, not self.is_too_short

    def seconds_left(self, seconds: float) -> float:
        seconds = min(self._patience * seconds, max(seconds, self._patience * policy.AT_LENGTH))
        end = min(self._started + seconds, self._task.deadline)
        return end - time.monotonic() - self.input.seconds - 2 * policy.FOR_THE_FAVOURED.seconds

    def compile(self, name: str, graph: Graph, seconds: float) -> Compiled | None:
        self._task.on_step("timing the whole program")
        self._session.add(name, self._session.text_of(self._task.lowered(graph)))
        try:
            return self._session.compile(name, min(seconds + policy.COMPILE_SLACK, 2 * self._session.seconds))
        except WorkerFailure as failure:
            if failure.cause != "time limit":
                raise
            return None

    def difference(self, name: str) -> float:
        agrees = self._session.agrees(name)
        self._log |= {"chaotic_results": chaotic} if (chaotic := self._session.chaotic_results) else {}
        return 0.0 if agrees else self._session.check(name).error or math.inf

    def hidden_difference(self, change: Change) -> float:
        # One call's arguments may be as plain as zeros, on which false rules hold.
        is_telling = self._log["finite_results"] and not (self._task.is_a_call and self._task.inputs is not None)
        if not change.patch or (is_telling and not self._session.chaotic_results):
            return 0.0
        if change not in self._differences:
            both, target = side_by_side(self._task.graph, change.patch), self._task.settings.target
            form = Form(standalone_text(both, target), signature(both)[0])
            found = self._device.call(
                difference_of_halves, target, form, index_bound([both]), seconds=self._session.seconds
            )
            self._differences[change] = found if found > tolerance(form.module, target) else 0.0
        return self._differences[change]

    def compare(self, rival: str, name: str, rule: StoppingRule) -> Comparison:
        seconds = max(0.0, min(rule.seconds, self._task.deadline - time.monotonic()))
        with self._quiet():
            found = self._session.compare(rival, name, rule._replace(seconds=seconds))
        self._log |= {"measured": True, "busy": self._log["busy"] or found.busy}
        self._log |= {"input_seconds": found.seconds} if rival == INPUT else {}
        return found

    def discard(self, name: str) -> None:
        with contextlib.suppress(Error):
            if name != INPUT:
                self._session.unload(name)

    def compare_cutout(self, cutout: Cutout, is_looped: bool) -> Comparison:
        self._device.wait()
        target, graphs = self._task.settings.target, cutout[:2]
        forms = [
            Form(standalone_text(graph, target, is_looped), inputs + (outputs if is_looped else []))
            for graph, (inputs, outputs) in zip(graphs, map(signature, graphs), strict=True)
        ]
        arguments = target, forms, is_looped, index_bound(graphs), policy.FOR_A_CUTOUT
        seconds = 2 * self._patience * policy.FOR_LARGE_CUTOUTS
        with self._quiet():
            found: Comparison = self._device.call(time_forms, *arguments, seconds=seconds)
        self._log["busy"] |= found.busy
        return found

    def profile(self) -> dict[int, float]:
        """The input's seconds by origin."""
        return seconds_by_origin(self._session, self._task)


def _require_small(task: TuningTask) -> None:
    nodes = task.graph.nodes
    constants = sum(len(node.attrs[-1].data) for node in nodes if node.op in ("Constant", "ClosedOver"))
    opaque = ((node.type, nodes[node.args[0]].attrs[1].name) for node in nodes if node.op == RESULT)
    constants += sum(type.nbytes for type, name in opaque if name == "stablehlo.constant")
    if len(nodes) > policy.MOST_NODES or task.program.payloads or constants > policy.MOST_BYTES:
        raise OptimizationError("it is too large to compile twice more")
