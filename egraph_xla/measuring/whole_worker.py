"""What the measuring worker runs on whole programs. It holds one set of arguments, and executables to compare."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, integer_range, is_inexact, name_of
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.lowering.runtime import Executable, device_for, to_device
from egraph_xla.measuring.accuracy import float64_text, relative_error, to_float64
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


def made_up_arguments(types: Sequence[TensorType], solves: bool = False) -> Iterator[list[Array]]:
    """Guesses at valid arguments, from the most varied to the tamest. With `solves`, matrices are regular."""
    random_state = np.random.default_rng(0)

    def draw(type: TensorType, positive_up_to_rank: int) -> Array:
        if not is_inexact(type.dtype):
            values: Any = random_state.integers(0, min(8, integer_range(type.dtype)[1] + 1), type.shape)
        elif type.rank <= positive_up_to_rank:
            values = random_state.uniform(0.5, 1.0, type.shape) / (math.prod(type.shape[:-1]) if type.rank > 1 else 1)
        else:
            values = random_state.standard_normal(type.shape, np.float32) / math.sqrt(
                min(1024, max(1, math.prod(type.shape[:-1])))
            )
        if solves and is_inexact(type.dtype) and type.rank > 1 and type.shape[-1] == type.shape[-2]:
            values = values + 4 * np.eye(type.shape[-1])
        return np.asarray(values).astype(DTYPES[type.dtype].numpy)

    for rank in (-1, 1, 64):
        yield [draw(type, rank) for type in types]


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


def start(types: Sequence[TensorType], arguments: list[Array] | None, solves: bool) -> None:
    """Takes the input's results as the expected ones."""
    _state.exact = None
    for _state.host_arguments in made_up_arguments(types, solves) if arguments is None else [arguments]:
        _state.arguments = to_device(_state.host_arguments, _state.device)
        _state.expected = _state.executables[INPUT].results(_state.arguments)
        if _all_finite(_state.expected):
            break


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
