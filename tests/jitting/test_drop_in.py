"""What is true of `jax.jit` is true of ours."""

import copy
import functools
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify

import egraph_xla
from egraph_xla.mlir import xla
from tests.support import CHAIN, assert_close, chain, fast_path, normal, run, used_rules

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
jit = functools.partial(egraph_xla.jit, strict=True, tune=False)
A, B, V = (x / 8 for x in CHAIN)


def error_of(run):
    try:
        run()
    except Exception as error:
        return type(error), str(error).splitlines()[:2]
    raise AssertionError("it did not raise")


def checked(jit):
    return checkify.checkify(jit(lambda x: jnp.log(x)), errors=checkify.float_checks)(-jnp.ones(3))[0].get()


def saved_by_a_policy(jit):
    inner = jit(lambda x: jnp.sin(checkpoint_name(jnp.sin(x), "kept")).sum())
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    return len(jax.tree.leaves(jax.vjp(jax.checkpoint(inner, policy=policy), jnp.ones(7))[1]))


def written_through_a_ref(jit):
    ref = jax.new_ref(jnp.zeros(3))
    jit(lambda ref, x: ref.__setitem__(..., ref[...] + x))(ref, jnp.ones(3))
    return ref[...].tolist()


def first_nan(jit):
    with jax.debug_nans(True):
        return error_of(lambda: jit(lambda x: jnp.log(x) + 1)(-jnp.ones(3)))


def tracer_error(jit):
    return error_of(lambda: jit(lambda x, flag: x if flag > 0 else -x)(1.0, 1.0))


def stacked_by_a_scan(jit):
    cell = jit(lambda h, x, w: jnp.tanh(h @ w + x))
    gradient = jax.grad(lambda w, xs: lax.scan(lambda h, x: (cell(h, x, w), None), xs[0], xs)[0].sum())
    return "tensor<50x256x256xf32>" in jax.jit(gradient).lower(A, B[:50]).as_text()


def traces_of_many_wrappings(jit):
    traces = []

    def function(x):
        traces.append(x)
        return x + 1

    for wrapped in (function, functools.partial(function)) * 3:
        jit(wrapped)(V)
    return len(traces)


def frees_a_closure_at_once(jit):
    def make():
        array = np.ones(3)
        return jit(lambda x: x + len(array)), weakref.ref(array)

    gc.disable()
    try:
        jitted, watch = make()
        del jitted
        return watch() is None
    finally:
        gc.enable()


def looks(jit):
    def function(x, *, scale=2):
        """Its docstring."""

    function.note = "an attribute"
    jitted = jit(function)
    return type(jitted), jitted.__name__, jitted.__doc__, jitted.note, inspect.signature(jitted)


def module_names(jit):
    text = jax.jit(lambda *args: jit(chain)(*args)).lower(A, B, V).as_text()
    return "egraph" in text, "@chain(" in text, jit(chain).lower(A, B, V).as_text().split()[1]


@pytest.mark.parametrize(
    "observe",
    [
        checked,
        saved_by_a_policy,
        written_through_a_ref,
        first_nan,
        tracer_error,
        stacked_by_a_scan,
        traces_of_many_wrappings,
        frees_a_closure_at_once,
        looks,
        module_names,
    ],
)
def test_it_is_as_under_jax(observe):
    assert observe(jit) == observe(jax.jit)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda f: pickle.loads(cloudpickle.dumps(f))])
def test_a_copy_outlives_the_original_and_is_optimized(clone):
    scale = 2.0
    copied = clone(jit(lambda a, b, v: a @ b @ v * scale))
    gc.collect()
    with egraph_xla.install(numerics="exact") as active:  # JAX copies no attributes, so this shows the report
        assert_close(copied(A, B, V), 2 * chain(A, B, V))
    assert "regroup-products" in used_rules(*active.reports)


def test_each_wrapping_reports_on_its_own_program():
    def function(a, b, v):
        return a @ b @ v

    found = []
    for rows in (256, 256, 224):
        fast = jit(function)
        fast(A[:rows], B, V)
        found.append([(report.cached, report.changes[0].flops_before) for report in fast.reports])
    assert found == [[(cached, 2 * rows * 256 * 257)] for cached, rows in ((False, 256), (True, 256), (False, 224))]


def test_it_may_be_assigned_to_jax_jit(monkeypatch):
    monkeypatch.setattr(jax, "jit", jit)
    assert_close(jax.jit(lambda *args: chain(*args))(A, B, V), chain(A, B, V))


@pytest.mark.parametrize("options", [{}, {"inline": True}])
def test_a_function_that_is_gone_before_lowering_is_optimized(options):
    outer = jax.jit(lambda *args: jit(lambda a, b, v: a @ b @ v, **options)(*args) + 1)
    assert "-> tensor<256x256xf32>" not in fast_path(outer.lower(A, B, V).as_text())


def test_a_nested_function_is_optimized_once_with_its_caller():
    inner = jit(lambda a, b: a @ b)
    outer = jit(lambda a, b, v: inner(a, b) @ v)
    assert_close(outer(A, B, V), chain(A, B, V))
    assert "regroup-products" in used_rules(*outer.reports)
    assert [report.changes for report in inner.reports] == [outer.reports[0].changes]


def test_a_nested_function_keeps_its_stricter_tier():
    inner = jit(lambda a, b, v: a @ b @ v, numerics="exact")
    outer = jit(lambda a, b, v: inner(a, b, v) + b @ a @ v)
    text = outer.lower(A, B, V).as_text()
    assert (fast_path(text).count("-> tensor<256x256xf32>"), "egraph" in text) == (1, False)
    assert_close(outer(A, B, V), chain(A, B, V) + chain(B, A, V))
    assert [report.numerics for report in (*inner.reports, *outer.reports)] == ["exact", "standard"]


def test_calls_with_different_constants_keep_them():
    inner = jit(lambda x, k, n: x * k + n)
    assert_close(jax.jit(lambda x: inner(x, 1.0, 0.5) + inner(x, 3.0, 0.5))(V), 4 * V + 1)
    assert inner.reports


@pytest.mark.parametrize("around", [lambda f: f, lambda f: jax.jit(lambda x: f(x))])
@pytest.mark.parametrize("as_array", [np.asarray, jnp.asarray])
def test_rules_see_the_indices_that_a_function_closes_over(as_array, around):
    x, keys = normal(200, 300), jax.random.split(jax.random.key(0), 200)
    weights = normal(200, 1200)
    for places in map(as_array, (np.arange(300).repeat(4)[::-1], np.arange(300).repeat(4))):

        def function(x, places=places):
            return x[:, places] * weights, jax.random.key_data(keys)

        ours = jit(function)
        assert_close(around(ours)(x), function(x))
        assert "affine-gather" in used_rules(*ours.reports)


@pytest.mark.parametrize("dtype", ["float64", "int64", "complex128", "bfloat16", "int8", "bool"])
def test_a_closed_over_array_keeps_its_type_and_values(dtype):
    with jax.enable_x64():
        table = (normal(60, 50, dtype="f8") * 9).clip(0).astype(jnp.dtype(dtype)).T
        lowered = jax.jit(lambda: jnp.flip(table)).lower()
        np.testing.assert_array_equal(jit(lambda: jnp.flip(table))(), np.flip(table), strict=True)
    [found] = run(egraph_xla.optimize(lowered, tune=False, strict=True).stablehlo, *xla.constants_of(lowered))
    np.testing.assert_array_equal(found, np.flip(table), strict=True)


def test_names_may_be_in_any_script():
    def named(function, name):
        function.__name__ = name
        return function

    inner = jax.jit(named(lambda a, b: a @ b, "произведение"))
    fast = jit(named(lambda a, b, v: inner(a, b) @ v, '连乘 "%41\\'))
    assert_close(jax.jit(lambda *args: fast(*args) + 1)(A, B, V), chain(A, B, V) + 1)
    assert (fast.reports[0].name, "regroup-products" in used_rules(*fast.reports)) == ('连乘 "%41\\', True)


def test_without_the_hook_it_warns_once_and_runs():
    script = """
import types, warnings, egraph_xla
from jax._src.interpreters import mlir, pxla
pxla.mlir = types.SimpleNamespace(**vars(mlir))
del mlir.lower_jaxpr_to_module
warnings.simplefilter("always")
with egraph_xla.install():
    print(egraph_xla.jit(lambda x: x + 1)(1), egraph_xla.jit(lambda x: x + 2)(1))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr.count("runs as under jax.jit")) == ("2 3\n", 1)
