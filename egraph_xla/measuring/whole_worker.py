"""What the measuring worker runs on whole programs. It holds one set of arguments, and executables to compare."""

import random
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import float_info, is_inexact, name_of
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.lowering.runtime import Executable, device_for, to_device
from egraph_xla.measuring.accuracy import float64_text, relative_error, to_float64
from egraph_xla.measuring.guesses import Hints, made_up_arguments
from egraph_xla.measuring.timing import Duel, Terms, duel
from egraph_xla.ops.values import widened

INPUT = "input"


class Compiled(NamedTuple):
    seconds: float
    peak_bytes: int
    temporary_bytes: int


class Checked(NamedTuple):
    error: float  # against the input's results
    error_against_float64: float | None
    finite: bool


class _State:
    device: Any
    guesses: Iterator[list[Array]]  # those not yet tried
    host_arguments: list[Array]
    arguments: list[Any]
    expected: list[Array]
    exact: list[Array] | None

    def __init__(self) -> None:
        self.executables: dict[str, Executable] = {}


_state = _State()


def forget() -> None:
    global _state
    _state = _State()


def _all_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(widened(array)).all() for array in arrays if is_inexact(name_of(array.dtype)))


def load(target: str, name: str, module: str) -> Compiled:
    _state.device = device_for(target)
    _state.executables[name] = executable = Executable(module, _state.device)
    return Compiled(executable.compile_seconds, executable.peak_bytes, executable.temporary_bytes)


def loaded(name: str) -> tuple[Executable, list[Any]]:
    return _state.executables[name], _state.arguments


def unload(name: str) -> None:
    del _state.executables[name]


def start(types: Sequence[TensorType], arguments: list[Array] | None, hints: Hints) -> None:
    """Takes the input's results as the expected ones."""
    _state.guesses = made_up_arguments(types, hints) if arguments is None else iter([arguments])
    for guess in _state.guesses:
        _adopt(guess)
        if _all_finite(_state.expected):
            break


def _adopt(arguments: list[Array]) -> None:
    _state.host_arguments, _state.arguments, _state.exact = arguments, to_device(arguments, _state.device), None
    _state.expected = _state.executables[INPUT].results(_state.arguments)


def _is_steady(arguments: list[Array], tolerance: float) -> bool:
    """Whether the input's results are finite, and stay within `tolerance` when its arguments move in the last place."""
    nudged = [
        (own * (1 + 2 * float_info(name_of(own.dtype)).eps)).astype(own.dtype)
        if is_inexact(name_of(own.dtype))
        else own
        for own in arguments
    ]
    first, second = (_state.executables[INPUT].results(to_device(own, _state.device)) for own in (arguments, nudged))
    return _all_finite(first) and relative_error(first, second) <= tolerance


def find_steadier_arguments(tolerance: float, gave_nan: bool) -> bool:
    """Takes another guess, if there is one, where a right program could disagree on this one. Returns whether it did.

    That is so if the input is chaotic on it. And a NaN may be the guess's, such as the root of a negative variance,
    which one of XLA's kernels loses and another keeps.
    """
    if not gave_nan and _is_steady(_state.host_arguments, tolerance):
        return False
    steady = next((guess for guess in _state.guesses if _is_steady(guess, tolerance)), None)
    if steady is not None:
        _adopt(steady)
    return steady is not None


def compute_in_float64(module: str) -> None:
    arguments = to_device([to_float64(array) for array in _state.host_arguments], _state.device)
    _state.exact = Executable(float64_text(module), _state.device).results(arguments)


def check(name: str) -> Checked:
    results = _state.expected if name == INPUT else _state.executables[name].results(_state.arguments)
    exact = None if _state.exact is None else relative_error(_state.exact, results)
    return Checked(0.0 if name == INPUT else relative_error(_state.expected, results), exact, _all_finite(results))


def duel_of(first: str, second: str, terms: Terms) -> Duel:
    runs = [partial(_state.executables[name].seconds, _state.arguments) for name in (first, second)]
    return duel(runs[0], runs[1], terms)


def race(names: Sequence[str], rounds: int, seconds: float) -> list[list[float]]:
    """Each one's time in each round. They take turns in shuffled order, so that drift hits all alike."""
    executables = [_state.executables[name] for name in names]
    turn = seconds / rounds / len(names)
    calls = [
        max(1, int(turn / min(executable.seconds(_state.arguments, 1) for _ in range(2)))) for executable in executables
    ]
    times: list[list[float]] = [[] for _ in names]
    shuffler, deadline = random.Random(0), time.monotonic() + 4 * seconds
    for round in range(rounds):
        for at in shuffler.sample(range(len(names)), len(names)):
            times[at].append(executables[at].seconds(_state.arguments, calls[at]))
        if round >= 5 and time.monotonic() > deadline:
            break
    return times
