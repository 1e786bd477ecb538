"""The time of a real run, by source line or by op."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from egraph_xla.ir.graph import Graph
from egraph_xla.mlir.locations import source_line
from egraph_xla.mlir.program import Program
from egraph_xla.tuning import profile_worker
from egraph_xla.tuning.device import Device, describe
from egraph_xla.tuning.kernels import TAG
from egraph_xla.tuning.session import Session, numbered_ops
from egraph_xla.tuning.task import TuningTask
from egraph_xla.tuning.whole_worker import INPUT


class Profile(NamedTuple):
    seconds: dict[str, float]  # by line
    runs: dict[str, float]  # of kernels
    total: float  # with the kernels that have no line


class Peaks(NamedTuple):
    flops: float  # for each second
    bytes: float


def profile_lines(task: TuningTask, graphs: Sequence[Graph]) -> tuple[list[Profile], Peaks]:
    """Raises Error if the program cannot be run."""
    settings, profiles = task.settings, []
    describe(settings.target)
    with Device(settings.target, settings.memory_limit) as device:
        session = Session(task.program, device, task.inputs, settings.time_limit, task.graph)
        for graph in graphs:
            with task.program.module.context, ir.Location.unknown():
                program = task.lowered(graph)
                lines = _tag_lines(program)
            session.add("tagged", session.text_of(program, has_locations=True))
            kernels = session.run(profile_worker.kernels_of, ["tagged"], "tagged")
            session.unload("tagged")
            seconds, runs = defaultdict[str, float](float), defaultdict[str, float](float)
            for kernel in (kernel for kernel in kernels if kernel.tag is not None):
                seconds[lines[kernel.tag]] += kernel.seconds
                runs[lines[kernel.tag]] += kernel.runs
            profiles.append(Profile(dict(seconds), dict(runs), sum(kernel.seconds for kernel in kernels)))
        return profiles, Peaks(*device.call(profile_worker.peaks, settings.target, seconds=settings.time_limit))


def seconds_by_origin(session: Session, task: TuningTask) -> dict[int, float]:
    """Of the input. The calls of one function share its ops, and so their time."""
    numbers, sharing = numbered_ops(task.program), defaultdict[int, list[int]](list)
    for at, origin in enumerate(task.origins):
        if origin.op in numbers:  # none is, if the loops were cut short
            sharing[numbers[origin.op]].append(at)
    seconds = defaultdict[int, float](float)
    for tag, own, _ in session.run(profile_worker.kernels_of, [INPUT], INPUT, 0.0):
        for at in sharing[tag]:
            seconds[at] += own / len(sharing[tag])
    return seconds


def _tag_lines(program: Program) -> list[str]:
    """Names each op after its line's place in the result. XLA keeps names, where it drops or shortens stacks."""
    places: dict[str, int] = {}

    def tag(op: Any) -> Any:
        line = source_line(op.location, program.name)
        has_line = line != PurePath(program.name).name
        op.location = ir.Location.name(f"{TAG}{places.setdefault(line, len(places))}" if has_line else "other")
        return ir.WalkResult.ADVANCE

    program.module.operation.walk(tag)
    return list(places)
