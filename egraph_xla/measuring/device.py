"""What the measuring worker runs. It holds one program's arguments, and executables to compare on them."""

import math
import platform
import random
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, integer_range, is_inexact, name_of
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.lowering.runtime import Executable, device_for, to_device
from egraph_xla.measuring.accuracy import float64_text, relative_error, to_float64
from egraph_xla.ops.values import widened


class Loaded(NamedTuple):
    compile_seconds: float
    peak_bytes: int
    error: float  # against the input's results
    error_against_float64: float | None
    finite: bool


class _State:
    device: Any
    host_arguments: list[Array]
    arguments: list[Any]
    expected: list[Array]
    exact: list[Array] | None
    executables: dict[str, Executable]


_state = _State()


def describe(target: str) -> str:
    device = device_for(target)
    if target == "gpu":
        return str(device.device_kind)
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return f"{names[0]}, {len(names)} cores" if names else platform.machine()


def made_up_arguments(types: Sequence[TensorType]) -> Iterator[list[Array]]:
    """Guesses at valid arguments, from the most varied to the tamest."""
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
        return np.asarray(values).astype(DTYPES[type.dtype].numpy)

    for rank in (-1, 1, 64):
        yield [draw(type, rank) for type in types]


def _all_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(widened(array)).all() for array in arrays if is_inexact(name_of(array.dtype)))


def start(target: str, module: str, types: Sequence[TensorType], arguments: list[Array] | None) -> None:
    """Compiles the input under the name "input", and takes its results as the expected ones."""
    _state.device, _state.exact = device_for(target), None
    _state.executables = {"input": Executable(module, _state.device)}
    for _state.host_arguments in made_up_arguments(types) if arguments is None else [arguments]:
        _state.arguments = to_device(_state.host_arguments, _state.device)
        _state.expected = _state.executables["input"].results(_state.arguments)
        if _all_finite(_state.expected):
            break


def compute_in_float64(module: str) -> None:
    arguments = to_device([to_float64(array) for array in _state.host_arguments], _state.device)
    _state.exact = Executable(float64_text(module), _state.device).results(arguments)


def load(name: str, module: str | None = None) -> Loaded:
    if module is not None:
        _state.executables[name] = Executable(module, _state.device)
    executable = _state.executables[name]
    results = executable.results(_state.arguments)
    exact = None if _state.exact is None else relative_error(_state.exact, results)
    return Loaded(
        executable.compile_seconds,
        executable.peak_bytes,
        relative_error(_state.expected, results),
        exact,
        _all_finite(results),
    )


def keep_only(names: Sequence[str]) -> None:
    _state.executables = {name: executable for name, executable in _state.executables.items() if name in names}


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
