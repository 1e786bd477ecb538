"""What a program for a GPU gets, and how it is timed there, as far as a CPU can show that."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla.lowering import runtime
from egraph_xla.search.settings import make_settings
from egraph_xla.system.in_process import InProcess
from egraph_xla.system.worker import WorkerFailure
from egraph_xla.tuning import gpus, tuner, whole_worker
from egraph_xla.tuning.accuracy import tolerances
from experiments.offline_gpu import count_work
from tests.support import assert_close, chain, jit, lower, normal, optimize, run, used_rules, write_rule

S = jax.ShapeDtypeStruct


def remainder(x):
    return 2 * (x % 11.0)


@pytest.mark.parametrize(
    ("platforms", "target"), [(["cpu"], "cpu"), (["cuda"], "gpu"), (["rocm"], "gpu"), (["cpu", "cuda"], "gpu")]
)
def test_the_target_is_that_of_the_program(platforms, target):
    x = S((1 << 20,), "f4")
    exported = jax.export.export(jax.jit(remainder), platforms=platforms)(x)
    for source in (exported, jax.jit(remainder).trace(x).lower(lowering_platforms=tuple(platforms))):
        result = optimize(source, strict=True)
        assert (result.report.target, "inlineable" in result.stablehlo) == (target, target == "cpu")
    assert egraph_xla.explain(exported, tune=False).report.target == target
    assert optimize(exported, target="cpu").report.target == "cpu"


def for_cuda(function, *args, **options):
    fast = jit(function, strict=True, **options)
    return fast.trace(*args).lower(lowering_platforms=("cuda",)).as_text(), fast.reports[0]


def test_a_rewritten_scatter_keeps_its_promise():
    def sums(x, w, i):
        return jax.ops.segment_sum(x @ w, i, 1000, indices_are_sorted=True)

    text, report = for_cuda(sums, S((10**6, 64), "f4"), S((64, 2048), "f4"), S((10**6,), "i4"), numerics="fast")
    assert "scatter-of-dot" in used_rules(report)
    assert set(re.findall(r"indices_are_sorted = (\w+)", text)) == {"true"}


def test_shared_heads_are_left_to_xlas_own_fusion():
    def scores(q, k):
        return jnp.einsum("qhd,thd->hqt", q, jnp.repeat(k, 4, 1))

    source = lower(scores, S((4, 8, 64), "f4"), S((32768, 2, 64), "f4"))
    on_a_cpu, on_a_gpu = (used_rules(optimize(source, target=own).report) for own in ("cpu", "gpu"))
    assert ("dot-of-repeated" in on_a_cpu, "dot-of-repeated" in on_a_gpu) == (True, False)


def test_a_one_hot_product_needs_no_f64_atomics():
    def sums(i, y):
        return jax.nn.one_hot(i, 32000, dtype=y.dtype).T @ y

    assert "f64" not in for_cuda(sums, S((16384,), "i4"), S((16384, 1024), jnp.bfloat16))[0]


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x: lax.top_k(x, 4), "top_k"),
        (lambda x: jnp.sort(x), r'sort".*tensor<f32>'),
        (lambda x: jnp.median(x, 1), 'sort"'),
        (lambda x: jnp.sin(x), "stablehlo.sine"),
        (lambda x: jax.nn.softmax(x), r"reduce.*stablehlo.add"),
    ],
)
def test_what_xla_has_a_gpu_kernel_for_stays(function, kept):
    assert re.search(kept, for_cuda(function, S((4096, 1000), "f4"))[0], re.DOTALL)


def test_small_factorizations_share_one_call():
    def factors(*matrices):
        return [lax.linalg.cholesky(own, symmetrize_input=False) for own in matrices]

    text, _ = for_cuda(factors, *[S((32, 32), "f4")] * 8, enable="merge-choleskys")
    assert text.count("potrf") == 1


def test_an_untimed_program_without_a_clear_gain_is_the_input():
    source = lower(lambda x, w: jnp.tanh(x.T.T @ w) * 1, S((4096, 4096), "f4"), S((4096, 4096), "f4")).as_text()
    result = optimize(source, target="gpu", strict=True)
    assert (result.report.changes, result.stablehlo.split()) == ([], source.split())


def test_a_rule_serves_the_target_that_it_names(tmp_path):
    path = write_rule(tmp_path, '(rewrite (Floor (Ceil x)) (Ceil x) :target gpu :name "mine")')

    def is_on(target, **options):
        return "mine" in {rule.name for rule in make_settings(target=target, rules=path, **options).rules()}

    assert (is_on("gpu"), is_on("cpu"), is_on("cpu", enable="mine")) == (True, False, True)
    path.write_text("(rewrite (Floor (Ceil x)) (Ceil x) :target tpu)")
    with pytest.raises(egraph_xla.RuleError, match=r"mine.egg:1: `:target` takes cpu or gpu"):
        make_settings(rules=path)


def test_only_results_of_a_default_product_may_err_as_tf32_does():
    def function(x):
        looped = lax.scan(lambda h, _: (h @ x, None), x, length=3)[0]
        return jnp.cumsum(x, 0), jnp.dot(x, x, precision="highest"), jnp.tanh(x @ x).sum(), looped

    text = lower(function, S((64, 64), "f4")).as_text()
    cpu, gpu = (np.array(tolerances(text, target)) for target in ("cpu", "gpu"))
    np.testing.assert_allclose(cpu, [3.45e-4] * 4, rtol=0.01)
    np.testing.assert_allclose(gpu, [3.45e-4, 3.45e-4, 0.03125, 0.03125], rtol=0.01)


@pytest.mark.parametrize(
    ("flag", "listed", "seen"), [("all", None, "0"), ("3", None, "3"), ("2,1", "5,7,9", "7"), ("all", "", "")]
)
def test_the_child_sees_the_callers_gpu_alone(monkeypatch, flag, listed, seen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if listed is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    monkeypatch.setattr(type(jax.config), "values", {"jax_cuda_visible_devices": flag})
    assert gpus.child_environment()["CUDA_VISIBLE_DEVICES"] == seen


@pytest.fixture
def a_card_for_one_process(monkeypatch):
    """This process takes its CPU for a GPU. A child finds none."""
    monkeypatch.setattr(gpus, "child_environment", lambda: {"JAX_PLATFORMS": "cpu"})
    for module in ("device", "whole_worker", "cutout_worker"):
        monkeypatch.setattr(f"egraph_xla.tuning.{module}.device_for", lambda _: runtime.device_for("cpu"))
    monkeypatch.setattr(tuner.policy, "LEAST_NANOSECONDS", 0)


def test_a_card_without_room_for_a_child_is_timed_in_this_process(a_card_for_one_process):
    def function(*args):
        return lax.scan(lambda v, _: (jnp.tanh(chain(*args[:2], v)), None), args[2], length=3)[0]

    args = normal(64, 64) / 8, normal(64, 64) / 8, normal(64)
    result = egraph_xla.optimize(lower(function, *args), target="gpu", strict=True)
    assert (result.report.tuning["measured"], result.report.warnings) == (True, [])
    assert_close(run(result.stablehlo, *args), function(*args))
    assert whole_worker._state.executables == {}


def test_a_loop_that_may_never_end_is_not_run_in_this_process(a_card_for_one_process):
    def function(x):
        return lax.while_loop(lambda x: x.sum() != 0.5, jnp.cos, x)

    report = egraph_xla.optimize(lower(function, normal(64)), target="gpu", strict=True).report
    assert not report.tuning["measured"]
    assert "the GPU has no room for it: JAX finds no GPU" in report.warnings[0]


def test_a_call_in_this_process_is_left_behind_at_its_limit():
    worker = InProcess()
    assert worker.call("threading:get_ident", seconds=60) != threading.get_ident()
    with pytest.raises(WorkerFailure, match="time limit"):
        worker.call("time:sleep", 5, seconds=0.1)
    assert not worker.alive


def test_the_work_of_a_compiled_module_counts_each_trip():
    hlo = """
%body (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  %solved = f64[2,3]{1,0} custom-call(%p), custom_call_target="cusolver_potrf_ffi"
  ROOT %step = f32[4]{0} fusion(%p), kind=kLoop, calls=%fused
}
ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  ROOT %loop = f32[4]{0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"7"}}
}"""
    assert count_work(hlo) == {"kernels": 14, "bytes": 7 * (16 + 48 + 16 + 16), "cusolver_potrf_ffi": 7}
