"""Deciding by measurement. Programs are really compiled and run, but the clock's answers are scripted."""

import json
import os
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import compiler

import egraph_xla
from egraph_xla.checking.cases import build_case, graph_of, parse_example
from egraph_xla.checking.programs import random_case
from egraph_xla.checking.trial import Trial
from egraph_xla.explaining import text
from egraph_xla.language import library
from egraph_xla.lowering.runtime import Precompiled
from egraph_xla.mlir import xla
from egraph_xla.pipeline import optimize_program
from egraph_xla.readers.arguments import argument_types
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.report import summary
from egraph_xla.search.outcome import Variation
from egraph_xla.search.saturation.applier import Limits
from egraph_xla.search.settings import make_settings
from egraph_xla.tuning import cutout_worker, device, policy, timing, whole_worker
from egraph_xla.tuning.decision_cache import CODEC
from egraph_xla.tuning.job import Job
from egraph_xla.tuning.measure import DeviceMeasurer
from egraph_xla.tuning.moves import Moves
from egraph_xla.tuning.policy import StoppingRule
from egraph_xla.tuning.synthetic_inputs import Hints, index_limits, made_up_arguments
from egraph_xla.tuning.task import TuningTask
from egraph_xla.tuning.timing import Comparison, Ratio
from egraph_xla.tuning.weights import Weights
from tests.support import assert_close, chain, lower, normal, ops, optimized, run, used_rules, write_rule

LARGE = (normal(768, 768), normal(768, 768), normal(768))
LONGER = {"tune": True, "tune_budget": 1}


class Clock:
    """Answers every duel with a given speed-up, and records what the worker was asked."""

    def __init__(self):
        self.cutout, self.whole, self.spread, self.busy, self.calls = 3.0, 3.0, 1.01, False, []
        self.by_entrant = {}

    def count(self, function):
        return sum(called is function for called, _ in self.calls)


@pytest.fixture
def clock(monkeypatch):
    clock, call = Clock(), device.Device.call

    def scripted(self, function, *args, seconds):
        clock.calls.append((function, args))
        found = call(self, function, *args, seconds=120)
        if isinstance(found, whole_worker.Compiled):
            return found._replace(seconds=0.1)
        if not isinstance(found, Comparison):
            return found
        speedup = clock.cutout if function is cutout_worker.time_forms else clock.by_entrant.get(args[1], clock.whole)
        return Comparison(Ratio(speedup, speedup / clock.spread, speedup * clock.spread), found.seconds, clock.busy)

    monkeypatch.setattr(device.Device, "call", scripted)
    for name in ("FOR_CUTOUTS", "FOR_LARGE_CUTOUTS", "AT_LENGTH"):
        monkeypatch.setattr(policy, name, 300.0)
    monkeypatch.setattr(policy, "BRIEFLY", 0.0)
    return clock


def measured(function, *args, **options):
    return optimized(function, *args, **{"tune": None, "tolerance": 1e-3} | options)


def layers(count):
    def function(a, b, v):
        for layer in range(count):
            v = lax.optimization_barrier(chain(a[layer], b[layer], v))
        return v

    return function, [normal(512, 512) / 20] * count, [normal(512, 512) / 20] * count, normal(512)


def test_a_gain_is_kept_and_marked_as_measured(clock):
    report = measured(chain, *LARGE).report
    assert [(c.verdict, c.measured_speedup) for c in report.changes] == [("measured", 3.0)]
    assert (report.decided_by, report.tuning["speedup"]) == ("measurement", 3.0)
    assert "measured 3.00x on a cut-out" in text.changes(report)
    assert egraph_xla.Report.from_json(report.to_json()) == report


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ({"cutout": 0.5}, "measured slower"),
        ({"cutout": 1.2, "whole": 1.2, "spread": 1.5}, "no clear gain"),
        ({"cutout": 1.2, "whole": 1.0, "busy": True}, "no clear gain"),
        ({"whole": 0.8}, "measured slower"),
    ],
)
def test_a_loss_or_a_doubt_keeps_the_inputs_form(clock, script, verdict):
    vars(clock).update(script)
    report = measured(chain, *LARGE).report
    assert report.changes == []
    assert report.tuning["busy"] == clock.busy
    assert report.declined[0].verdict == verdict
    assert {rule.name: rule.status for rule in report.rules}["regroup-products"] == verdict


@pytest.mark.parametrize(("whole", "is_made"), [(3.0, True), (1.0, False), (0.5, False)])
def test_a_doubtful_change_gets_a_race_of_its_own(clock, whole, is_made):
    clock.cutout, clock.whole = 1.0, whole
    report = measured(chain, *LARGE).report
    assert "with the doubtful changes" in [candidate["name"] for candidate in report.tuning["candidates"]]
    assert bool(report.changes) == is_made


def test_equal_layers_and_a_second_program_pay_once(clock):
    report = measured(*layers(1)).report
    once = clock.count(cutout_worker.time_forms)
    assert once == report.tuning["cutouts"]["timed"] > 0
    assert len(measured(*layers(3)).report.changes) == 3
    assert clock.count(cutout_worker.time_forms) == once


def test_a_verdict_in_doubt_is_not_stored(clock):
    clock.cutout, clock.spread = 1.2, 1.5
    measured(*layers(1))
    clock.cutout, clock.spread = 3.0, 1.01
    assert len(measured(*layers(2)).report.changes) == 2


def test_a_rerun_gives_the_same_bytes_and_runs_nothing(clock):
    source = lower(chain, *LARGE)
    first = egraph_xla.optimize(source)
    clock.cutout, clock.calls = 0.5, []
    second = egraph_xla.optimize(source)
    assert (second.stablehlo, second.report.changes) == (first.stablehlo, first.report.changes)
    assert (first.report.cached, second.report.cached, clock.calls) == (False, True, [])


def test_a_plain_change_needs_no_cut_out_and_no_race_if_xla_makes_it_too(clock):
    report = measured(lambda x: jnp.tanh(x.T.T), LARGE[0]).report
    assert ([change.verdict for change in report.declined], report.changes) == (["same program"], [])
    assert clock.count(cutout_worker.time_forms) + clock.count(whole_worker.compare_loaded) == 0


@pytest.mark.parametrize(("speedup", "is_kept"), [(1.01, False), (1.04, True)])
def test_rewrites_that_only_tie_the_race_are_undone(clock, speedup, is_kept):
    clock.whole = speedup
    report = measured(chain, *LARGE).report
    assert bool(report.changes) == is_kept
    assert is_kept or "no clear gain" in {change.verdict for change in report.declined}


def test_a_loop_that_is_slower_in_any_form_goes_back_as_it_came(clock):
    clock.whole, source = 0.5, lower(lambda x: lax.fori_loop(0, 9, lambda _, y: jnp.sin(y.T.T), x), LARGE[0])
    result = egraph_xla.optimize(source, strict=True)
    assert ops(result.stablehlo)["transpose"] == 2
    assert "the input as it came" in summary(result.report)


@pytest.mark.parametrize("options", [{"tune": False}, {"target": "gpu"}])
def test_the_model_alone_runs_nothing_and_says_so(clock, options):
    if "target" in options and jax.default_backend() == "gpu":
        pytest.skip("the target is present")
    shapes = [jax.ShapeDtypeStruct((4096,) * own.ndim, own.dtype) for own in LARGE]
    report = egraph_xla.optimize(lower(chain, *shapes), strict=True, **options).report
    assert (report.decided_by, report.warnings, clock.calls) == ("model", [], [])
    assert "the cost model decided alone" in summary(report)
    assert "predicted to save" in text.changes(report)


def report_for_rows(fast, rows):
    fast(normal(rows, 768), *LARGE[1:])
    return fast.reports[-1]


def test_another_shape_only_confirms_the_winner(clock):
    fast = egraph_xla.jit(lambda *args: chain(*args), strict=True)
    assert "from_another_shape" not in report_for_rows(fast, 700).tuning
    clock.calls.clear()
    report = report_for_rows(fast, 600)
    assert (report.tuning["from_another_shape"], "regroup-products" in used_rules(report)) == (True, True)
    assert (clock.count(cutout_worker.time_forms), clock.count(whole_worker.compare_loaded)) == (0, 1)
    assert "from_another_shape" not in report_for_rows(fast, 40).tuning


def test_a_winner_that_loses_on_another_shape_is_withdrawn(clock):
    fast = egraph_xla.jit(lambda *args: chain(*args), strict=True)
    report_for_rows(fast, 700)
    clock.whole = 0.5
    assert report_for_rows(fast, 600).changes == []
    assert "from_another_shape" not in report_for_rows(fast, 500).tuning
    clock.calls.clear()
    assert (report_for_rows(fast, 400).tuning["reason"], clock.calls) == ("a like shape gained nothing", [])


def test_wrong_costs_do_not_excuse_a_change_from_its_trial(clock, tmp_path):
    costs = tmp_path / "costs.json"
    free = dict.fromkeys(egraph_xla.optimize(lower(jnp.abs, LARGE[0]), tune=False).report.work_before, 0)
    costs.write_text(json.dumps({"format": 1, "nanoseconds": free | {"library_call": 0, "arithmetic": 1e-3}}))
    rule = write_rule(tmp_path, "(rewrite (Abs x) (Power (Power x 2) 0.5))")
    options, clock.cutout = {"costs": costs, "rules": rule, "disable": "scalar.egg"}, 0.1
    assert optimized(jnp.abs, LARGE[0], **options).report.changes
    assert measured(jnp.abs, LARGE[0], **options).report.changes == []


def test_a_program_with_other_results_is_dropped(clock, tmp_path):
    result = egraph_xla.optimize(
        lower(jnp.sin, normal(100_000)), rules=write_rule(tmp_path, "(rewrite (Sine x) (Abs x))")
    )
    assert ops(result.stablehlo)["sine"] == 1
    assert "differ" in result.report.tuning["candidates"][0]["dropped"]


def test_a_crash_on_the_device_warns_and_is_not_remembered(clock, monkeypatch):
    call = device.Device.call

    def crashing(self, function, *args, seconds):
        crashes = function is whole_worker.load and args[1] == "cut-outs"
        return call(self, os.abort, seconds=seconds) if crashes else call(self, function, *args, seconds=seconds)

    monkeypatch.setattr(device.Device, "call", crashing)
    report = egraph_xla.optimize(lower(chain, *LARGE), strict=True).report
    assert report.changes == []
    assert "crash" in report.tuning["candidates"][0]["dropped"]
    assert "a timing failed (crash" in report.warnings[0]
    monkeypatch.setattr(device.Device, "call", call)
    assert measured(chain, *LARGE).report.changes


@pytest.mark.parametrize("tune", [None, False])
def test_pairs_that_xla_fuses_away_are_not_stored(clock, tune):
    def temporaries(jit):
        nearest = jit(lambda a: ((a[:, None] - a[None]) ** 2).sum(-1).min(1))
        compiled = nearest.lower(jax.ShapeDtypeStruct((8_000, 3), "float32")).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(egraph_xla.jit(strict=True, tune=tune)) <= 2 * temporaries(jax.jit) + (32 << 20)


def test_unrolling_is_refused_for_its_compile_time(monkeypatch):
    def depthwise(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=64)

    monkeypatch.setattr(policy, "HARMLESS_OPS", 20)
    report = optimized(depthwise, normal(4, 28, 28, 64), normal(5, 5, 1, 64)).report
    assert {rule.name: rule.status for rule in report.rules}["convolution-by-taps"] == "refused for compile time"


@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_program_with_callbacks_races_and_each_effect_happens_once(clock, is_ordered):
    seen = []

    def function(a, b, v):
        scale = jax.pure_callback(lambda x: seen.append("pure") or x, v, v)
        jax.debug.callback(lambda _: seen.append("printed"), a @ b @ v, ordered=is_ordered)
        return scale

    fast = egraph_xla.jit(function, strict=True)
    np.testing.assert_array_equal(fast(*LARGE), LARGE[2])
    jax.effects_barrier()
    assert sorted(seen) == ["printed", "pure"]
    assert "regroup-products" in used_rules(*fast.reports)
    assert fast.reports[0].tuning["speedup"] == 3


def test_any_other_effect_is_never_run(clock):
    def function(a, b, v):
        return jax.ffi.ffi_call("log_it", v, has_side_effect=True)(a @ b @ v)

    report = egraph_xla.optimize(lower(function, *LARGE), strict=True).report
    assert ("regroup-products" in used_rules(report), clock.count(whole_worker.load)) == (True, 0)
    assert "side effects (log_it)" in report.tuning["reason"]


SLIP = '(rewrite (Reduce (Tanh x) Add over) (Tanh (Reduce x Add over)) {} :name "slip")'


@pytest.mark.parametrize(("side", "option"), [(256, ""), (8, ":force")])
def test_a_false_rule_of_the_users_is_caught_even_if_it_only_removes_work(clock, tmp_path, side, option):
    x = normal(side, side)
    result = egraph_xla.optimize(
        lower(lambda x: jnp.tanh(x.T.T).sum(1), x), rules=write_rule(tmp_path, SLIP.format(option))
    )
    assert_close(run(result.stablehlo, x), [np.tanh(x).sum(1)])
    assert result.report.warnings == ["`slip` changed the results, and was left out"]


def test_results_are_compared_where_the_inputs_are_finite(clock, tmp_path):
    source = lower(lambda x: (jnp.tanh(x).sum(1), jnp.log(-1 - abs(x))), normal(256, 256))
    report = egraph_xla.optimize(source, rules=write_rule(tmp_path, SLIP.format(""))).report
    assert (report.tuning["finite_results"], "slip" in used_rules(report)) == (False, False)


@pytest.mark.parametrize(("cutout", "whole", "is_made"), [(3.0, 3.0, True), (1.0, 3.0, True), (0.5, 3.0, False)])
def test_a_rule_can_ask_for_a_timing_that_the_model_would_not(clock, tmp_path, cutout, whole, is_made):
    rule = write_rule(tmp_path, '(rewrite (Abs x) (Multiply x (Sign x)) :try :name "the-long-way")', "fast")
    clock.cutout, clock.whole, options = cutout, whole, {"rules": rule, "numerics": "fast", "disable": "algebra"}
    assert not optimized(jnp.abs, LARGE[0], **options).report.changes
    assert ("the-long-way" in used_rules(measured(jnp.abs, LARGE[0], **options).report)) == is_made


def test_a_profile_finds_the_op_that_takes_the_time(clock):
    program = load(lower(lambda a, v: (a @ a, jnp.tanh(v)), *LARGE[1:]))
    task = TuningTask(program, *read_function(program), make_settings(), None)
    with device.Device("cpu", 1 << 32) as own:
        seconds = DeviceMeasurer(task, own, {}, False).profile()
    assert {task.origins[origin].op.name for origin in seconds} == {"stablehlo.dot_general", "stablehlo.tanh"}


def test_weights_that_stay_opaque_count_towards_the_size_that_is_not_compiled(clock, monkeypatch):
    monkeypatch.setattr(policy, "MOST_BYTES", 1 << 20)
    text = f"""func.func @main(%x: tensor<768x768xf32>) -> tensor<768x768xf32> {{
      %weights = stablehlo.constant dense<"0x{LARGE[0].tobytes().hex()}"> : tensor<768x768xf32>
      %scaled = stablehlo.multiply %x, %weights : tensor<768x768xf32>
      return %scaled : tensor<768x768xf32>
    }}"""
    assert "too large to compile" in egraph_xla.optimize(text, strict=True).report.tuning["reason"]


def test_a_loop_that_never_ends_on_made_up_arguments_is_given_up(monkeypatch):
    def spin(a, b, v):
        return lax.while_loop(lambda x: x[0] != 12345, lambda x: x * 0.5, a @ b @ v)

    monkeypatch.setattr(policy, "FOR_A_RUN", 0.5)
    report = egraph_xla.optimize(lower(spin, *LARGE), strict=True, **LONGER).report
    assert not report.tuning["measured"]
    assert "not run to its end" in report.warnings[0]


def test_made_up_indices_span_the_axis_that_they_index():
    def messages(x, sender, receiver, count):
        return lax.fori_loop(0, 3, lambda _, y: y.at[receiver].add(x[sender]), x[:50]), x[count]

    program = load(lower(messages, normal(700, 2), np.zeros(900, "i4"), np.zeros(900, "i4"), 3))
    graph, _ = read_function(program)
    guess = next(made_up_arguments(argument_types(program), Hints(index_limits=index_limits(graph))))
    assert (600 < guess[1].max() < 700, guess[2].max(), guess[3] < 8) == (True, 49, True)


def test_a_guess_that_makes_the_input_chaotic_gives_way_to_another(clock, monkeypatch):
    def iterate(a, b, v, rate):
        growth = jnp.where(rate.min() < 0, 3.9, 1.5)
        return lax.fori_loop(0, 200, lambda _, x: growth * x * (1 - x), jax.nn.sigmoid(a @ b @ v * 30)) - 0.5

    report = egraph_xla.optimize(lower(iterate, *LARGE, normal(20)), strict=True).report
    assert clock.count(whole_worker.find_steadier_arguments) == 1
    assert "regroup-products" in used_rules(report)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_result_that_is_chaotic_on_every_guess_is_not_compared_but_the_others_are(clock, tmp_path, is_wrong):
    def iterate(a, b, v):
        start = a @ b @ v
        return start, lax.fori_loop(0, 200, lambda _, x: 3.9 * x * (1 - x), abs(start) / abs(start).max() * 0.9)

    rule = '(rewrite (DotGeneral (DotGeneral _ _ _ _) v _ _) v :when ((= (rank v) 1)) :name "planted")'
    options = {"rules": write_rule(tmp_path, rule)} if is_wrong else {}
    report = egraph_xla.optimize(lower(iterate, *LARGE), strict=True, **options).report
    assert "planted" not in used_rules(report)
    assert is_wrong == ("other results" in [change.verdict for change in report.declined])
    assert is_wrong or (report.tuning["chaotic_results"] == [1] and "regroup-products" in used_rules(report))


@pytest.mark.parametrize("growth", [3.9, 40.0], ids=["chaotic", "not finite"])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_users_rule_is_compared_by_itself_where_the_results_cannot_be(clock, tmp_path, growth, is_wrong):
    def iterate(x):
        return lax.fori_loop(0, 200, lambda _, x: growth * x * (1 - x) * jnp.exp(jnp.log(x)) / x, 0.1 + 0.5 * x * x)

    rule = f'(rewrite (Exponential (Log x)) {"(Multiply x 0.99)" if is_wrong else "x"} :name "planted")'
    program = lower(lambda x: iterate(jnp.tanh(x)), np.zeros(4096, np.float32))
    report = egraph_xla.optimize(
        program, strict=True, rules=write_rule(tmp_path, rule), disable="*", enable="planted"
    ).report
    assert ("planted" in used_rules(report)) != is_wrong
    assert any("`planted` changed the results" in warning for warning in report.warnings) == is_wrong


@pytest.mark.parametrize("speedup", [9, 0.5])
def test_kernels_race_first_and_cutouts_follow_only_if_they_lose(clock, speedup):
    def step(m, v):
        return m * 0.9 + jnp.outer(v, v), jnp.linalg.solve(m + jnp.eye(2), v)

    clock.by_entrant, args = {"kernels": speedup}, (np.eye(2, dtype="f4"), normal(200, 2))
    fast = egraph_xla.jit(lambda m, vs: lax.scan(step, m, vs), strict=True)
    assert_close(fast(*args), lax.scan(step, *args))
    names = [candidate["name"] for candidate in fast.reports[0].tuning["candidates"]]
    assert (names[0], "cut-outs" in names) == ("kernels", speedup < 1)
    assert speedup < 1 or (names, clock.count(cutout_worker.time_forms)) == (["kernels"], 0)


def test_kernels_take_the_rewrites_that_spare_them_work_and_no_others(clock):
    def function(x, table, labels):
        return jnp.sin(x).sum(0), jnp.exp(x).max(1), jax.nn.one_hot(labels, len(table)) @ table

    clock.by_entrant, args = {"kernels": 50}, (normal(512, 512), normal(256, 64), np.arange(256, dtype="i4"))
    fast = egraph_xla.jit(function, strict=True)
    assert_close(fast(*args), function(*args))
    used = used_rules(*fast.reports)
    assert "native" in used and any("one-hot" in name for name in used) and "vector-sine" not in used


def test_kernels_write_out_a_short_loop_that_carries_large_arrays(clock):
    def clenshaw(c, x):
        return lax.scan(lambda b, c: ((2 * x * b[0] - b[1] + c, b[0]), None), (0 * x, 0 * x), c)[0][0]

    clock.by_entrant, args = {"kernels": 50}, (normal(8), np.tanh(normal(600, 600)))
    fast = egraph_xla.jit(clenshaw, strict=True)
    assert_close(fast(*args), jax.jit(clenshaw)(*args))
    assert {"native", "write-out-short-loop"} <= set(used_rules(*fast.reports))


def test_a_sum_in_blocks_races_from_the_region_as_written(clock):
    def energy(x):
        return jnp.exp(-((x[:, None] - x[None]) ** 2).sum(-1)).sum()

    clock.whole, clock.by_entrant = 0.5, {"sum-in-blocks": 2.0}
    assert "sum-in-blocks" in used_rules(measured(jax.grad(energy), normal(1024, 3)).report)


def test_jit_tunes_on_the_callers_arguments_and_donates_them_once(clock):
    fast = egraph_xla.jit(lambda v, unused, b, a: chain(a, b, v), donate_argnums=0, strict=True, **LONGER)
    donated = jnp.array(LARGE[2])
    assert_close(fast(donated, 1.0, LARGE[1], LARGE[0]), chain(*LARGE), 1e-2)
    assert donated.is_deleted()
    assert fast.reports[0].tuning["inputs"] == "given"


@pytest.mark.parametrize(("whole", "winner"), [(1.0, "input"), (1.1, "cost model")])
def test_the_longer_search_leaves_the_default_only_for_a_faster_program(clock, monkeypatch, whole, winner):
    monkeypatch.setattr(Moves, "_variations", lambda _: {"cost model": Variation()})
    clock.cutout, clock.whole, clock.by_entrant = 0.5, 1.0, {"cost model": whole}
    report = measured(chain, *LARGE, tune=True, tune_budget=300).report
    assert "cost model" in [candidate["name"] for candidate in report.tuning["candidates"]]
    assert (report.tuning["winner"], bool(report.changes)) == (winner, whole > 1)


@pytest.mark.parametrize(("speedup", "most_turns"), [(5.0, 10), (1.1, 14), (1.0, 14), (0.2, 10)])
def test_a_duel_ends_as_soon_as_it_is_clear(speedup, most_turns):
    turns = []
    found = timing.compare(
        lambda _: turns.append(1) or 1e-3, lambda _: 1e-3 / speedup, StoppingRule(1.03, 0.002, 45, 60)
    )
    assert found.speedup.median == pytest.approx(speedup)
    assert len(turns) <= most_turns


@pytest.mark.parametrize("name", ["unroll-short-reduce", "convolution-by-taps", "add-negation", "regroup-products"])
def test_what_a_rule_builds_can_be_read_back_from_the_cache(name):
    (file,) = (f for f in map(library.compile_file, library.built_in_texts()) if name in [r.name for r in f.rules])
    (rule,) = (rule for rule in file.rules if rule.name == name)
    case = build_case(parse_example(rule.examples[0].text, 1), file.compiler)
    (instance, *_) = Trial([case], [rule], Limits(2, 999, 999)).instances
    built = [(part.op, part.attrs, part.type) for part in instance.right.new_parts(set())]
    assert CODEC.unpack(CODEC.pack(built)) == built


def test_every_kind_of_op_can_be_read_back_from_the_cache():
    draw = Random(0)
    graph = graph_of([random_case(draw) for _ in range(600)]).graph
    assert {"Convolution", "GatherBlocks"} <= {node.op for node in graph.nodes}
    assert repr(CODEC.unpack(CODEC.pack(graph))) == repr(graph)


def sent(clock, function):
    return [args for called, args in clock.calls if called is function]


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_weights_are_sent_once_and_never_printed_or_stored(clock, private_cache, dtype):
    weights = [normal(600, 600).astype(dtype) / 25 for _ in range(2)]
    layer = jax.jit(lambda x: jnp.tanh(x @ weights[1]))  # its constant is in a function of its own

    def model(a, b, v):
        return lax.fori_loop(0, 2, lambda _, x: layer(x), a[:600] @ b @ v @ weights[0])

    text = with_constants_inline(model, *LARGE)
    result = egraph_xla.optimize(text, strict=True)
    assert result.report.tuning["winner"] == "cut-outs" and result.report.tuning["measured"]
    assert len(sent(clock, whole_worker.hold)) == 2
    assert max(len(text) for _, _, text, *_ in sent(clock, whole_worker.load)) < weights[0].nbytes / 10
    assert_close(run(result.stablehlo, *LARGE), model(*LARGE), 1e-2)
    assert max(path.stat().st_size for path in private_cache.rglob("*.entry")) < weights[0].nbytes / 4


def test_a_weight_that_xla_would_fold_stays_in_the_race():
    w, u = normal(300, 300), normal(300, 300)
    program = load(with_constants_inline(lambda x: x @ jnp.dot(w, w) @ jnp.asarray(u).T, normal(300)))
    (passed,) = Weights(program).values()
    np.testing.assert_array_equal(passed, u)


def with_constants_inline(function, *args):
    """As jax 0.10 lowers it."""
    return jax.export.export(jax.jit(function), platforms=["cpu"])(*args).mlir_module()


def test_a_table_that_rules_read_is_not_stored_either(clock, private_cache):
    table = np.random.default_rng(0).integers(0, 768, 1 << 18, np.int32)
    text = with_constants_inline(lambda a, b, v: chain(a, b, v)[table], *LARGE)
    first, second = (egraph_xla.optimize(text, strict=True) for _ in range(2))
    assert (first.report.cached, second.report.cached, second.stablehlo) == (False, True, first.stablehlo)
    assert not any(table[:99].tobytes() in path.read_bytes() for path in private_cache.rglob("*.entry"))


def test_a_program_that_the_container_cannot_hold_twice_is_not_run(clock, monkeypatch):
    monkeypatch.setattr("egraph_xla.tuning.measure.available_memory", lambda: 4 * LARGE[0].nbytes)
    assert "too much memory" in measured(chain, *LARGE).report.tuning["reason"]
    assert not clock.count(whole_worker.start)


def small_steps(x):
    return lax.fori_loop(0, 20_000, lambda i, x: (x * x[::-1] + x.sum() + i) % 1013, x)


def beside_a_job(job, function, *args):
    settings = make_settings()._replace(has_kernels=True)
    return optimize_program(load(lower(function, *args)), settings, args, strict=True, is_a_call=True, job=job).report


@pytest.mark.parametrize(
    ("round", "is_waiting", "alone", "winner"),
    [
        (0, False, 3.0, "kernels alone"),
        (0, False, 1.1, "kernels"),
        (1, False, 3.0, "kernels"),
        (0, True, 3.0, "kernels"),
    ],
)
def test_a_running_job_gets_kernels_first_and_rules_in_its_next_round(clock, round, is_waiting, alone, winner):
    clock.by_entrant = {"kernels alone": alone, "cut-outs": 0.5}
    job = Job(round, budget=1e3, interference=0.0, is_waiting=is_waiting)
    report = beside_a_job(job, small_steps, np.arange(7, dtype=np.int32))
    assert report.tuning["winner"] == winner
    assert job.was_short == (report.stop_reason == "not searched") == (winner == "kernels alone")


@pytest.mark.parametrize("loads", [True, False])
def test_the_jobs_own_executable_spares_a_compile_of_the_input(clock, loads):
    weight, seen = normal(512, 512) / 20, []

    def function(a, v):
        jax.debug.callback(seen.append, v[0])
        return a @ weight @ v

    lowered = lower(function, *(args := (normal(512, 512), normal(512))))
    args = (*map(np.array, xla.constants_of(lowered)), *args)
    serialized = lowered.compile().runtime_executable().serialize() if loads else b"damaged"
    given = Precompiled(serialized, compiler.get_compile_options(1, 1), len(args), 0.1, ())
    job = Job(0, budget=1e3, interference=0.0, precompiled=given)
    report = optimize_program(load(lowered), make_settings(), args, strict=True, is_a_call=True, job=job).report
    inputs = [own[2] for called, own in clock.calls if called is whole_worker.load and own[1] == whole_worker.INPUT]
    assert inputs == [given] or not loads
    assert ("regroup-products" in used_rules(report), report.tuning["measured"], seen) == (True, True, [])
