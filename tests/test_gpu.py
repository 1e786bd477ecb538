"""These run only where JAX has a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import egraph_xla
from egraph_xla.jitting.rounds import History
from egraph_xla.tuning import gpus
from experiments import workloads
from tests.support import assert_close, chain, lower, normal, until, used_rules
from tests.transforms.programs import check_random_program

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def test_jit_uses_gpu_costs():
    args, fast = (normal(2048, 2048), normal(2048, 2048), normal(2048)), egraph_xla.jit(chain, strict=True)
    assert_close(fast(*args), args[0] @ (args[1] @ args[2]), 3e-3)
    assert fast.reports[0].target == "gpu"
    assert "regroup-products" in used_rules(*fast.reports)


def test_a_dot_made_from_multiplies_does_not_run_in_tf32():
    a, b = normal(1024, 1024), normal(1024, 512)
    fast = egraph_xla.jit(lambda a, b: (a[:, :, None] * b[None]).sum(1), strict=True)
    assert_close(fast(a, b), (a.astype(np.float64) @ b).astype(np.float32), 5e-6)
    assert "sum-of-outer-product" in used_rules(*fast.reports)


def test_top_k_keeps_ties_and_nan():
    x = np.round(normal(256, 20_000))
    x[1, 7], x[2, 9], x[3] = np.nan, -np.nan, np.where(x[3] > 0, 0.0, -0.0)
    fast = egraph_xla.jit(lambda x: jnp.argsort(x)[:, -4:], strict=True)
    np.testing.assert_array_equal(fast(x), np.argsort(x, kind="stable")[:, -4:])


@pytest.mark.parametrize("name", ["per_example_gradients", "n_body_ode"])
def test_workloads_agree_with_jax(name):
    function, arguments = workloads.WORKLOADS[name]()
    with jax.default_matmul_precision("highest"):
        assert_close(egraph_xla.jit(function, strict=True)(*arguments), jax.jit(function)(*arguments), 1e-3)


def test_tuning_runs_on_the_gpu():
    result = egraph_xla.optimize(
        lower(chain, normal(4096, 4096), normal(4096, 4096), normal(4096)), target="gpu", tune=True, tune_budget=1
    )
    assert result.report.tuning["device"] == jax.devices()[0].device_kind
    assert result.report.tuning["winner"] != "input"


def recurrent(h, xs, w):
    return jax.lax.scan(lambda h, x: (h := jnp.tanh(h @ w + x), h), h, xs)


RECURRENT = normal(64, 32), normal(200, 64, 32), normal(32, 32) / 8


def test_a_card_that_admits_no_child_is_timed_in_this_process(monkeypatch):
    monkeypatch.setattr(gpus, "child_environment", lambda: {"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": ""})
    fast = egraph_xla.jit(recurrent, strict=True)
    assert_close(fast(*RECURRENT), jax.jit(recurrent)(*RECURRENT), 1e-2)
    assert (fast.reports[0].tuning["measured"], fast.reports[0].warnings) == (True, [])


def test_a_callback_runs_once():
    seen = []

    def logged(*args):
        jax.debug.callback(seen.append, (result := recurrent(*args))[0].sum())
        return result

    jax.block_until_ready((fast := egraph_xla.jit(logged, strict=True))(*RECURRENT))
    jax.effects_barrier()
    assert (len(seen), fast.reports[0].tuning["measured"]) == (1, True)


def test_a_hot_program_is_swapped(monkeypatch):
    monkeypatch.setattr(History, "repays_a_round", lambda self, used: not self.rounds)
    monkeypatch.setattr("egraph_xla.jitting.hot._SLOWDOWN", float("inf"))
    args = [jnp.asarray(own) for own in (normal(4096, 4096), normal(4096, 4096), normal(4096))]
    fast = egraph_xla.jit(lambda *args: chain(*args), when="hot", tune=False, strict=True)
    until(lambda: fast.reports, lambda: fast(*args))
    assert "regroup-products" in used_rules(*fast.reports)
    assert_close(fast(*args), args[0] @ (args[1] @ args[2]), 3e-3)


def test_a_profile_finds_the_lines_of_the_kernels():
    text = str(egraph_xla.explain(recurrent, *RECURRENT, profile=True, tune=False))
    assert "test_gpu.py:" in text
    assert "measured" in text.lower()


@pytest.mark.parametrize("seed", range(12))
def test_random_loops_keep_their_values(seed):
    with jax.default_matmul_precision("highest"):
        check_random_program(seed, "gpu", "gpu")
