import os
import signal
import sys
import time

import psutil
import pytest

from egraph_xla.system import pools
from egraph_xla.system.worker import Worker, WorkerFailure


def test_it_starts_behind_a_launcher_and_its_limits_hold(tmp_path, monkeypatch):
    (launcher := tmp_path / "python").write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit $?\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(launcher))
    worker = Worker()
    python = psutil.Process(worker.call("os:getpid"))
    assert worker.call("time:sleep", 0.5) is None
    with pytest.raises(WorkerFailure, match="memory limit"):
        worker.call("builtins:exec", "import time; x = b'x' * (200 << 20); time.sleep(60)", {}, memory=150 << 20)
    assert not psutil.wait_procs([python], timeout=5)[1] or python.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_it_starts_after_a_banner_and_with_a_path_object(unbuffered, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome\\nto the cluster', end='')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path, tmp_path])
    worker = Worker(PYTHONUNBUFFERED=unbuffered)
    try:
        assert worker.call("builtins:eval", "__import__('sitecustomize').__file__", {}).startswith(str(tmp_path))
    finally:
        worker.stop()


@pytest.fixture
def worker():
    yield (own := Worker())
    own.stop()


@pytest.mark.parametrize("name", ["types", "queue", "psutil"])
def test_a_users_module_does_not_stand_in_for_one_that_it_needs(name, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "numpy", psutil)  # as if JAX were loaded, from beside psutil
    worker = Worker()
    assert not worker.call("builtins:eval", f"__import__('{name}').__file__", {}).startswith(str(tmp_path))
    worker.stop()


def test_the_time_limit_covers_sending(worker):
    os.kill(worker.call("os:getpid"), signal.SIGSTOP)
    with pytest.raises(WorkerFailure, match="time limit"):
        worker.call("builtins:len", bytes(8 << 20), seconds=0.2)
    assert not worker.alive


def test_signals_for_the_job_miss_it(worker):
    assert worker.call("os:getpgrp") != os.getpgrp()


def test_it_takes_no_more_memory_than_is_left(worker, monkeypatch):
    monkeypatch.setattr("egraph_xla.system.worker.available_memory", lambda: 100 << 20)
    with pytest.raises(WorkerFailure, match="memory limit"):
        worker.call("builtins:exec", "import time; x = b'x' * (200 << 20); time.sleep(60)", {})


def test_an_idle_worker_is_used_again_and_later_let_go(monkeypatch):
    pool = pools.Pool()
    with pool.borrow() as first:
        pass
    monkeypatch.setattr(pools, "_IDLE_SECONDS", 0.01)
    with pool.borrow() as second:
        child = psutil.Process(second.call("os:getpid"))
    deadline = time.monotonic() + 60
    while child.is_running() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert first is second and not child.is_running()
