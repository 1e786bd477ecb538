import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import egraph_xla
from tests.support import assert_close, chain, fast_path, jit, normal, used_rules

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
install = functools.partial(egraph_xla.install, strict=True, tune=False)
LARGE = (normal(320, 320) / 16, normal(320, 320) / 16, normal(320))


def is_regrouped(jitted):
    return "-> tensor<320x320xf32>" not in fast_path(jitted.lower(*LARGE).as_text())


def test_it_acts_only_while_installed_even_on_compiled_functions():
    theirs = jax.jit(chain)
    expected, before = theirs(*LARGE), is_regrouped(theirs)
    with install() as active:
        assert_close(theirs(*LARGE), expected)
        assert [report.name for report in active.reports] == ["chain"]
        during = is_regrouped(theirs)
    assert (before, during, is_regrouped(theirs), len(active.reports)) == (False, True, False, 1)


def test_the_newest_installation_acts_and_they_end_in_any_order():
    theirs, loose, exact = jax.jit(chain), install(), install(numerics="exact")
    found = [is_regrouped(theirs)]
    for ending in (exact, exact, loose):
        ending.uninstall()
        found.append(is_regrouped(theirs))
    assert found == [False, True, True, False]
    assert [report.numerics for report in (*exact.reports, *loose.reports)] == ["exact", "standard"]


def test_modules_are_skipped_by_their_work():
    def many_ops(x):
        return functools.reduce(lambda y, _: jnp.sin(y) + x, range(30), x)

    def long_loop(a, b, v):
        return lax.scan(lambda v, _: (jnp.tanh(a @ b @ v), None), v, length=2000)[0]

    with install() as active:
        jax.jit(many_ops)(jnp.arange(4.0))
        jnp.asarray(LARGE[0]) @ LARGE[1]
        assert (active.reports, active.skipped >= 3) == ([], True)
        long_loop(LARGE[0][:16, :16], LARGE[1][:16, :16], LARGE[2][:16])
        jax.jit(chain)(*LARGE)
    assert [report.name for report in active.reports] == ["scan", "chain"]


def test_it_acts_in_every_thread():
    with install() as active, ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda rows: jax.jit(chain)(LARGE[0][:rows], *LARGE[1:]), (300, 320))
        assert_close(list(results), [chain(LARGE[0][:rows], *LARGE[1:]) for rows in (300, 320)])
    assert ["regroup-products" in used_rules(report) for report in active.reports] == [True, True]


def test_a_function_of_ours_keeps_its_own_options():
    exact = jit(lambda *args: chain(*args), numerics="exact")
    with install():
        assert not is_regrouped(exact)
        assert not is_regrouped(jax.jit(lambda *args: exact(*args) + 1))


def test_explaining_sees_the_plain_program_and_leaves_the_function_optimized():
    theirs = jax.jit(chain)
    with install():
        for _ in range(2):
            assert "regroup-products" in used_rules(egraph_xla.explain(theirs, *LARGE, tune=False).report)
            assert is_regrouped(theirs)


def test_a_failure_is_reported_and_the_program_runs():
    with pytest.warns(RuntimeWarning, match="time limit"), install(strict=False, time_limit=1e-6) as active:
        assert_close(jax.jit(chain)(*LARGE), chain(*LARGE))
    assert ["time limit" in report.fallback for report in active.reports] == [True]


def test_jax_persistent_cache_keeps_both_forms_apart(jax_cache):
    for _ in range(2):
        jax.clear_caches()
        jax.jit(chain)(*LARGE)
        with install():
            jax.jit(chain)(*LARGE)
    assert len(list(jax_cache.glob("jit_chain*cache"))) == 2
