"""What the measuring worker runs to time or compare two forms of a part of a program."""

from collections.abc import Sequence
from concurrent import futures  # its executors load `queue`, which the caller does without
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, integer_range, is_inexact
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.lowering.runtime import Executable, device_for, to_device
from egraph_xla.tuning import policy
from egraph_xla.tuning.accuracy import relative_error, where_finite
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.timing import Comparison, Run, compare

_DISTINCT_VALUES = 100_003
# It makes one kernel of a loop as small as a cut-out's, which the loop around the cut-out would not become.
_WHOLE_LOOP_PASS = "small-while-loop-hoisting"


class Form(NamedTuple):
    module: str
    arguments: list[TensorType]  # after the trip count, if it is looped


def time_forms(target: str, forms: Sequence[Form], looped: bool, index_bound: int, rule: StoppingRule) -> Comparison:
    device, random = device_for(target), np.random.default_rng(0)
    shared: dict[tuple[TensorType, int], Any] = {}

    def arguments_of(form: Form) -> list[Any]:
        keys = [(type, form.arguments[:at].count(type)) for at, type in enumerate(form.arguments)]
        for key in keys:
            if key not in shared:
                shared[key] = to_device([_drawn(random, key[0], index_bound)], device)[0]
        return [shared[key] for key in keys]

    def runner(executable: Executable, arguments: list[Any]) -> Run:
        def of_trips(trips: int) -> float:
            trips = max(trips, policy.FEWEST_TRIPS)
            return executable.seconds([*to_device([np.array(trips, np.int32)], device), *arguments], 1) / trips

        return of_trips if looped else lambda calls: executable.seconds(arguments, calls)

    with futures.ThreadPoolExecutor(len(forms)) as threads:
        compiling = [threads.submit(Executable, form.module, device, _WHOLE_LOOP_PASS) for form in forms]
        arguments = list(map(arguments_of, forms))
    first, second = (runner(job.result(), own) for job, own in zip(compiling, arguments, strict=True))
    return compare(first, second, rule)


def difference_of_halves(target: str, form: Form, index_bound: int) -> float:
    """Of the second half of its results from the first, where those are finite."""
    device, random = device_for(target), np.random.default_rng(0)
    arguments = to_device([_drawn(random, type, index_bound) for type in form.arguments], device)
    results = Executable(form.module, device).results(arguments)
    expected, actual = results[: len(results) // 2], results[len(results) // 2 :]
    return relative_error(where_finite(expected, expected), where_finite(expected, actual))


def _drawn(random: np.random.Generator, type: TensorType, index_bound: int) -> Array:
    """Floats that keep roots and logarithms finite, and integers that are valid indices."""
    count = min(type.size, _DISTINCT_VALUES)
    if is_inexact(type.dtype):
        values: Any = random.uniform(0.5, 1.0, count)
    elif type == TensorType("pred", ()):  # a flag that is set may fill an array with NaN, and leave nothing to sort
        values = np.zeros(1)
    else:
        values = random.integers(0, min(index_bound, integer_range(type.dtype)[1] + 1), count)
    array = np.resize(values.astype(DTYPES[type.dtype].numpy), type.shape)
    if is_inexact(type.dtype) and type.rank > 1 and type.shape[-1] == type.shape[-2]:
        np.einsum("...ii->...i", array)[...] = type.shape[-1]  # a factorization would stop early at a bad matrix
    return array
