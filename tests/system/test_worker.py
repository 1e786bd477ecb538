import sys

import psutil
import pytest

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
