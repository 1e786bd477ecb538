"""What is measured. Each step runs in a process of its own, and its record is kept under its key."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from egraph_xla.lowering.native import machine
from egraph_xla.tuning.device import describe
from experiments import calls, function_errors, guards, jobs, overhead, peer, scaling, whole_jobs
from experiments.common import Record
from experiments.programs.structure import CASES

OLDEST, NEWEST = VERSIONS = "oldest", "newest"  # of jax
ORDINARY = ("unseen", "everyday", "models")
OTHER_MODES = ("tune=False", "optimize")  # on the unseen programs
SHORT_JOBS, LONG_JOBS = ("short job 1", "short job 2", "short job 3"), ("long job",)  # each is one repeat
_LONGER = 20
SCALES = {
    "4-layers": "A transformer's gradient, 4 layers",
    "40-layers": "The same with 40 layers",
    "deep-chain": "One long chain",
    "constants-as-bytecode": "1 GiB of constants",
}


class Step(NamedTuple):
    key: tuple[str, ...]  # it starts with the version
    function: Callable[..., Record]
    arguments: tuple[Any, ...] = ()


def environment() -> Record:
    return {"jax": version("jax"), "machine": describe("cpu"), "vector_bits": 8 * machine.processor().vector_bytes}


def steps(programs: Path) -> Iterator[Step]:
    def of_a_set(name: str, contender: str, own: str) -> Iterator[Step]:
        for path in sorted((programs / name).glob("*.mlir")):
            yield Step((own, contender, name, path.stem), calls.of_a_file, (str(path), contender))

    for own in VERSIONS:
        yield Step((own, "environment"), environment)
    for repeat, name in product(SHORT_JOBS, jobs.NAMES):
        yield Step((NEWEST, repeat, name), whole_jobs.measure, (whole_jobs.script_of(name), 1, 2))
    for repeat, name in product(LONG_JOBS, jobs.NAMES):
        yield Step((NEWEST, repeat, name), whole_jobs.measure, (whole_jobs.script_of(name), _LONGER, 1))
    for own in VERSIONS:
        for name in (*ORDINARY, "stepping"):
            yield from of_a_set(name, "default", own)
    for name in ORDINARY:
        yield from of_a_set(name, peer.NAME, OLDEST)
    for mode in OTHER_MODES:
        yield from of_a_set("unseen", mode, NEWEST)
    for name in CASES:
        yield Step((NEWEST, "default", "structure", name), calls.of_a_case, (name,))
    for dtype in ("float32", "float64"):
        yield Step((NEWEST, "guard", dtype), guards.measure, (dtype, 2048, 100))
    yield Step((OLDEST, "functions"), function_errors.worst_of_all)
    yield Step((NEWEST, "overhead"), overhead.measure)
    for name in SCALES:
        yield Step((NEWEST, "scale", name), scaling.measure, (name,))
