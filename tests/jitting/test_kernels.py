"""Kernels of our own, as a user meets them."""

import itertools
import re
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec

import egraph_xla
from egraph_xla.lowering.native import kernel, machine
from egraph_xla.report import summary
from tests.native import forcing
from tests.support import assert_close, jit, lower, normal, optimize, used_rules

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CALL = 'custom_call_target="egraph_xla_kernel_'
X, W = normal(6), normal(6, 6) / 3


def filtered(x, w):
    def step(x, t):
        x = jnp.tanh(w @ x) + 0.1 * jnp.linalg.solve(w.T @ w + jnp.diag(1 + x * x), x)
        return lax.cond(t % 3 == 0, lambda: x.at[t % 6].add(0.5), lambda: x * 0.5), x.max()

    return lax.scan(step, x, jnp.arange(120))


def runs_a_kernel(fast, *args):
    return CALL in fast.lower(*args).compile().as_text()


def test_a_whole_loop_becomes_one_call():
    fast = jit(filtered, strict=True)
    assert_close(fast(X, W), jax.jit(filtered)(X, W))
    compiled = fast.lower(X, W).compile().as_text()
    assert (compiled.count(CALL), " while(" in compiled, "lapack" in compiled.split("ENTRY")[1]) == (1, False, False)
    assert "native" in used_rules(*fast.reports)


def test_what_leaves_the_process_is_plain_stablehlo():
    fast = jit(filtered, strict=True)
    exported = jax.export.export(fast)(X, W)
    texts = exported.mlir_module(), optimize(lower(filtered, X, W)).stablehlo, fast.lower(X, W).as_text()
    assert ["egraph_xla_kernel" in text for text in texts] == [False, False, True]
    assert not re.search(r"custom_call @egraph_xla", texts[2])
    for result in (
        exported.call(X, W),
        forcing.Executable(texts[2], device := jax.devices("cpu")[0]).results(forcing.to_device([X, W], device)),
    ):
        assert_close(result, jax.jit(filtered)(X, W))


def test_they_can_be_disabled():
    assert not runs_a_kernel(jit(filtered, disable="native"), X, W)


@pytest.mark.parametrize("failure", [ImportError, RuntimeError("Operation not permitted")])
def test_the_report_says_why_none_could_be_used(monkeypatch, failure):
    def refuse(*_):
        raise failure

    monkeypatch.setattr(machine, "linked", refuse)
    monkeypatch.setattr(machine, "why_unavailable", machine.why_unavailable.__wrapped__)
    fast = jit(lambda x: lax.fori_loop(0, 99, lambda _, x: jnp.sin(x) * x[::-1] + x.sum() / 9, x), strict=True)
    assert np.isfinite(fast(X)).all() and "native" not in used_rules(*fast.reports)
    assert re.search("no kernels of our own: .*(llvmlite|not permitted)", summary(fast.reports[0]))


def test_under_grad_and_vmap():
    def transformed(function):
        return jax.vmap(jax.grad(lambda x, w: function(x, w)[1].sum(), 1), (0, None))

    def simple(x, w):
        return lax.scan(lambda x, _: (jnp.tanh(w @ x) * 0.9 + x * 0.1, x.max()), x, None, 60)

    fast = jit(simple, strict=True)
    assert_close(transformed(fast)(W[:3], W), jax.jit(transformed(simple))(W[:3], W), 1e-3)
    assert all("native" in used_rules(report) for report in fast.reports) and len(fast.reports) == 2


def counted(table, keys):
    return lax.scan(lambda table, key: (table.at[(key * table[key % 99]) % 512].add(key), None), table, keys)[0]


def test_with_donation_and_without_and_from_threads():
    table, keys = jnp.arange(512), [np.random.default_rng(seed).integers(0, 999, 5000, np.int32) for seed in range(8)]
    expected = [jax.jit(counted)(table, own) for own in keys]
    fast = jit(counted, strict=True)
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(lambda own: fast(table, own), keys * 5)), expected * 5)
    np.testing.assert_array_equal(table, np.arange(512))
    donating = jit(counted, strict=True, donate_argnums=0)
    assert_close(donating(table, keys[0]), expected[0])
    assert table.is_deleted() and "native" in used_rules(*fast.reports) & used_rules(*donating.reports)


def test_each_device_runs_its_own_under_shard_map():
    mesh, rows = Mesh(np.array(jax.devices("cpu")[:2]), ["x"]), PartitionSpec("x")
    function = jax.shard_map(
        lambda own: filtered(own[0], W)[1][None], mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
    )
    fast = jit(function, strict=True)
    assert_close(fast(W[:2]), jax.jit(function)(W[:2]))
    assert runs_a_kernel(fast, W[:2])


def test_a_callback_stays_between_kernels_and_runs_once_in_each_trip():
    seen = []

    def step(x, t):
        x = filtered(x, W)[0]
        jax.debug.callback(lambda t: seen.append(int(t)), t, ordered=True)
        return jnp.cumsum(jnp.sort(x)) / x.std(), None

    function = lambda x: lax.scan(step, x, jnp.arange(5))[0]  # noqa: E731
    fast = jit(function, strict=True)
    result = jax.block_until_ready(fast(X))
    jax.effects_barrier()
    assert seen == [*range(5)] and runs_a_kernel(fast, X)
    assert_close(result, jax.jit(function)(X))


def test_a_loop_that_carries_a_typed_key_is_one_call():
    """JAX gives such a key a sharding constraint."""

    def walk(key, x):
        def step(_, state):
            key, own = jax.random.split(state[0])
            return key, jnp.tanh(W @ state[1]) + jax.random.uniform(own, (6,)) / 9

        return lax.fori_loop(0, 50, step, (key, x))

    fast, key = jit(walk, strict=True), jax.random.key(1)
    (last, found), expected = fast(key, X), jax.jit(walk)(key, X)
    assert last == expected[0] and " while(" not in fast.lower(key, X).compile().as_text()
    assert_close(found, expected[1])


def test_a_long_call_still_returns_before_its_results():
    """XLA decides that by its count of operations."""
    function = lambda x: lax.fori_loop(0, 10_000, lambda _, x: x * jnp.roll(x, 1) + 0.1, x)  # noqa: E731
    module, kernels = forcing.forced(lower(function, normal(2000)))
    assert forcing.Executable(module, jax.devices("cpu")[0], kernels=kernels)._compiled.cost_analysis()["flops"] >= 1000


def test_a_later_process_finds_them_through_both_caches(tmp_path):
    script = f"""
import jax, numpy as np, egraph_xla
from egraph_xla.lowering.native import machine
jax.config.update("jax_compilation_cache_dir", {str(tmp_path / "jax")!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events, compile = [], machine.object_code
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rpartition("/")[2]))
machine.object_code = lambda *args: (events.append("llvm"), compile(*args))[1]
fast = egraph_xla.jit(lambda x: jax.lax.fori_loop(0, 999, lambda i, x: (x * x[::-1] + x.sum() + i) % 1009, x), tune=False)
print(fast(np.arange(5)), fast.reports[0].changes[0].rules, "cache_hits" in events, "llvm" in events, sep=";")
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], text=True).strip().split(";") for _ in range(2)
    )
    assert (first[1:], second) == (["['native']", "False", "True"], [*first[:2], "True", "False"])


def test_explain_shows_what_jit_would_run():
    explanation = egraph_xla.explain(filtered, X, W, tune=False)
    assert "kernel of our own" in str(explanation) and "Kernel" in explanation.html


@pytest.fixture(scope="module")
def long_ir():
    def function(x):
        return lax.fori_loop(0, 9, lambda _, x: sum(jnp.tanh(W[n % 6] * x[::-1] + n) @ W for n in range(90)), x)

    return zlib.decompress(forcing.forced(lower(function, X))[1][0].ir).decode()


def test_no_function_is_long_or_has_a_fast_math_flag(long_ir):
    lengths = [own.count("\n") for own in long_ir.split("\ndefine ")]
    assert sum(lengths) > 2 * kernel._LARGEST_FUNCTION > max(lengths)
    assert not re.search(r"\b(fast|reassoc|nnan|ninf|nsz|arcp|contract|afn)\b", long_ir)


def test_the_same_ir_compiles_for_aarch64(long_ir):
    code = machine.object_code(long_ir, "aarch64-unknown-linux-gnu", "generic", "+neon")
    assert (code[:4], int.from_bytes(code[18:20], "little")) == (b"\x7fELF", 183)


def test_calls_that_overlap_share_the_threads_of_xla():
    function, x = (lambda x: (jnp.tanh(x @ x.T).sum(0), x.sum())), normal(300, 200) / 9
    module, kernels = forcing.forced(lower(function, x))
    executable = forcing.Executable(module, device := jax.devices("cpu")[0], kernels=kernels)
    with ThreadPoolExecutor(6) as threads:
        first, *others = threads.map(lambda _: executable.results(forcing.to_device([x], device)), range(120))
    assert b"call void @team_run" in zlib.decompress(kernels[0].ir)
    assert all(map(np.array_equal, itertools.chain(*others), itertools.cycle(first)))
    assert_close(first, function(x))


def test_a_donated_argument_is_updated_in_place():
    def step(w, moment, x):
        moment = 0.9 * moment + x.T @ jnp.tanh(x @ w)
        return w - moment / 99, moment

    args, device = (normal(96, 80), normal(96, 80), normal(4, 96)), jax.devices("cpu")[0]
    module, kernels = forcing.forced(jax.jit(step, donate_argnums=(0, 1)).lower(*args))
    executable, given = (
        forcing.Executable(module, device, kernels=kernels, donated=(0, 1)),
        forcing.to_device(args, device),
    )
    assert len(kernels[0].aliases) == 2 and " copy(" not in executable.hlo
    assert executable.seconds(given, 3) > 0
    assert_close(executable.results(given), step(*args))
