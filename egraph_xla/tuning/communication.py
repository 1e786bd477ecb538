"""Checks, with XLA's own partitioner, that a rewrite of a sharded program adds no communication."""

import math
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from egraph_xla.costs.model import CostModel
from egraph_xla.lowering.formats import bytecode, runnable_copy
from egraph_xla.mlir import xla
from egraph_xla.mlir.program import Program
from egraph_xla.system.worker import Worker, WorkerFailure
from egraph_xla.tuning import policy
from egraph_xla.tuning.task import TuningResult, TuningTask

_COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-\w+(?:-all)?|reduce-scatter|collective-[a-z]+|ragged-all-to-all)(?:-start)?\("
)


def without_more_communication(task: TuningTask, decide: Callable[[TuningTask], TuningResult]) -> TuningResult:
    """Rewrites that are local under any sharding are safe. Others must prove so under this one."""
    program, local = task.program, decide(task)
    devices = program.devices
    if (
        not program.has_all_shardings
        or devices > policy.MOST_DEVICES
        or len(local.outcome.graph.nodes) > policy.MOST_PARTITIONED_NODES
    ):
        return local
    free, model = decide(replace(task, may_communicate=True)), CostModel(task.settings.constants)
    if model.price(free.outcome.work[1]) > (1 - policy.SAVING_WORTH_PARTITIONING) * model.price(local.outcome.work[1]):
        return local
    worker = Worker(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(devices), XLA_FLAGS="")

    def collectives_of(own: Program) -> Any:
        module, seconds = bytecode(runnable_copy(own)), min(policy.FOR_PARTITIONING, task.deadline - time.monotonic())
        memory = task.settings.memory_limit
        return worker.call(f"{__name__}:collectives", module, own.count("replicas"), seconds=seconds, memory=memory)

    try:
        before, after = map(collectives_of, (program, task.lowered(free.outcome.graph)))
    except WorkerFailure as failure:
        warning = f"only local rewrites were made, since the partitioner could not check others: {failure}"
        return local._replace(warnings=(*local.warnings, warning[:300]))
    finally:
        worker.stop()
    return free if after <= before else local


def collectives(module: bytes, replicas: int) -> Counter[str]:
    """How many collectives of each kind the partitioned program has, and how many elements they move."""
    compiled = xla.compile_module(module, jax.devices(), replicas, shardy=b"sdy" in module)
    found: Counter[str] = Counter()
    for shapes, kind in _COLLECTIVE.findall(compiled.hlo_modules()[0].to_string()):
        found[kind] += 1
        found[f"{kind} elements"] += sum(
            math.prod(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[([\d,]*)]", shapes)
        )
    return found
