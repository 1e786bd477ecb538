"""An input program with its arguments on a device, and other programs to compare with it."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from egraph_xla.errors import Error, OptimizationError
from egraph_xla.ir.graph import Graph
from egraph_xla.ir.types import UNMODELLED, Array
from egraph_xla.lowering.formats import runnable_copy, stablehlo_text
from egraph_xla.measuring import whole_worker
from egraph_xla.measuring.accuracy import tolerance
from egraph_xla.measuring.device import Device
from egraph_xla.measuring.guesses import Hints, index_limits
from egraph_xla.measuring.timing import Duel, Terms
from egraph_xla.measuring.weights import Weights
from egraph_xla.measuring.whole_worker import INPUT, Checked, Compiled
from egraph_xla.mlir.program import Program
from egraph_xla.mlir.signature import ALIASES
from egraph_xla.readers.arguments import argument_types
from egraph_xla.system.worker import Worker, WorkerFailure

_SOLVER = re.compile(r"(?:potrf|getrf|trsm)_ffi|triangular_solve|stablehlo\.cholesky")
_EFFECT = re.compile(r"has_side_effect = true|@\w*callback\w*\(|stablehlo\.(?:infeed|outfeed|send|recv)\b")
_SAME_ORDER = 4
_DONATION = re.compile(r"(?:tf\.aliasing_output|jax\.buffer_donor) =")


def runnable_text(program: Program, weights: Weights | None = None, has_locations: bool = False) -> str:
    """The program without donation, so that one set of arguments serves many calls."""
    copy = runnable_copy(program)
    copy.has_locations = has_locations
    if weights:
        weights.pass_as_arguments(copy)
    if ALIASES in copy.module.operation.attributes:
        del copy.module.operation.attributes[ALIASES]
    return _DONATION.sub("egraph_xla.was_donated =", stablehlo_text(copy))


class Session:
    """Each step is taken when it is first needed, and again if the worker has died since."""

    def __init__(
        self,
        program: Program,
        device: Device,
        arguments: Sequence[Array] | None,
        seconds: float,
        graph: Graph | None = None,
    ) -> None:
        if program.count("partitions") * program.count("replicas") > 1:
            raise OptimizationError("it runs on several devices")
        self._weights = Weights(program)
        self.text, self._types = self.text_of(program), argument_types(program)
        if _EFFECT.search(self.text) or UNMODELLED in self._types:
            raise OptimizationError("it has side effects, callbacks, or arguments that are not plain arrays")
        self.seconds, self._device, self._arguments = seconds, device, arguments
        limits = index_limits(graph) if graph else ()
        self._hints = Hints(bool(_SOLVER.search(self.text)), limits, tuple(program.closed_over.items()))
        self._texts = {INPUT: self.text}
        self._worker: Worker | None = None
        self._compiled: dict[str, Compiled] = {}
        self._uncompilable: dict[str, Error] = {}
        self._started = False
        self.chaotic_results: list[int] = []  # the positions of those that `agrees` no longer compares

    def _notice_a_new_worker(self) -> None:
        if self._worker is not (worker := self._device.worker()):
            self._worker, self._compiled, self._started = worker, {}, False

    def text_of(self, program: Program, has_locations: bool = False) -> str:
        """As the worker runs it."""
        return runnable_text(program, self._weights, has_locations)

    def add(self, name: str, text: str) -> None:
        self._texts[name] = text

    def compile(self, name: str, seconds: float | None = None) -> Compiled:
        if name in self._uncompilable:
            raise self._uncompilable[name]
        self._notice_a_new_worker()
        if name not in self._compiled:
            arguments = (self._device.target, name, self._texts[name])
            try:
                self._compiled[name] = self._device.call(whole_worker.load, *arguments, seconds=seconds or self.seconds)
            except Error as error:
                self._uncompilable[name] = error
                raise
        return self._compiled[name]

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
            self.run(whole_worker.compute_in_float64, (), self.text)

    def check(self, name: str) -> Checked:
        checked: Checked = self.run(whole_worker.check, [name], name)
        return checked

    def agrees(self, name: str) -> bool:
        """Whether a program's results are the input's, or else no further from float64 than the input's are."""
        checked, allowed = self.check(name), tolerance(self.text, self._device.target)
        if checked.error > allowed and self._arguments is None:
            self.chaotic_results = self.run(whole_worker.find_steadier_arguments, (), allowed, not checked.finite)
            checked = self.check(name)
        if checked.error <= allowed:
            return True
        if checked.error_against_float64 is None:
            self.compute_in_float64()
        own, other = (self.check(which).error_against_float64 for which in (INPUT, name))
        return own is not None and other is not None and other <= _SAME_ORDER * own < 1

    def unload(self, name: str) -> None:
        self._notice_a_new_worker()
        if self._compiled.pop(name, None):
            self._device.call(whole_worker.unload, name, seconds=self.seconds)

    def duel(self, first: str, second: str, terms: Terms) -> Duel:
        found: Duel = self.run(whole_worker.duel_of, [first, second], first, second, terms)
        return found

    def race(self, names: Sequence[str], rounds: int, seconds: float) -> list[list[float]]:
        times: list[list[float]] = self.run(whole_worker.race, names, names, rounds, seconds)
        return times
