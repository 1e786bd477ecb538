"""The time of a real run, by source line."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from egraph_xla.ir.graph import Graph
from egraph_xla.measuring import profile_worker
from egraph_xla.measuring.device import Device, describe
from egraph_xla.measuring.kernels import TAG
from egraph_xla.measuring.session import Session
from egraph_xla.measuring.subject import Subject
from egraph_xla.mlir.locations import source_line
from egraph_xla.mlir.program import Program


class Profile(NamedTuple):
    seconds: dict[str, float]  # by line
    runs: dict[str, float]  # of kernels
    total: float  # with the kernels that have no line


class Peaks(NamedTuple):
    flops: float  # for each second
    bytes: float


def profile_lines(subject: Subject, graphs: Sequence[Graph]) -> tuple[list[Profile], Peaks]:
    """Raises Error if the program cannot be run."""
    settings, profiles = subject.settings, []
    describe(settings.target)
    with Device(settings.target, settings.memory_limit) as device:
        session = Session(subject.program, device, subject.inputs, settings.time_limit, subject.graph)
        for graph in graphs:
            with subject.program.module.context, ir.Location.unknown():
                program = subject.lowered(graph)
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
