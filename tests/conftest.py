import gc
import os

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin on the other tests' cores

import pytest

gc.set_threshold(100_000, 20, 100)  # a run keeps millions of objects, and each full collection visits them all


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("EGRAPH_XLA_CACHE_DIR", raising=False)
    monkeypatch.delenv("EGRAPH_XLA_DISABLE", raising=False)
    return tmp_path / "cache" / "egraph_xla"
