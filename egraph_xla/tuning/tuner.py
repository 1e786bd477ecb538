"""Decides what to change: by measurement where it can, and else by the cost model."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

from egraph_xla.costs.model import CostModel
from egraph_xla.errors import Error
from egraph_xla.search.outcome import Variation
from egraph_xla.system.worker import ask
from egraph_xla.tuning import for_kernels, policy, precedents, static_policy
from egraph_xla.tuning.bounds import SAME
from egraph_xla.tuning.change import Candidate, Config, Status, patches_of
from egraph_xla.tuning.device import Device, describe
from egraph_xla.tuning.first_trips import with_first_trips
from egraph_xla.tuning.measure import DeviceMeasurer
from egraph_xla.tuning.microbenchmarks import Microbenchmarks
from egraph_xla.tuning.moves import AfterKernels, Moves, NoMoves
from egraph_xla.tuning.record import TuningRecord
from egraph_xla.tuning.replay import replayed
from egraph_xla.tuning.reporting import matters, result_of
from egraph_xla.tuning.search import AS_WRITTEN, FIRST, IN_KERNELS, WITHOUT_RULES, Search
from egraph_xla.tuning.space import Space
from egraph_xla.tuning.task import TuningResult, TuningTask


def tune(task: TuningTask) -> TuningResult:
    settings, space = task.settings, Space(task)
    if not settings.measures:
        return _untimed(space, _by_model(space), None)
    log: dict[str, Any] = {"measured": False, "inputs": "made up" if task.inputs is None else "given"}
    log |= {"candidates": [], "busy": False}
    try:
        log["device"] = describe(settings.target)
    except Error as error:
        result = _untimed(space, _by_model(space), log | {"reason": str(error)})
    else:
        result = _by_its_first_trips(space, log) or _on_the_device(space, log)
    if settings.tune_budget and result.log and not result.log["measured"] and "reason" in result.log:
        return result._replace(warnings=(*result.warnings, f"the whole program was not tuned: {result.log['reason']}"))
    return result


def predicted_saving(task: TuningTask) -> float:
    """The share of the time that a search might save, by the cost model alone."""
    space = Space(task)
    space.is_raced = True
    if (saving := for_kernels.saving_without_rules(space)) >= policy.AMPLE_SAVING:
        return saving
    ask("no hurry")  # a search takes seconds, and seldom finds as much
    return max(0.0, 1 - space.price(_by_model(space)) / max(1.0, space.price(Config())))


def _proposed(space: Space) -> Config:
    model = CostModel(space.task.settings.constants)
    return static_policy.by_the_model(space.task.graph, space.propose(Variation()), model)


def _by_model(space: Space) -> Config:
    config = _proposed(space)
    if space.task.settings.target == "gpu":
        return static_policy.for_an_untimed_gpu(space.task.graph, config, CostModel(space.task.settings.constants))
    is_for_kernels = for_kernels.are_promising(space)
    return for_kernels.in_kernels(space, config) if is_for_kernels else space.with_favoured_transforms(config)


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
        config, log["reason"] = _by_model(space), "it is too short to time"
        if not (any(change.is_foreign for change in config) or _may_be_xlas_own(config)):
            return _untimed(space, config, log)
    elif (precedent := precedents.recall(space)) and precedent.is_input:
        return result_of(space, Config(), True)._replace(log=log | {"reason": "a like shape gained nothing"})
    with Device(settings.target, settings.memory_limit, task.on_step, task.deadline) as device:
        return device.run(
            lambda: _measured(Space(task), device, copy.deepcopy(log), is_too_short, precedent), task.graph
        )


def _measured(
    space: Space, device: Device, log: dict[str, Any], is_too_short: bool, precedent: TuningRecord | None
) -> TuningResult:
    measurer = DeviceMeasurer(space.task, device, log, is_too_short)
    cutouts = Microbenchmarks(space, measurer)
    best = _confirmed(space, precedent, measurer, log) if precedent else None
    if not is_too_short:
        best = best or _without_rules(space, measurer, log) or _in_kernels(space, cutouts, measurer, log)
    if not best:
        best = Candidate(FIRST, _by_model(space) if is_too_short else cutouts.favoured())
        if cutouts.unsettled or _needs_a_race(space, best.config):
            best = _searched(space, Moves(space, cutouts, measurer.profile), measurer, best.config, log)
    log["cutouts"] = {"timed": cutouts.timed, "remembered": cutouts.remembered}
    result = _result(space, best, measurer, device.failures, log)
    if log["measured"] and result.lifetime == math.inf:
        if not log.get("from_another_shape"):
            precedents.remember(space, result.record)
        elif result.is_input:
            precedents.remember(space, None)
    return result


def _confirmed(
    space: Space, precedent: TuningRecord, measurer: DeviceMeasurer, log: dict[str, Any]
) -> Candidate | None:
    """What is left of another shape's winner, once it has raced the input."""
    if not measurer.can_compile:
        return None
    measurer.start_early()
    config = replayed(space, precedent)[0]
    measurer.start(partial(space.graph, config))
    if not measurer.can_time:
        return None
    log["from_another_shape"] = True
    return Search(NoMoves(space), measurer, 0, log).run(config)


def _without_rules(space: Space, measurer: DeviceMeasurer, log: dict[str, Any]) -> Candidate | None:
    """Kernels alone, if they save so much that a running job should not wait for rules. Its next round has those."""
    job, settings = space.task.job, space.task.settings
    if not job or job.round or job.is_waiting or settings.rule_texts or settings.tune_budget:
        return None
    if for_kernels.saving_without_rules(space) < policy.AMPLE_SAVING:
        return None
    space.is_raced = True
    config = for_kernels.in_kernels(space, Config())
    measurer.start(partial(space.graph, config))
    if not measurer.can_time:
        return None
    best = Search(NoMoves(space), measurer, 0, log).run(config, WITHOUT_RULES)
    if 1 - 1 / (best.speedup or 1) < policy.SAVING_BY_KERNELS:
        measurer.discard(best.name)
        return None
    job.was_short = True
    return best


def _in_kernels(
    space: Space, cutouts: Microbenchmarks, measurer: DeviceMeasurer, log: dict[str, Any]
) -> Candidate | None:
    """The winner of a search that starts from kernels of our own, if those promise a gain."""
    space.is_raced = True
    if for_kernels.are_promising(space):
        measurer.start_early()
        config = for_kernels.in_kernels(space, proposed := _proposed(space))
        measurer.start(partial(space.graph, config))
        if not measurer.can_time:
            space.is_raced = False
            config = for_kernels.in_kernels(space, proposed) if for_kernels.are_promising(space) else Config()
        if measurer.can_compile and any(own.is_native for own in config):
            moves = AfterKernels(space, cutouts, measurer.profile, proposed)
            return Search(moves, measurer, space.task.settings.tune_budget, log).run(config, IN_KERNELS)
    space.is_raced = False
    return None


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


def _may_be_xlas_own(config: Config) -> bool:
    """XLA makes many plain changes itself, and then the report should not claim them."""
    return all(change.is_plain for change in config) and any(map(matters, patches_of(config)))


def _needs_a_race(space: Space, config: Config) -> bool:
    """Our plain changes are safe, except that XLA compiles a loop as a whole, and may take another path for it.

    So it may on a GPU, where it matches patterns for its libraries.
    """
    task, space.is_raced = space.task, True
    if (
        task.settings.tune_budget
        or task.settings.target == "gpu"
        or any(scope.trips > 1 for scope in task.graph.scopes)
    ):
        return True
    if any(change.is_foreign or not change.is_plain for change in config) or _may_be_xlas_own(config):
        return True
    offers = (space.offered(transform, config) for transform in space.transforms)
    return any(policy.EVEN_CHANCE * sum(own.share for own in offer) >= policy.LEAST_VALUE for offer in offers)


def _searched(space: Space, moves: Moves, measurer: DeviceMeasurer, config: Config, log: dict[str, Any]) -> Candidate:
    measurer.start()
    graph, space.is_raced = space.task.graph, measurer.can_time
    if not (measurer.can_run or measurer.is_too_short):
        config = static_policy.without_the_weak(config)
    if not measurer.can_run and space.task.settings.target == "gpu":
        config = static_policy.for_an_untimed_gpu(graph, config, space.model)
    if not measurer.can_compile:
        config = static_policy.within_memory(graph, static_policy.within_ops(graph, config, is_checked=False))
        return Candidate(FIRST, space.with_favoured_transforms(config))
    return Search(moves, measurer, space.task.settings.tune_budget, log).run(space.with_favoured_transforms(config))
