import functools
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import egraph_xla
from tests.support import CHAIN, assert_close, chain, fast_path, normal, used_rules, write_rule

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
jit = functools.partial(egraph_xla.jit, strict=True, tune=False)
A, B, V = (x / 8 for x in CHAIN)


def assert_rewritten(fast):
    assert "regroup-products" in used_rules(*fast.reports)


def loss(a, b, v):
    return jnp.tanh(a @ b @ v).sum()


def test_pytrees_keywords_and_static_arguments():
    @jit(static_argnums=1, static_argnames="names")
    def fast(p, power, *, names, scale=1.0):
        """The docstring."""
        return {names[0]: (p["a"] @ p["bv"][0] @ p["bv"][1]) ** power * scale, names[1]: None, "n": power}

    for power in (1, 2, 2):
        result = fast({"a": A, "bv": (B, V)}, power, names=("x", "y"), scale=2.0)
        assert_close(result["x"], 2 * chain(A, B, V) ** power)
    assert (fast.__name__, fast.__doc__, len(fast.reports), result["y"], result["n"]) == (
        "fast",
        "The docstring.",
        2,
        None,
        2,
    )
    assert_rewritten(fast)


def test_methods():
    class Model:
        @jit(static_argnums=0)
        def apply(self, v):
            return jnp.asarray(A) @ B @ v

    assert_close(Model().apply(V), chain(A, B, V))
    assert_rewritten(Model.apply)


def test_donation_weak_types_and_keys():
    def step(a, v, key, x):
        return a + 1, a @ B @ v + jax.random.normal(key, v.shape), jax.random.split(key)[0], x * 2

    fast, donated = jit(step, donate_argnames="a"), jnp.array(A)
    expected, actual = jax.jit(step)(A, V, jax.random.key(1), 3.0), fast(donated, V, jax.random.key(1), 3.0)
    assert_close(actual[:2], expected[:2])
    assert actual[2] == expected[2]
    assert actual[3].weak_type
    assert donated.is_deleted()
    assert_rewritten(fast)


def test_callbacks_run_once_each_and_in_order():
    seen = []

    def noisy(a, b, v):
        for number in range(3):
            io_callback(lambda x, n=number: seen.append((n, x.shape)), None, a @ b @ v, ordered=True)
        lax.fori_loop(0, 2, lambda i, _: jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True), None)
        return jax.pure_callback(np.sin, v, v)

    for _ in range(2):  # the second time from the cache
        seen.clear()
        jax.clear_caches()
        fast = jit(noisy)
        assert_close(fast(A, B, V), np.sin(V))
        jax.effects_barrier()
        assert [x for x in seen if isinstance(x, tuple)] == [(n, (256,)) for n in range(3)]
        assert [x for x in seen if isinstance(x, int)] == [0, 1]
        assert_rewritten(fast)


def test_custom_vjp():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

    def function(a, b, v):
        return (clipped(a @ b @ v) ** 2).sum()

    fast = jit(function)
    assert_close(jax.grad(fast, 2)(A, B, V), jax.grad(function, 2)(A, B, V))
    assert fast.reports


TRANSFORMS = {
    "jit": lambda f: jax.jit(f),
    "grad": lambda f: jax.value_and_grad(f, (0, 2)),
    "jvp": lambda f: lambda *a: jax.jvp(lambda v: f(a[0], a[1], v), (a[2],), (a[2],)),
    "hessian": lambda f: lambda a, b, v: jax.hessian(lambda w: f(a, b, v * w[0] + w[1]))(v[:2]),
    "vmap": lambda f: lambda a, b, v: jax.vmap(f, (None, None, 0))(a, b, jnp.stack([v, -v])),
    "checkpoint": lambda f: jax.value_and_grad(jax.checkpoint(f), 2),
    "scan": lambda f: lambda a, b, v: lax.scan(lambda s, k: (s + f(a * k, b, v), s), 0.0, jnp.arange(3.0)),
    "shard_map": lambda f: jax.shard_map(
        lambda *a: lax.psum(f(*a), "i"),
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], "i"),
        in_specs=(jax.P("i"), jax.P(), jax.P()),
        out_specs=jax.P(),
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("inside", [False, True])
def test_transformations(name, inside):
    fast = jit(TRANSFORMS[name](loss) if inside else loss)
    args = normal(512, 512) / 23, normal(512, 512) / 23, normal(512)
    assert_close((fast if inside else TRANSFORMS[name](fast))(*args), TRANSFORMS[name](jax.jit(loss))(*args), 1e-3)
    assert {report.fallback for report in fast.reports} == {None}
    # Around `jit`, `jvp` keeps `a @ b` as a residual, which leaves nothing to regroup.
    assert any(report.changes for report in fast.reports) or (name, inside) == ("jvp", False)


def test_closing_over_a_tracer():
    assert_close(jax.grad(lambda v: jit(lambda a: loss(a, B, v))(A))(V), jax.grad(loss, 2)(A, B, V))


def test_disable_jit_runs_python():
    fast = jit(lambda x: x if x > 0 else -x)
    with jax.disable_jit():
        assert fast(-2.0) == 2
    assert fast.reports == []


def test_the_environment_switches_it_off(monkeypatch):
    monkeypatch.setenv("EGRAPH_XLA_DISABLE", "1")
    fast = jit(chain)
    assert fast.lower(A, B, V).as_text() == jax.jit(chain).lower(A, B, V).as_text()
    assert fast.reports == []


def test_threads():
    fast, sizes = jit(chain), [240, 248, 256, 256]
    cpu = jax.devices("cpu")[0]
    arguments = [jax.device_put((A[:n, :n], B[:n, :n], V[:n]), cpu) for n in sizes]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda own: fast(*own), arguments)), [chain(*own) for own in arguments])
    assert all(report.changes for report in fast.reports)


def test_ahead_of_time():
    lowered = jit(chain).lower(A, B, V)
    assert "-> tensor<256x256xf32>" not in fast_path(lowered.as_text())
    assert_close(lowered.compile()(A, B, V), chain(A, B, V))


@pytest.mark.parametrize(("platform", "target"), [("cpu", "cpu"), ("cuda", "gpu")])
def test_export(platform, target):
    fast, args = jit(chain), (normal(n := 512 if platform == "cpu" else 4096, n), normal(n, n), normal(n))
    exported = jax.export.deserialize(jax.export.export(fast, platforms=[platform])(*args).serialize())
    assert not re.search(rf"dot_general.*-> tensor<{n}x{n}xf32>", fast_path(exported.mlir_module()))
    assert fast.reports[0].target == target
    if platform == "cpu":
        assert_close(exported.call(*args), chain(*args))


def test_symbolic_shapes_pass_through():
    fast = jit(chain)
    exported = jax.export.export(fast, platforms=["cpu"])(
        *jax.export.symbolic_args_specs((A, B, V), ("n, 256", None, None))
    )
    assert_close(exported.call(A[:5], B, V), chain(A[:5], B, V))
    assert "symbolic" in fast.reports[0].fallback


def test_a_failure_warns_once_and_the_program_runs():
    fast = egraph_xla.jit(chain, time_limit=1e-6)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (256, 50):
            assert_close(fast(A[:n], B, V), chain(A[:n], B, V))
    assert ["time limit" in str(warning.message) for warning in caught] == [True]
    assert all(report.fallback for report in fast.reports)
    with pytest.raises(egraph_xla.OptimizationError, match="time limit"):
        jit(chain, time_limit=1e-6)(A, B, V)


def test_bad_options_raise_at_once(tmp_path):
    with pytest.raises(ValueError, match="numerics"):
        egraph_xla.jit(chain, numerics="sloppy")
    with pytest.raises(egraph_xla.RuleError, match=r"mine\.egg:1"):
        egraph_xla.jit(chain, rules=[write_rule(tmp_path, "(rewrite")])


def was_cached(**options):
    jax.clear_caches()
    fast = jit(chain, **options)
    assert_close(fast(A, B, V), chain(A, B, V))
    return fast.reports[0].cached


def test_cache_hits_and_keys(private_cache, tmp_path, monkeypatch):
    monkeypatch.setattr("egraph_xla.jitting.executables._LEAST_COMPILE_SECONDS", float("inf"))
    path = write_rule(tmp_path, "; nothing")
    choices = [{}, {}, {"numerics": "exact"}, {"rules": [path]}, {"rules": [path]}, {"rules": [path], "edit": 1}]
    found = []
    for options in choices:
        if options.pop("edit", None):
            path.write_text("; edited")
        found.append(was_cached(**options))
    assert found == [False, True, False, False, True, False]
    assert len(list(private_cache.rglob("*.entry"))) == 2 * 4  # each has its module and its decisions


def test_a_damaged_entry_is_a_miss(private_cache):
    found = []
    for damage in (True, False, False):
        found.append(was_cached())
        for entry in private_cache.rglob("*.entry") if damage else ():
            entry.write_bytes(entry.read_bytes()[:-9])
    assert found == [False, False, True]


def test_a_cache_that_cannot_be_written_is_a_miss(private_cache):
    private_cache.parent.write_text("a file where the folder should be")
    assert [was_cached() for _ in range(2)] == [False, False]


def test_jax_persistent_cache_hits(jax_cache):
    for _ in range(2):
        jax.clear_caches()
        jit(chain)(A, B, V)
    assert len(list(jax_cache.glob("jit_chain*cache"))) == 1


def test_moving_a_function_keeps_its_cache_entry_and_updates_its_line():
    found = []
    for blank_lines in (0, 3):
        exec(compile("\n" * blank_lines + "def f(a, b, v): return a @ b @ v", "modèle.py", "exec"), names := {})
        fast = jit(names["f"])
        fast(A, B, V)
        found.append((fast.reports[0].cached, fast.reports[0].changes[0].source))
    assert found == [(False, "modèle.py:1"), (True, "modèle.py:4")]
