"""Measures beside a running job, which pays for each compile in part and waits for each timing."""

import contextlib
import time
from typing import Any

from egraph_xla.ir.graph import Graph
from egraph_xla.lowering.runtime import Precompiled
from egraph_xla.tuning import policy
from egraph_xla.tuning.device import Device
from egraph_xla.tuning.job import Job
from egraph_xla.tuning.measure import DeviceMeasurer
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.task import TuningTask
from egraph_xla.tuning.timing import Comparison
from egraph_xla.tuning.whole_worker import Compiled


class MeasurerBesideAJob(DeviceMeasurer):
    share_for_cutouts, _patience = policy.CUTOUTS_BESIDE_A_JOB, policy.PATIENCE_BESIDE_A_JOB

    def __init__(self, job: Job, task: TuningTask, device: Device, log: dict[str, Any], is_too_short: bool) -> None:
        self._job, self.compile_patience = job, 1.0 if job.is_waiting else policy.PATIENCE_BESIDE_A_JOB
        super().__init__(task, device, log, is_too_short)

    @property
    def _precompiled(self) -> Precompiled | None:
        return self._job.precompiled

    @property
    def _seconds_for_a_run(self) -> float:
        return max(self._patience * policy.FOR_A_RUN, super()._seconds_for_a_run)

    def _quiet(self) -> contextlib.AbstractContextManager[None]:
        return self._job.paused()

    def seconds_left(self, seconds: float) -> float:
        return min(self._job.seconds_left(seconds, self.input.seconds), self._task.deadline - time.monotonic())

    def compile(self, name: str, graph: Graph, seconds: float) -> Compiled | None:
        self._job.spent += self._job.interference * self.input.seconds
        return super().compile(name, graph, seconds)

    def compare(self, rival: str, name: str, rule: StoppingRule) -> Comparison:
        return super().compare(rival, name, rule._replace(seconds=min(rule.seconds, policy.RACE_BESIDE_A_JOB)))

    def profile(self) -> dict[int, float]:
        """It is not worth the job's wait."""
        return {}
