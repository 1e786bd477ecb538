"""Runs programs in a worker process, so that a crash, a hang or a full memory costs only that program."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.errors import OptimizationError
from egraph_xla.ir.types import UNMODELLED, Array
from egraph_xla.lowering.formats import runnable_copy, stablehlo_text
from egraph_xla.measuring import device
from egraph_xla.measuring.accuracy import tolerance
from egraph_xla.mlir.program import Program
from egraph_xla.mlir.signature import ALIASES
from egraph_xla.readers.arguments import argument_types
from egraph_xla.system.worker import Pool, Worker, WorkerFailure

# The user's own process may hold most of a GPU's memory already.
_DEVICES = {
    "cpu": Pool(device.__name__, JAX_PLATFORMS="cpu"),
    "gpu": Pool(device.__name__, JAX_PLATFORMS="", XLA_PYTHON_CLIENT_PREALLOCATE="false"),
}
_EFFECT = re.compile(r"has_side_effect = true|@\w*callback\w*\(|stablehlo\.(?:infeed|outfeed|send|recv)\b")
_SAME_ORDER = 4
_DONATION = re.compile(r"(?:tf\.aliasing_output|jax\.buffer_donor) =")


class Ratio(NamedTuple):
    """The median of per-round ratios, and a 95% interval for it."""

    median: float
    low: float
    high: float


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    ratios = np.sort(np.divide(numerators, denominators))
    # The sign test's interval, which assumes nothing about the noise.
    tails = np.cumsum([math.comb(len(ratios), k) / 2 ** len(ratios) for k in range(len(ratios))])
    skipped = max(0, int(np.searchsorted(tails, 0.025, "right")) - 1)
    return Ratio(float(np.median(ratios)), float(ratios[skipped]), float(ratios[-1 - skipped]))


def runnable_text(program: Program) -> str:
    """The program without donation, so that one set of arguments serves many calls."""
    copy = runnable_copy(program)
    copy.has_locations = False
    if ALIASES in copy.module.operation.attributes:
        del copy.module.operation.attributes[ALIASES]
    return _DONATION.sub("egraph_xla.was_donated =", stablehlo_text(copy))


class Session:
    """One input program with its arguments on a device."""

    def __init__(
        self, program: Program, target: str, arguments: Sequence[Array] | None, seconds: float, memory: float
    ) -> None:
        self.text, self._types = runnable_text(program), argument_types(program)
        if _EFFECT.search(self.text) or UNMODELLED in self._types:
            raise OptimizationError("it has side effects, callbacks, or arguments that are not plain arrays")
        if program.count("partitions") * program.count("replicas") > 1:
            raise OptimizationError("it runs on several devices")
        self._target, self._arguments = target, arguments
        self.seconds, self._memory = seconds, memory
        self._borrowed = contextlib.ExitStack()
        self._worker: Worker | None = None
        self._loaded: dict[str, str] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator["Session"]:
        with self._borrowed:
            yield self
            if self._worker and self._worker.alive:
                self._call("keep_only", [])

    def _call(self, function: str, *args: Any) -> Any:
        if not (self._worker and self._worker.alive):
            self._worker = self._borrowed.enter_context(_DEVICES[self._target].borrow())
            self._call("start", self._target, self.text, self._types, self._arguments)
            for name, text in self._loaded.items():
                self._call("load", name, text)
        return self._worker.call(f"{device.__name__}:{function}", *args, seconds=self.seconds, memory=self._memory)

    def describe(self) -> str:
        return str(self._call("describe", self._target))

    def compute_in_float64(self) -> None:
        """Gives later loads their error against float64, if the program can run in it."""
        with contextlib.suppress(WorkerFailure):
            self._call("compute_in_float64", self.text)

    def load(self, name: str, text: str | None = None) -> device.Loaded:
        loaded: device.Loaded = self._call("load", name, text)
        if text is not None:
            self._loaded[name] = text
        return loaded

    def agrees(self, name: str) -> bool:
        """Whether a program's results are the input's, or else no further from float64 than the input's are."""
        loaded = self.load(name)
        if loaded.error <= tolerance(self.text, self._target):
            return True
        if loaded.error_against_float64 is None:
            self.compute_in_float64()
        own, other = (self.load(which).error_against_float64 for which in ("input", name))
        return own is not None and other is not None and other <= _SAME_ORDER * own < 1

    def has(self, name: str) -> bool:
        return name == "input" or name in self._loaded

    def keep_only(self, *names: str) -> None:
        self._loaded = {name: text for name, text in self._loaded.items() if name in names}
        self._call("keep_only", ["input", *names])

    def race(self, names: Sequence[str], rounds: int, seconds: float) -> list[list[float]]:
        times: list[list[float]] = self._call("race", names, rounds, seconds)
        return times
