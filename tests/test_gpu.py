"""These run only where JAX has a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import egraph_xla
from experiments import workloads
from tests.support import assert_close, chain, lower, normal, used_rules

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
