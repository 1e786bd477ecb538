"""Decides what to change: by measurement where it can, and else by the cost model."""

import copy
import math
from dataclasses import replace
from typing import Any

from egraph_xla.costs.model import CostModel
from egraph_xla.errors import Error
from egraph_xla.system.worker import ask
from egraph_xla.tuning import for_kernels, policy, precedents, static_policy
from egraph_xla.tuning.bounds import SAME
from egraph_xla.tuning.change import Candidate, Config, Status
from egraph_xla.tuning.device import Device, describe
from egraph_xla.tuning.first_trips import with_first_trips
from egraph_xla.tuning.measure import DeviceMeasurer
from egraph_xla.tuning.measure_beside import MeasurerBesideAJob
from egraph_xla.tuning.openings import Openings, by_model, may_be_xlas_own
from egraph_xla.tuning.record import TuningRecord
from egraph_xla.tuning.replay import replayed
from egraph_xla.tuning.reporting import result_of
from egraph_xla.tuning.search import AS_WRITTEN
from egraph_xla.tuning.space import Space
from egraph_xla.tuning.task import TuningResult, TuningTask


def tune(task: TuningTask) -> TuningResult:
    settings, space = task.settings, Space(task)
    if not settings.measures:
        return _untimed(space, by_model(space), None)
    log: dict[str, Any] = {"measured": False, "inputs": "made up" if task.inputs is None else "given"}
    log |= {"candidates": [], "busy": False}
    try:
        log["device"] = describe(settings.target)
    except Error as error:
        result = _untimed(space, by_model(space), log | {"reason": str(error)})
    else:
        result = _by_its_first_trips(space, log) or _on_the_device(space, log)
    if settings.tune_budget and result.log and not result.log["measured"] and "reason" in result.log:
        return result._replace(warnings=(*result.warnings, f"the whole program was not tuned: {result.log['reason']}"))
    return result


def predicted_saving(task: TuningTask, has_had_a_round: bool) -> float:
    """The share of the time that a round might save, by the cost model alone. A later one only adds the rules."""
    space = Space(task)
    space.is_raced = True
    by_kernels = for_kernels.gain_without_rules(space)
    if not has_had_a_round and (saving := policy.likely_saving(by_kernels)) >= policy.SAVING_BY_KERNELS:
        return saving
    ask("no hurry")  # a search takes seconds, and seldom finds as much
    in_all = space.price(Config()) / max(1.0, space.price(by_model(space)))
    return policy.likely_saving(in_all / by_kernels if has_had_a_round else max(in_all, by_kernels))


def _untimed(space: Space, config: Config, log: dict[str, Any] | None) -> TuningResult:
    return result_of(space, config, _is_input(space, config))._replace(log=log)


def _is_input(space: Space, config: Config) -> bool:
    """Writing a graph out hoists and shares values, which on a GPU can cost kernels and memory."""
    return not config and space.task.settings.target == "gpu"


def _by_its_first_trips(space: Space, log: dict[str, Any]) -> TuningResult | None:
    """For a call that is too long to time, what wins with its loops cut short."""
    task = space.task
    seconds = (task.job and task.job.call_seconds) or space.total / 1e9
    is_long = seconds >= 2 * policy.FOR_A_RUN or (task.job and task.job.is_waiting)
    if not is_long or not (short := with_first_trips(task.graph, policy.LONG_CALL / seconds)):
        return None
    if task.job:
        task.job.precompiled = None  # it makes all the trips
    found = _on_the_device(Space(replace(task, program=task.lowered(short), graph=short)), copy.deepcopy(log))
    if not (found.log and found.log["measured"]):
        return None
    whole = Space(task)
    config = replayed(whole, found.record)[0]
    if not static_policy.keeps_its_memory(task.graph, whole.graph(config)):
        return None
    result = result_of(whole, config, found.is_input)
    return found._replace(outcome=result.outcome, record=result.record, log=found.log | {"by_its_first_trips": True})


def _on_the_device(space: Space, log: dict[str, Any]) -> TuningResult:
    task, settings, precedent = space.task, space.task.settings, None
    nanoseconds = max(space.total, sum(CostModel(settings.constants).node_times(task.graph)))
    if is_too_short := nanoseconds < policy.LEAST_NANOSECONDS and not settings.tune_budget:
        config, log["reason"] = by_model(space), "it is too short to time"
        if not (any(change.is_foreign for change in config) or may_be_xlas_own(config)):
            return _untimed(space, config, log)
    elif (precedent := precedents.recall(space)) and precedent.is_input:
        return result_of(space, Config(), True)._replace(log=log | {"reason": "a like shape gained nothing"})
    with Device(settings.target, settings.memory_limit, task.on_step, task.deadline) as device:
        if task.job and settings.target == "cpu":  # this is a child already, and the job would pay for starting another
            device.stay_in_process()
        return device.run(
            lambda: _measured(Space(task), device, copy.deepcopy(log), is_too_short, precedent), task.graph
        )


def _measured(
    space: Space, device: Device, log: dict[str, Any], is_too_short: bool, precedent: TuningRecord | None
) -> TuningResult:
    given = space.task, device, log, is_too_short
    measurer = MeasurerBesideAJob(space.task.job, *given) if space.task.job else DeviceMeasurer(*given)
    best = Openings(space, measurer, log).winner(precedent)
    result = _result(space, best, measurer, device.failures, log)
    if log["measured"] and result.lifetime == math.inf:
        if not log.get("from_another_shape"):
            precedents.remember(space, result.record)
        elif result.is_input:
            precedents.remember(space, None)
    return result


def _result(
    space: Space, best: Candidate, measurer: DeviceMeasurer, failures: list[str], log: dict[str, Any]
) -> TuningResult:
    wrong = [change for change in space.changes if change.refusal == Status("other results")]
    first = space.variations[0][1] if space.variations else Config()
    if forced := {own for own in first if own.support.verdict == "forced" and own not in wrong} - best.config:
        best = Candidate("forced changes" if best is AS_WRITTEN else best.name, best.config | forced)
    log |= {"winner": best.name, "speedup": best.speedup}
    by = "measurement" if log["measured"] or any(log["cutouts"].values()) else "model"
    if by == "model":
        log.setdefault("reason", "no change was large enough to time")
    if best is AS_WRITTEN and {own.get("dropped") for own in log["candidates"]} == {SAME.reason}:
        log["reason"] = SAME.reason
    warnings = [f"`{own.name}` changed the results, and was left out" for own in wrong if own.is_foreign]
    if not measurer.can_run and any(own.is_foreign for own in best.config):
        warnings.append(f"the results of your rules were not compared with the input's: {log['reason']}")
    warnings += [f"a timing failed ({failure}), so this result is not kept" for failure in failures[:1]]
    is_provisional = log["busy"] or measurer.is_machine_full
    lifetime = 0 if failures else policy.PROVISIONAL_SECONDS if is_provisional else math.inf
    is_input = best is AS_WRITTEN or (best.speedup is None and _is_input(space, best.config))
    result = result_of(space, best.config, is_input)
    return result._replace(by=by, log=log, warnings=tuple(dict.fromkeys(warnings)), lifetime=lifetime)
