"""`when="hot"`. Programs count as hot at once here, and most are decided with no timing."""

import functools
import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import compiler, pjit

import egraph_xla
from egraph_xla.jitting import background, executables, hot, quick, rounds, usage, worth
from egraph_xla.jitting.rounds import History
from egraph_xla.lowering.native import machine
from egraph_xla.tuning.job import Job
from tests.support import assert_close, chain, fast_path, normal, until, used_rules

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
jit = functools.partial(egraph_xla.jit, when="hot", tune=False, strict=True)
A, B, V = LARGE = normal(320, 320) / 32, normal(320, 320) / 32, normal(320)


@pytest.fixture(autouse=True)
def no_work_is_left_running():
    yield
    until(background.is_free)


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(History, "repays_a_round", lambda self, *_: not self.rounds and self.next_round < math.inf)
    monkeypatch.setattr(History, "ends_too_soon", lambda *_: False)
    monkeypatch.setattr(hot, "_SLOWDOWN", math.inf)
    monkeypatch.setattr(hot, "_LEAST_REMEMBERED", 0)
    monkeypatch.setattr("egraph_xla.jitting.watching._SHORTEST_CALL", 0)


def counted(monkeypatch, home, name):
    calls, original = [], getattr(home, name)
    monkeypatch.setattr(home, name, lambda *args, **keywords: (calls.append(1), original(*args, **keywords))[1])
    return calls


def test_a_program_that_runs_a_few_times_starts_no_work(monkeypatch):
    started = counted(monkeypatch, background, "start")
    with egraph_xla.install(strict=True) as active:
        for _ in range(3):
            np.testing.assert_array_equal(jax.jit(chain)(*LARGE), chain(*map(jnp.asarray, LARGE)))
    assert (active.reports, started) == ([], [])


@pytest.mark.parametrize(("little", "questions"), [(1.0, 1), (0.15, 2)])
def test_like_shapes_of_a_function_share_only_an_answer_that_promises_little(monkeypatch, little, questions):
    monkeypatch.setattr(rounds, "_URGENT_SAVING", little)
    monkeypatch.setattr(usage.Usage, "seconds_a_call", 0.1)
    monkeypatch.setattr(History, "repays_a_round", lambda *_: False)
    started = counted(monkeypatch, background, "start")

    @jit
    def served(a, b, v):
        return a @ b @ v

    earlier = list(hot._programs)

    def answers():
        return [own._history.predicted_saving for own in list(hot._programs) if own not in earlier]

    for rows in (300, 310):
        served(A[:rows], B, V)
        until(lambda: None not in answers(), lambda rows=rows: served(A[:rows], B, V))
    assert (len(started), len(answers())) == (questions, 2)
    assert min(answers()) > 0.25


@pytest.mark.parametrize("ordered", [False, True])
def test_a_training_loop_is_swapped_with_its_donation_its_key_and_each_effect_once(at_once, ordered):
    seen = []

    def step(v, key, count, a, b, unused):
        key, own = jax.random.split(key)
        jax.debug.callback(lambda count: seen.append(int(count)), count, ordered=ordered)
        return jnp.tanh(a @ b @ v + jax.random.normal(own, v.shape)), key, count + 1

    fast, plain = jit(step, donate_argnums=0), jax.jit(step)
    state = [jnp.asarray(V), jax.random.key(0), 0]

    def train():
        donated = state[0]
        state[:] = fast(*state, A, B, V)
        assert donated.is_deleted()

    until(lambda: fast.reports, train)
    for _ in range(10):
        train()
    jax.effects_barrier()
    assert sorted(seen) == list(range(int(state[2])))
    assert "regroup-products" in used_rules(*fast.reports)
    expected = functools.reduce(lambda own, _: plain(*own, A, B, V), seen[:], (V, jax.random.key(0), 0))
    assert_close(state[0], expected[0])
    assert state[1] == expected[1]


def test_the_swap_reaches_every_thread_and_the_fast_path_returns(at_once, monkeypatch, tmp_path):
    (rules := tmp_path / "mark.egg").write_text('(rewrite (Cbrt x) (Negate x) :force :name "shows-the-swap")')
    fast, device = jit(lambda x: jnp.cbrt(x), rules=rules), jax.devices("cpu")[-1]
    x = jax.device_put(np.full(1000, 8, "f4"), device)

    def values_seen(_):
        seen = []
        until(lambda: seen.count(-8) > 20, lambda: seen.append(round(float(np.asarray(fast(x))[0]))))
        return [value for value, _ in itertools.groupby(seen)]

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(values_seen, range(3))) == [[2, -8]] * 3
    assert (len(fast.reports), fast(x).devices()) == (1, {device})
    slow = counted(monkeypatch, pjit, "_pjit_call_impl_python")
    assert (np.asarray(fast(x))[0], slow) == (-8, [])


def test_a_kernel_of_our_own_is_swapped_in_and_serves_a_later_run(at_once, monkeypatch):
    def function(x):
        return lax.fori_loop(0, 999, lambda i, x: (x * x[::-1] + x.sum() + i) % 1013, x)

    x, loads = np.arange(7, dtype=np.int32), counted(monkeypatch, machine, "register")
    expected = np.asarray(jax.jit(function)(x))
    for is_later in (False, True):
        with egraph_xla.install(when="hot", tune=False, strict=True) as active:
            until(lambda: active.reports, lambda: jax.jit(function)(x))
            np.testing.assert_array_equal(jax.jit(function)(x), expected)
        assert ("native" in used_rules(*active.reports), active.reports[0].cached, len(loads)) == (
            True,
            is_later,
            1 + is_later,
        )


def test_a_later_run_starts_optimized_and_compiles_nothing(at_once, monkeypatch):
    with egraph_xla.install(when="hot", tune=False, strict=True) as first:
        until(lambda: first.reports, lambda: jax.jit(chain)(*LARGE))
    compiles, started = (
        counted(monkeypatch, compiler, "backend_compile_and_load"),
        counted(monkeypatch, background, "start"),
    )
    with egraph_xla.install(when="hot", tune=False, strict=True) as second:
        result = np.asarray(jax.jit(chain)(*LARGE))
    assert (compiles, started, [report.cached for report in second.reports]) == ([], [], [True])
    assert_close(result, A @ B @ V)
    with egraph_xla.install(when="hot", tune=False, numerics="exact") as other:
        jax.jit(chain)(*LARGE)
    assert other.reports == []


def test_a_program_that_never_got_hot_is_compiled_only_once(monkeypatch):
    monkeypatch.setattr(executables, "_LEAST_COMPILE_SECONDS", 0)
    compiles, counts = counted(monkeypatch, compiler, "backend_compile_and_load"), []
    for _ in range(2):
        with egraph_xla.install():
            assert_close(jax.jit(chain)(*LARGE), A @ B @ V)
        counts.append(len(compiles))
    assert counts == [1, 1]


def test_a_round_times_on_the_jobs_arguments(at_once, monkeypatch):
    def function(v, a):
        return lax.scan(lambda v, _: (jnp.tanh(a @ a @ v), None), v, length=8)[0]

    fast, woken = jit(function, tune=None), counted(monkeypatch, usage, "wake_all")
    until(lambda: fast.reports, lambda: fast(V, A).block_until_ready())
    assert (fast.reports[0].tuning["inputs"], fast.reports[0].tuning["measured"]) == ("given", True)
    assert woken
    assert_close(fast(V, A), function(V, A))


def test_calls_wait_while_the_gate_is_shut(monkeypatch):
    fast = jit(lambda *args: chain(*args))
    fast(*LARGE)
    monkeypatch.setattr(background, "_state", state := background._State())
    state.is_open.clear()
    with jax.default_device(jax.devices("cpu")[0]), ThreadPoolExecutor(1) as thread:
        result = thread.submit(fast, *LARGE)
        assert state.is_held.wait(100)
        assert not result.done()
        state.is_open.set()
        assert_close(result.result(), A @ B @ V)
    assert state.bill.waited > 0


def test_a_form_that_is_slower_in_the_job_goes_again(at_once, monkeypatch, tmp_path):
    (rules := tmp_path / "mark.egg").write_text('(rewrite (Cbrt x) (Negate x) :force :name "shows-the-swap")')
    monkeypatch.setattr(hot, "_SLOWDOWN", 0)
    fast, x = jit(lambda x: jnp.cbrt(x), rules=rules), np.full(1000, 8, "f4")
    until(lambda: len(fast.reports) == 2, lambda: fast(x))
    assert [(len(report.changes), len(report.declined)) for report in fast.reports] == [(1, 0), (0, 1)]
    assert_close(fast(x), x / 4)


def test_a_failure_is_reported_and_the_job_goes_on(at_once):
    fast = jit(lambda *args: chain(*args), time_limit=1e-6, strict=False)
    with pytest.warns(RuntimeWarning, match="runs unoptimized.*time limit"):
        until(lambda: fast.reports, lambda: fast(*LARGE))
    assert_close(fast(*LARGE), A @ B @ V)
    strict = jit(lambda *args: chain(*args), time_limit=1e-6)
    with pytest.raises(egraph_xla.OptimizationError, match="time limit"):
        until(lambda: False, lambda: strict(*LARGE))


def test_a_function_with_other_options_stays_closed_to_the_round(at_once):
    def is_regrouped(inner):
        outer = jit(lambda *args: inner(*args) + 1)
        until(lambda: outer.reports, lambda: outer(*LARGE))
        return "regroup-products" in used_rules(*outer.reports)

    def product(*args):
        return chain(*args)

    assert is_regrouped(jax.jit(product))  # its executable is stored, and must not serve the next
    assert not is_regrouped(egraph_xla.jit(product, numerics="exact", tune=False))


def test_what_cannot_be_swapped_is_optimized_at_once():
    lowered = jit(lambda *args: chain(*args)).lower(*LARGE)
    assert "-> tensor<320x320xf32>" not in fast_path(lowered.as_text())
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    (sharded := jit(lambda x: x.T.T))(jax.device_put(A, jax.NamedSharding(mesh, jax.P("rows"))))
    assert len(sharded.reports) == 1


def recurrence(v, a):
    return lax.scan(lambda v, _: (w := jnp.tanh(a @ a @ v), w[0]), v, length=300)


def test_one_long_call_is_optimized_first_by_timing_a_few_trips(monkeypatch):
    monkeypatch.setattr(worth, "_OVERPRICING", 1e-4)
    fast = jit(recurrence, tune=None)
    assert_close(fast(V, A), jax.jit(recurrence)(V, A))
    (report,) = fast.reports
    assert (report.tuning["by_its_first_trips"], report.tuning["measured"]) == (True, True)


def test_a_call_that_was_long_in_the_last_run_is_optimized_first(monkeypatch):
    with egraph_xla.install(when="hot", tune=False, strict=True) as first:
        jax.jit(recurrence)(V, A)
        with monkeypatch.context() as patched:
            patched.setattr(usage.Usage, "seconds_a_call", 1000.0)
            hot._remember_all()
    with egraph_xla.install(when="hot", tune=False, strict=True) as second:
        jax.jit(recurrence)(V, A)
    assert (len(first.reports), len(second.reports)) == (0, 1)


def test_an_eager_draw_has_the_same_bits_before_and_after_its_full_compile(monkeypatch):
    def draw():
        return np.asarray(jax.random.truncated_normal(jax.random.key(1), -2, 2, (5, 9))).tobytes()

    def compile(*args, **keywords):
        options = next(own for own in (*args, *keywords.values()) if hasattr(own, "executable_build_options"))
        levels.append(options.executable_build_options.debug_options.xla_backend_optimization_level)
        return original(*args, **keywords)

    expected, levels, original = draw(), [], compiler.backend_compile_and_load
    monkeypatch.setattr(compiler, "backend_compile_and_load", compile)
    with egraph_xla.install():
        assert draw() == expected
        assert levels[-1] == 1
        assert {draw() for _ in range(quick.quick_calls(0) + 1)} == {expected}
        assert levels[-1] > 1
        slow = counted(monkeypatch, pjit, "_pjit_call_impl_python")
        assert (draw(), slow) == (expected, [])


def test_frequent_calls_leave_the_slow_path_and_are_called_back(monkeypatch):
    monkeypatch.setattr("egraph_xla.jitting.watching._SHORTEST_CALL", 0)
    monkeypatch.setattr(usage, "_NAP_SECONDS", 1000)
    fast, x = jit(lambda x: x + 1), jnp.asarray(V)
    slow = counted(monkeypatch, pjit, "_pjit_call_impl_python")
    for _ in range(300):
        fast(x)
    assert len(slow) == usage._FIRST_CALLS
    usage.wake_all()
    for _ in range(300):
        fast(x)
    assert len(slow) == usage._FIRST_CALLS + hot._WATCHED_CALLS


def test_a_round_waits_until_its_saving_would_have_paid_for_it(monkeypatch):
    monkeypatch.setattr(rounds, "_cores", lambda: 2)
    usual, promising = (History(compile_seconds=1, busy_cores=1.8, predicted_saving=own) for own in (0.1, 0.5))
    assert [own.repays_a_round(used) for own in (usual, promising) for used in (4, 5, 27)] == [0, 0, 1, 0, 1, 1]
    assert (usual.pace.takes_a_share, promising.pace.takes_a_share) == (False, True)
    beside_an_idle_core = History(busy_cores=1.1, predicted_saving=0.5).pace
    assert beside_an_idle_core.takes_a_share and beside_an_idle_core.interference < promising.pace.interference
    promising.note_a_round(13, was_short=True, was_disturbed=False)
    assert [own(used) for own in (promising.repays_asking, promising.repays_a_round) for used in (100, 105)] == [
        0,
        1,
    ] * 2
    brief = History(compile_seconds=1, lasted=20)
    assert [brief.ends_too_soon(elapsed) for elapsed in (1, 15, 30)] == [False, True, False]


def test_only_a_job_that_has_run_for_a_while_gives_the_question_a_share(monkeypatch):
    monkeypatch.setattr(rounds, "_cores", lambda: 2)
    assert [History(busy_cores=2).pace_of_asking(age).takes_a_share for age in (2, 20)] == [False, True]


def test_the_child_gets_the_executable_of_a_program_that_has_sorted(at_once, monkeypatch):
    jobs, start = [], background.start
    monkeypatch.setattr(executables, "_LEAST_COMPILE_SECONDS", 0)
    monkeypatch.setattr(
        background, "start", lambda name, own, *rest: (jobs.append(own()[2]), start(name, own, *rest))[1]
    )
    fast = jit(lambda v: jnp.argsort(v))
    until(lambda: fast.reports, lambda: fast(V))
    assert jobs[0].precompiled.arity == 1


def test_a_search_beside_a_job_keeps_to_its_budget():
    job = Job(round=0, budget=5, interference=0.5)
    assert (job.seconds_left(26, compile_seconds=2), job.was_short) == (3.5, False)
    job.spent = 4
    assert (job.seconds_left(26, compile_seconds=2), job.was_short) == (-0.5, True)


def test_a_first_call_is_timed_on_its_own_arguments():
    fast, v = egraph_xla.jit(lambda *args: chain(*args), donate_argnums=2, strict=True), jnp.asarray(V)
    assert_close(fast(A, B, v), A @ B @ V)
    assert (fast.reports[0].tuning["inputs"], v.is_deleted()) == ("given", True)


def test_an_unknown_moment_is_refused():
    with pytest.raises(ValueError, match="when must be one of hot, first-call, not 'later'"):
        egraph_xla.install(when="later")
