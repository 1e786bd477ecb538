"""Nothing else about the user's job changes."""

import gc
import re
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla.system.garbage import collecting_seldom
from egraph_xla.system.worker import Worker
from egraph_xla.tuning.device import Device
from tests.support import CHAIN, assert_close, chain, jit, lower

ENTRIES = {
    "jit": lambda: egraph_xla.jit(lambda *args: chain(*args))(*CHAIN),
    "optimize": lambda: egraph_xla.optimize(lower(chain, *CHAIN)),
}


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, RuntimeError])
@pytest.mark.parametrize("entry", ENTRIES)
def test_what_a_signal_handler_raises_reaches_the_user_and_ends_our_work(entry, kind, monkeypatch):
    raised, busy, call = kind("the scheduler's notice"), [], Worker.call

    def handler(*_):
        raise raised

    def stuck(self, *_, **options):
        busy.append((self, threading.current_thread()))
        threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGUSR1]).start()
        return call(self, "time:sleep", 600, **options)

    monkeypatch.setattr(Worker, "call", stuck)
    earlier = signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(kind) as caught:
        ENTRIES[entry]()
    signal.signal(signal.SIGUSR1, earlier)
    ((worker, thread),) = busy
    thread.join(60)
    assert (caught.value is raised, worker.alive, thread.is_alive()) == (True, False, False)


def test_the_time_limit_covers_a_stuck_timing(monkeypatch):
    limits = []

    def noted(self, function, *args, seconds, **options):
        limits.append(time.monotonic() + seconds)
        raise egraph_xla.Error("stuck")

    monkeypatch.setattr(Worker, "call", noted)
    deadline = time.monotonic() + 50
    with pytest.raises(egraph_xla.Error, match="stuck"), Device("cpu", 1 << 30, deadline=deadline) as device:
        device.call(print, seconds=9999)
    assert limits[0] < deadline + 10


JOB = """
import multiprocessing, sys, threading
import egraph_xla

def job(text):
    return egraph_xla.optimize(text, tune=False, strict=True).report.stop_reason

T = "tensor<8xf32>"
HEAD = "func.func {} (%x: " + T + ") -> " + T + " {{ return %x : " + T + " }}\\n"
TEXT = HEAD.format("@main") + "".join(HEAD.format(f"private @f{at}") for at in range(300))
print(job(TEXT), job(TEXT), flush=True)
assert "queue" not in sys.modules  # JAX leaves that name to the user
multiprocessing.set_start_method("fork")
with multiprocessing.Pool(1) as pool:
    print(pool.apply_async(job, [TEXT]).get(120))
"""


def test_a_job_can_choose_its_start_method_and_fork_afterwards(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    done = subprocess.run([sys.executable, tmp_path / "job.py"], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["saturated"] * 3, done.stderr


@pytest.mark.parametrize("module", ["jaxlib._hlo", "jaxlib._jax", "jax._src.compiler"])
def test_a_private_module_that_it_does_not_need_may_move(module, monkeypatch):
    monkeypatch.setattr("egraph_xla.mlir.xla.import_module", without(module))
    fast = jit(lambda *args: chain(*args), strict=True)
    assert_close(fast(*CHAIN), chain(*CHAIN))
    assert fast.reports[0].changes


def without(missing):
    def import_module(name):
        if name == missing:
            raise ModuleNotFoundError(name)
        return sys.modules[name]

    return import_module


def test_a_private_name_that_it_needs_may_move(monkeypatch):
    monkeypatch.setattr("egraph_xla.mlir.xla.import_module", without("jax._src.distributed"))
    with pytest.warns(RuntimeWarning, match="runs unoptimized.*jax._src.distributed"):
        assert_close(jit(lambda *args: chain(*args))(*CHAIN), chain(*CHAIN))


def test_a_lowering_that_cannot_be_described_is_reported(monkeypatch):
    monkeypatch.setattr("egraph_xla.mlir.xla._JAX_FOLDER", None)
    with pytest.warns(RuntimeWarning, match="runs unoptimized: TypeError"):
        assert_close(jit(lambda *args: chain(*args))(*CHAIN), chain(*CHAIN))


def model(x):
    return jnp.sin(x) * np.arange(1 << 12, dtype="f4")


WAYS = {
    "alone": lambda f: f,
    "nested": lambda f: jax.jit(lambda x: f(x) + 1),
    "in a gradient": lambda f: jax.jit(jax.grad(lambda x: lax.scan(lambda c, _: (f(c), 0), x, None, 3)[0].sum())),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_mark_is_in_nothing_that_is_shipped(way):
    x = np.ones(1 << 12, "f4")
    ours, plain = (jax.export.export(WAYS[way](own(model)))(x) for own in (jit, jax.jit))
    assert ours.fun_name == plain.fun_name
    assert b"__egraph_xla" not in ours.serialize(vjp_order=1)


@pytest.mark.filterwarnings("ignore:.*no cost model for tpu")
@pytest.mark.parametrize("way", WAYS)
def test_a_program_that_runs_unoptimized_is_unchanged(way):
    traced = (WAYS[way](own(model)).trace(np.ones(1 << 12, "f4")) for own in (jit, jax.jit))
    ours, plain = (re.sub(r"_\d+\b", "", own.lower(lowering_platforms=("tpu",)).as_text()) for own in traced)
    assert ours == plain


@pytest.mark.parametrize(("before", "meanwhile"), [(700, None), (0, None), (700, 900)])
def test_the_collectors_threshold_ends_as_the_user_set_it(before, meanwhile):
    earlier = gc.get_threshold()
    gc.set_threshold(before)
    try:
        with collecting_seldom():
            assert (gc.get_threshold()[0] > before) == bool(before)
            if meanwhile:
                gc.set_threshold(meanwhile)
        assert gc.get_threshold() == (meanwhile or before, *earlier[1:])
    finally:
        gc.set_threshold(*earlier)
