"""Tuning and benchmarks. What a timing decides is tested only where the gap is many times any noise."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla.benchmarks import records
from egraph_xla.benchmarks.bench import Measurement
from egraph_xla.measuring import session
from tests.support import CHAIN, assert_close, chain, lower, normal, ops, optimized, run, used_rules, write_rule

LARGE = (normal(768, 768), normal(768, 768), normal(768))
QUICK = {"tune": True, "tune_budget": 1}


def test_tuning_keeps_a_real_gain_and_remembers_its_timings(monkeypatch):
    result = optimized(chain, *LARGE, **QUICK)
    assert result.report.tuning["measured"]
    assert "regroup-products" in used_rules(result.report)
    monkeypatch.setattr(session.Session, "race", None)
    assert optimized(chain, *LARGE, **QUICK).report.tuning == result.report.tuning


def test_wrong_costs_do_not_make_it_slower(tmp_path):
    costs = tmp_path / "costs.json"
    costs.write_text(json.dumps({"format": 1, "nanoseconds": {"library_call": 0, "arithmetic": 50}}))
    rule = write_rule(tmp_path, "(rewrite (Abs x) (Power (Power x 2) 0.5))")
    options = {"costs": costs, "rules": rule, "disable": "scalar.egg"}
    assert optimized(jnp.abs, LARGE[0], **options).report.changes
    report = optimized(jnp.abs, LARGE[0], **options, **QUICK).report
    assert (report.tuning["winner"], report.changes) == ("input", [])


def test_a_candidate_with_wrong_values_is_dropped(tmp_path):
    rule = write_rule(tmp_path, "(rewrite (Sine x) x)")
    result = optimized(jnp.sin, normal(100_000), rules=rule, inputs=[normal(100_000)], **QUICK)
    assert ops(result.stablehlo)["sine"] == 1
    assert "differ" in result.report.tuning["candidates"][0]["dropped"]


def test_a_candidate_that_crashes_only_loses(monkeypatch):
    load = session.Session.load

    def crashing(self, name, text=None):
        return self._worker.call("os:abort") if text else load(self, name)

    monkeypatch.setattr(session.Session, "load", crashing)
    tuning = optimized(chain, *CHAIN, **QUICK).report.tuning
    assert tuning["winner"] == "input"
    assert "crash" in tuning["candidates"][0]["dropped"]


def test_a_loop_on_data_is_not_run_on_made_up_inputs():
    def halve(a, b, v):
        return lax.while_loop(lambda x: x.sum() != 0, lambda x: jnp.trunc(x / 2), a @ b @ v)

    report = egraph_xla.optimize(lower(halve, *CHAIN), **QUICK).report
    assert not report.tuning["measured"]
    assert "depends on the data" in report.warnings[0]
    assert report.changes


def test_jit_never_repeats_an_effect():
    seen = []
    fast = egraph_xla.jit(lambda a, b, v: jax.debug.callback(seen.append, a @ b @ v), **QUICK)
    with pytest.warns(RuntimeWarning, match="side effects"):
        fast(*CHAIN)
    jax.effects_barrier()
    assert len(seen) == 1


def test_jit_tunes_on_the_callers_arguments_and_donates_them_once():
    fast = egraph_xla.jit(lambda v, unused, b, a: chain(a, b, v), donate_argnums=0, strict=True, **QUICK)
    donated = jnp.array(LARGE[2])
    assert_close(fast(donated, 1.0, LARGE[1], LARGE[0]), chain(*LARGE), 1e-2)
    assert donated.is_deleted()
    assert fast.reports[0].tuning["inputs"] == "given"


def test_bench_measures_everything_apart():
    measured = egraph_xla.bench(lower(chain, *LARGE), inputs=LARGE, rounds=7, seconds=0.2)
    assert measured.status == "ok"
    assert measured.speedup_low <= measured.speedup <= measured.speedup_high
    assert 0 < measured.float64_error_after < 1e-5
    assert measured.peak_bytes_after < measured.peak_bytes_before
    assert None not in measured.to_dict().values()


def test_bench_never_counts_a_fallback_or_a_wrong_result():
    source, quick = lower(jnp.sin, normal(9)), {"rounds": 3, "seconds": 0.01}
    assert egraph_xla.bench(source, against=lower(jnp.cos, normal(9)), **quick).status == "wrong"
    with pytest.raises(egraph_xla.InputError, match=r"argument 0 is float32\[8\]"):
        egraph_xla.bench(source, inputs=[normal(8)])
    fallen = Measurement("a", "fallback", speedup=9.0).to_dict()
    assert "geometric mean 2.00x" in records.as_table([fallen, Measurement("b", "ok", speedup=2.0).to_dict()])


def test_interval_covers_the_median():
    random = np.random.default_rng(0)
    intervals = [session.ratio(2 * random.lognormal(0, 0.3, 15), random.lognormal(0, 0.3, 15)) for _ in range(400)]
    assert 0.94 <= np.mean([low <= 2 <= high for _, low, high in intervals]) < 1


@pytest.mark.parametrize("write", [records.as_csv, records.as_json])
def test_records_read_back_and_names_stay_text(tmp_path, write):
    stored = [Measurement('=cmd(),"x"\n', "ok", "-1", 2.0, 1.9, 2.1, versions={"jax": "1"}).to_dict()]
    (tmp_path / "out").write_text(write(stored))
    assert records.read_records(tmp_path / "out") == stored
    assert '\n"=' not in records.as_csv(stored)


def test_only_a_real_loss_is_a_regression():
    def at(low, high):
        return [Measurement("a", "ok", "", (low + high) / 2, low, high).to_dict()]

    assert list(records.regressions(at(1.9, 2.1), at(1.6, 1.95))) == []
    assert "fell from 2.00x to 1.50x" in next(records.regressions(at(1.9, 2.1), at(1.4, 1.6)))


def test_gpu_costs_keep_what_the_libraries_do_well():
    def convolve(x, w):
        return lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=96
        )

    x, w = normal(8, 56, 56, 96), normal(7, 7, 1, 96)
    texts = {target: egraph_xla.optimize(lower(convolve, x, w), target=target).stablehlo for target in ("cpu", "gpu")}
    assert {target: ops(text)["convolution"] for target, text in texts.items()} == {"cpu": 0, "gpu": 1}
    assert_close(run(texts["cpu"], x, w), run(texts["gpu"], x, w))
