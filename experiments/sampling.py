"""Times programs in every form that the built-in costs choose, as samples for `calibrate`."""

import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from importlib import resources
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jax

from egraph_xla.ir.types import Array
from egraph_xla.lowering.runtime import Executable, device_for, to_device
from egraph_xla.options import TARGETS
from egraph_xla.pipeline import optimize_program
from egraph_xla.readers.arguments import argument_types
from egraph_xla.readers.program import Source, load
from egraph_xla.search.settings import make_settings
from egraph_xla.tuning.accuracy import relative_error, tolerance
from egraph_xla.tuning.device import describe
from egraph_xla.tuning.session import runnable_text
from egraph_xla.tuning.synthetic_inputs import made_up_arguments

_ROUNDS = 7
_TURN_SECONDS = {"cpu": 0.015, "gpu": 0.004}

Sample = dict[str, Any]


class TuningTask(NamedTuple):
    name: str
    source: Source
    arguments: Sequence[Array] | None = None


class _Form(NamedTuple):
    name: str
    work: dict[str, float]
    text: str


class _Ready(NamedTuple):
    arguments: list[Any]
    executables: list[tuple[_Form, Executable]]
    results: int


def take_samples(subjects: Iterable[TuningTask], target: str, deadline: float = math.inf) -> Iterator[Sample]:
    """A batch is compiled on all cores, which takes most of the time, and then timed with nothing else running."""
    pending, cores = iter(subjects), os.cpu_count() or 1
    about = {"device": describe(target), "jax": jax.__version__}
    with ThreadPoolExecutor(cores) as threads:
        while time.monotonic() < deadline and (batch := list(itertools.islice(pending, cores))):
            futures = [_prepare(threads, subject, target) for subject in batch]
            wait(futures)
            for subject, future in zip(batch, futures, strict=True):
                if future.exception():
                    print(f"{subject.name}: {str(future.exception())[:300]}")
                    continue
                ready = future.result()
                for form, seconds in _timed(ready, _TURN_SECONDS[target]):
                    own = {"name": f"{subject.name} {form.name}", "work": form.work, "results": ready.results}
                    yield own | {"seconds": seconds, **about}


def _prepare(threads: ThreadPoolExecutor, subject: TuningTask, target: str) -> Future[_Ready]:
    """The other target's costs choose forms that this one's avoid, and the fit has to see those too."""
    program, forms = load(subject.source), list[_Form]()
    for chooser in TARGETS:
        costs = Path(str(resources.files("egraph_xla.costs") / f"{chooser}.json"))
        optimized = optimize_program(program, make_settings(target=target, costs=costs, tune=False), strict=True)
        forms = forms or [_Form("written", optimized.report.work_before, runnable_text(program))]
        if all(form.work != optimized.report.work_after for form in forms):
            forms.append(_Form(f"for the {chooser}", optimized.report.work_after, runnable_text(optimized.program)))
    guesses = made_up_arguments(argument_types(program)) if subject.arguments is None else [subject.arguments]
    return threads.submit(lambda: _compiled(subject.name, forms, list(guesses)[-1], target))


def _compiled(name: str, forms: list[_Form], arguments: Sequence[Array], target: str) -> _Ready:
    device = device_for(target)
    written, *others = [(form, Executable(form.text, device)) for form in forms]
    on_device = to_device(arguments, device)
    expected = written[1].results(on_device)
    ready = _Ready(on_device, [written], len(expected))
    for form, executable in others:
        error = relative_error(expected, executable.results(ready.arguments))
        if error <= tolerance(form.text, target):
            ready.executables.append((form, executable))
        else:
            print(f"{name} {form.name}: left out, since its results differ by {error:.1e}")
    return ready


def _timed(ready: _Ready, turn: float) -> Iterator[tuple[_Form, float]]:
    forms, executables = zip(*ready.executables, strict=True)
    calls = [max(1, int(turn / min(own.seconds(ready.arguments, 1) for _ in range(2)))) for own in executables]
    rounds = [
        [own.seconds(ready.arguments, count) for own, count in zip(executables, calls, strict=True)]
        for _ in range(_ROUNDS)
    ]
    return zip(forms, map(median, zip(*rounds, strict=True)), strict=True)
