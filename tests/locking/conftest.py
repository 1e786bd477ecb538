import pytest

from egraph_xla.tuning.device import Device


@pytest.fixture
def lock(tmp_path):
    return tmp_path / "egraph.lock"


@pytest.fixture
def later_run(monkeypatch):
    """From then on there is no cache, and any timing is an error."""

    def begin():
        monkeypatch.setenv("EGRAPH_XLA_CACHE_BYTES", "0")
        monkeypatch.setattr(Device, "worker", lambda self: pytest.fail("something was timed"))

    return begin
