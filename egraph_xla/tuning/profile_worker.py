"""What the measuring worker runs to profile a program that it holds."""

import tempfile
import timeit
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from egraph_xla.errors import OptimizationError
from egraph_xla.lowering.runtime import device_for
from egraph_xla.tuning.kernels import CompiledModule
from egraph_xla.tuning.whole_worker import loaded

_SECONDS, _MOST_RUNS = 0.2, 20
_SIDE, _ELEMENTS = 1024, 1 << 21


class Kernel(NamedTuple):
    tag: int | None
    seconds: float  # in one run of the program
    runs: float


def kernels_of(name: str, seconds: float = _SECONDS) -> list[Kernel]:
    executable, arguments = loaded(name)
    runs = int(seconds / min(executable.seconds(arguments, 1) for _ in range(2))) if seconds else 1
    runs = max(1, min(_MOST_RUNS, runs))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        jax.profiler.start_trace(folder, profiler_options=options)
        try:
            executable.seconds(arguments, runs)
        finally:
            jax.profiler.stop_trace()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    module, spans = CompiledModule(executable.hlo), defaultdict[str, list[float]](list)
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        if event.name in module:
            spans[event.name].append(event.duration_ns / 1e9)
    if not spans:
        raise OptimizationError("the profiler saw no kernel")
    return [
        Kernel(module.tag_of(kernel), sum(own) / runs, len(own) / runs)
        for kernel, own in spans.items()
        if module.is_kernel(kernel, spans)
    ]


def peaks(target: str) -> tuple[float, float]:
    """FLOPs and bytes for each second, from a large product and a large sum of two arrays."""

    def seconds(function: Any, *shape: int) -> float:
        x, y = (jax.device_put(np.ones(shape, np.float32), device_for(target)) for _ in range(2))
        jitted = jax.jit(function)
        return min(timeit.repeat(lambda: jitted(x, y).block_until_ready(), number=1, repeat=10))

    return 2 * _SIDE**3 / seconds(jax.lax.dot, _SIDE, _SIDE), 12 * _ELEMENTS / seconds(jax.lax.add, _ELEMENTS)
