"""What the measuring worker runs on whole programs. It holds one set of arguments, and executables to compare."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, float_info, is_inexact, name_of
from egraph_xla.ir.types import UNMODELLED, Array, TensorType
from egraph_xla.lowering.native.calls import Kernel
from egraph_xla.lowering.runtime import Executable, Precompiled, device_for, to_device
from egraph_xla.ops.values import widened
from egraph_xla.tuning import policy
from egraph_xla.tuning.accuracy import float64_text, relative_errors, to_float64, where_finite
from egraph_xla.tuning.callbacks import Stubs
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.synthetic_inputs import Hints, made_up_arguments
from egraph_xla.tuning.timing import Comparison, compare

INPUT = "input"


class Compiled(NamedTuple):
    seconds: float
    peak_bytes: int
    temporary_bytes: int
    fingerprint: str = ""  # of the program that XLA made


class Checked(NamedTuple):
    errors: list[float]  # of each result, against the input's
    errors_against_float64: list[float] | None
    finite: bool

    @property
    def error(self) -> float:
        return max(self.errors, default=0.0)

    @property
    def error_against_float64(self) -> float | None:
        return None if self.errors_against_float64 is None else max(self.errors_against_float64, default=0.0)


class _State:
    device: Any
    guesses: Iterator[list[Any]]  # those not yet tried
    own_arguments: list[Any]
    arguments: list[Any]  # with the weights after them
    expected: list[Array]
    exact: list[Array] | None

    def __init__(self) -> None:
        self.executables: dict[str, Executable] = {}
        self.weights: dict[int, Any] = {}
        self.unsteady: set[int] = set()  # positions of results


_state = _State()


def forget() -> None:
    global _state
    _state = _State()


def _all_finite(arrays: Sequence[Array]) -> bool:
    return all(np.isfinite(widened(array)).all() for array in arrays if is_inexact(name_of(array.dtype)))


def load(
    target: str, name: str, module: str | Precompiled, stubs: Stubs, kernels: Sequence[Kernel], donated: Sequence[int]
) -> Compiled:
    _state.device = device_for(target)
    _state.executables[name] = executable = Executable(
        module, _state.device, callbacks=_callbacks(stubs), kernels=kernels, donated=donated
    )
    return Compiled(
        executable.compile_seconds, executable.peak_bytes, executable.temporary_bytes, executable.fingerprint()
    )


def _callbacks(stubs: Stubs) -> list[Callable[..., tuple[Any, ...]]]:
    def answer(types: Sequence[TensorType], *args: Any) -> tuple[Any, ...]:
        return tuple(args[0] if own == UNMODELLED else np.zeros(own.shape, DTYPES[own.dtype].numpy) for own in types)

    return [partial(answer, types) for types in stubs]


def loaded(name: str) -> tuple[Executable, list[Any]]:
    return _state.executables[name], _state.arguments


def unload(name: str) -> None:
    del _state.executables[name]


def hold(position: int, weight: Array | TensorType) -> None:
    """Keeps a large constant, or one of that type, for every program to take as an argument."""
    _state.weights[position] = _placed(
        next(made_up_arguments([weight]))[0] if isinstance(weight, TensorType) else weight
    )


def _placed(array: Array) -> Any:
    """Arrays go to the device one by one, so that the host never holds them all as well."""
    return to_device([array], _state.device)[0].block_until_ready()


def start(types: Sequence[TensorType], arguments: list[Array] | None, hints: Hints) -> None:
    """Takes the input's results as the expected ones."""
    _state.guesses = (
        made_up_arguments(types, hints, _placed) if arguments is None else iter([[*map(_placed, arguments)]])
    )
    for guess in _state.guesses:
        _adopt(guess)
        if _all_finite(_state.expected):
            break


def _adopt(arguments: list[Any]) -> None:
    _state.own_arguments, _state.arguments, _state.exact = arguments, [*arguments, *_state.weights.values()], None
    _state.expected = _state.executables[INPUT].results(_state.arguments)


def _unsteady_results(arguments: list[Any], tolerances: list[float]) -> set[int] | None:
    """Those of the input's that move beyond their tolerance when its arguments move in the last places.

    None if a result is not finite.
    """
    generator = np.random.default_rng(0)

    def run(own: list[Any]) -> list[Array]:
        return _state.executables[INPUT].results([*own, *_state.weights.values()])

    def nudged(own: Array) -> Array:
        if not is_inexact(dtype := name_of(own.dtype)):
            return own
        places = generator.integers(-policy.NUDGE, policy.NUDGE, own.shape, np.int8, endpoint=True)
        return np.asarray(widened(own) * (1 + float(float_info(dtype).eps) * places)).astype(own.dtype)

    if not _all_finite(first := run(arguments)):
        return None
    others = (run([_placed(nudged(np.asarray(own))) for own in arguments]) for _ in range(policy.NUDGES))
    return {at for other in others for at, error in enumerate(relative_errors(first, other)) if error > tolerances[at]}


def find_steadier_arguments(tolerances: list[float], gave_nan: bool) -> list[int]:
    """Takes another guess, if there is one, where a right program could disagree on this one.

    That is so if the input is chaotic on it. And a NaN may be the guess's, such as the root of a negative variance,
    which one of XLA's kernels loses and another keeps. Returns the results that even the steadiest guess leaves to
    chance, which are not compared from then on.
    """
    fewest = None if gave_nan else _unsteady_results(_state.own_arguments, tolerances)
    while fewest != set() and (guess := next(_state.guesses, None)) is not None:
        own = _unsteady_results(guess, tolerances)
        if own is not None and (fewest is None or len(own) < len(fewest)):
            fewest = own
            _adopt(guess)
    _state.unsteady = _state.unsteady if fewest is None else fewest
    return sorted(_state.unsteady)


def compute_in_float64(module: str, stubs: Stubs) -> None:
    wider = {"f32": "f64", "f16": "f64", "bf16": "f64", "c64": "c128"}
    stubs = tuple(tuple(own._replace(dtype=wider.get(own.dtype, own.dtype)) for own in types) for types in stubs)
    arguments = [_placed(to_float64(np.asarray(own))) for own in _state.arguments]
    _state.exact = Executable(float64_text(module), _state.device, callbacks=_callbacks(stubs)).results(arguments)


def _errors(expected: list[Array], results: list[Array], only_finite: bool) -> list[float]:
    if only_finite:
        expected, results = where_finite(_state.expected, expected), where_finite(_state.expected, results)
    return [0.0 if at in _state.unsteady else error for at, error in enumerate(relative_errors(expected, results))]


def check(name: str, only_finite: bool) -> Checked:
    results = _state.expected if name == INPUT else _state.executables[name].results(_state.arguments)
    only_finite = only_finite and not _all_finite(_state.expected)
    exact = None if _state.exact is None else _errors(_state.exact, results, only_finite)
    errors = [0.0] * len(results) if name == INPUT else _errors(_state.expected, results, only_finite)
    return Checked(errors, exact, _all_finite(results))


def compare_loaded(first: str, second: str, rule: StoppingRule) -> Comparison:
    runs = [partial(_state.executables[name].seconds, _state.arguments) for name in (first, second)]
    return compare(runs[0], runs[1], rule)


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
