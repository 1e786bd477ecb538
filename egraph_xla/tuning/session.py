"""An input program with its arguments on a device, and other programs to compare with it."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jax.extend.mlir import ir

from egraph_xla.errors import Error, OptimizationError
from egraph_xla.ir.graph import Graph
from egraph_xla.ir.types import Array
from egraph_xla.lowering.formats import runnable_copy, stablehlo_text
from egraph_xla.lowering.native import calls
from egraph_xla.lowering.runtime import Precompiled
from egraph_xla.mlir.program import Program
from egraph_xla.mlir.signature import ALIASES, DONATION, donated_arguments
from egraph_xla.system.worker import WorkerFailure
from egraph_xla.tuning import policy, whole_worker
from egraph_xla.tuning.accuracy import tolerances
from egraph_xla.tuning.callbacks import array_types, remove_tokens, stubs_for
from egraph_xla.tuning.device import Device
from egraph_xla.tuning.kernels import TAG
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.synthetic_inputs import Hints, index_limits
from egraph_xla.tuning.timing import Comparison
from egraph_xla.tuning.weights import Weights
from egraph_xla.tuning.whole_worker import INPUT, Checked, Compiled

_SOLVER = re.compile(r"(?:potrf|getrf|trsm)_ffi|triangular_solve|stablehlo\.cholesky")


def runnable_text(
    program: Program,
    weights: Weights | None = None,
    has_locations: bool = False,
    tags_ops: bool = False,
    donates: bool = False,
) -> str:
    """Unless it still `donates`, one set of arguments serves many calls."""
    copy = runnable_copy(program)
    copy.has_locations = has_locations or tags_ops
    for op, number in numbered_ops(copy).items() if tags_ops else ():
        op.location = ir.Location.name(f"{TAG}{number}", context=copy.module.context)
    remove_tokens(copy)
    if weights:
        weights.pass_as_arguments(copy)
    if ALIASES in copy.module.operation.attributes:
        del copy.module.operation.attributes[ALIASES]
    return stablehlo_text(copy) if donates else DONATION.sub("egraph_xla.was_donated =", stablehlo_text(copy))


def numbered_ops(program: Program) -> dict[Any, int]:
    """The ops of its functions. Those of a copy get the same numbers."""
    numbers: dict[Any, int] = {}

    def visit(op: Any) -> Any:
        numbers[op] = len(numbers)
        return ir.WalkResult.ADVANCE

    for view in program.module.body:
        if view.operation.name == "func.func":
            view.operation.walk(visit)
    return numbers


class Session:
    """Each step is taken when it is first needed, and again if the worker has died since."""

    def __init__(
        self,
        program: Program,
        device: Device,
        arguments: Sequence[Array] | None,
        seconds: float,
        graph: Graph | None = None,
        is_for_tuning: bool = False,
        is_a_call: bool = False,
        precompiled: Precompiled | None = None,
    ) -> None:
        """With `is_for_tuning`, callbacks are stubbed, and results are compared only where the input's are finite."""
        if program.devices > 1:
            raise OptimizationError("it runs on several devices")
        self._weights, self._stubs = Weights(program), stubs_for(program)
        if self._stubs and not is_for_tuning:
            raise OptimizationError("it has callbacks")
        self.text, self._types = runnable_text(program, self._weights, tags_ops=True), array_types(program)
        # On a CPU, fresh memory for a result can take longer than computing it, and would hide what a form saves.
        self._donated = donated_arguments(program.entry) if device.target == "cpu" else ()
        self.seconds, self._device, self._arguments = seconds, device, arguments
        limits = index_limits(graph) if graph else ()
        self._hints = Hints(bool(_SOLVER.search(self.text)), limits, tuple(program.closed_over.items()))
        self._texts, self._precompiled = {INPUT: self.text}, precompiled
        if self._donated:
            self._texts[INPUT] = runnable_text(program, self._weights, tags_ops=True, donates=True)
        self._worker: object = None
        self._compiled: dict[str, Compiled] = {}
        self._uncompilable: dict[str, Error] = {}
        self._started, self._is_for_tuning = False, is_for_tuning
        self._may_be_chaotic = arguments is None or is_a_call  # nobody chose them to tell right from wrong
        self.chaotic_results: list[int] = []  # the positions of those that `agrees` no longer compares

    def _notice_a_new_worker(self) -> None:
        if self._worker is not (worker := self._device.worker()):
            self._worker, self._compiled, self._started = worker, {}, False

    def text_of(self, program: Program, has_locations: bool = False) -> str:
        """As the worker runs it."""
        calling = replace(program, module=calls.with_calls(program.module))
        donates_alike = bool(self._donated) and donated_arguments(program.entry) == self._donated
        return runnable_text(calling, self._weights, has_locations, donates=donates_alike)

    def add(self, name: str, text: str) -> None:
        self._texts[name] = text

    def compile(self, name: str, seconds: float | None = None) -> Compiled:
        if name in self._uncompilable:
            raise self._uncompilable[name]
        self._notice_a_new_worker()
        if name == INPUT and name not in self._compiled and self._precompiled:
            with contextlib.suppress(Error):
                self._load(name, self._precompiled, (), seconds)
        if name not in self._compiled:
            try:
                self._load(
                    name, self._texts[name], () if name == INPUT else calls.kernels_in(self._texts[name]), seconds
                )
            except Error as error:
                self._uncompilable[name] = error
                raise
        return self._compiled[name]

    def _load(
        self, name: str, module: str | Precompiled, kernels: Sequence[calls.Kernel], seconds: float | None
    ) -> None:
        arguments = (self._device.target, name, module, self._stubs, kernels, self._donated)
        self._compiled[name] = self._device.call(whole_worker.load, *arguments, seconds=seconds or self.seconds)

    def start(self, seconds: float | None = None) -> None:
        """Runs the input, for the results that others must match."""
        self.compile(INPUT)
        if not self._started:
            for position, weight in enumerate(self._weights.values()):
                self._device.call(whole_worker.hold, position, weight, seconds=self.seconds)
            given = self._types, self._arguments, self._hints
            self._device.call(whole_worker.start, *given, seconds=seconds or self.seconds)
            self._started = True

    def run(self, function: Callable[..., Any], names: Sequence[str], *args: Any) -> Any:
        self.start()
        for name in names:
            self.compile(name)
        return self._device.call(function, *args, seconds=self.seconds)

    def compute_in_float64(self) -> None:
        """Gives later checks their error against float64, if the program can run in it."""
        with contextlib.suppress(WorkerFailure):
            self.run(whole_worker.compute_in_float64, (), self.text, self._stubs)

    def check(self, name: str) -> Checked:
        checked: Checked = self.run(whole_worker.check, [name], name, self._is_for_tuning)
        return checked

    def agrees(self, name: str) -> bool:
        """Whether each result is the input's, or else no further from float64 than the input's like it are."""
        if self._beyond_tolerance(checked := self.check(name)) and self._may_be_chaotic:
            arguments = self._allowed, not checked.finite
            self.chaotic_results = self.run(whole_worker.find_steadier_arguments, (), *arguments)
            checked = self.check(name)
        if not (beyond := self._beyond_tolerance(checked)):
            return True
        if checked.errors_against_float64 is None:
            self.compute_in_float64()
        own, other = (self.check(which).errors_against_float64 for which in (INPUT, name))
        if own is None or other is None:
            return False
        pairs = list(zip(own, self._allowed, strict=True))
        alike = {limit: max(error for error, its in pairs if its <= limit) for limit in set(self._allowed)}
        return all(other[at] <= policy.SAME_ORDER * alike[self._allowed[at]] < 1 for at in beyond)

    @cached_property
    def _allowed(self) -> list[float]:
        return tolerances(self.text, self._device.target)

    def _beyond_tolerance(self, checked: Checked) -> list[int]:
        return [at for at, error in enumerate(checked.errors) if error > self._allowed[at]]

    def unload(self, name: str) -> None:
        self._notice_a_new_worker()
        if self._compiled.pop(name, None):
            self._device.call(whole_worker.unload, name, seconds=self.seconds)

    def compare(self, first: str, second: str, rule: StoppingRule) -> Comparison:
        found: Comparison = self.run(whole_worker.compare_loaded, [first, second], first, second, rule)
        return found

    def race(self, names: Sequence[str], rounds: int, seconds: float) -> list[list[float]]:
        times: list[list[float]] = self.run(whole_worker.race, names, names, rounds, seconds)
        return times
