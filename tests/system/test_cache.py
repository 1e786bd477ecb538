"""The cache touches only its own files, and trusts only its own user."""

import os
import stat
import warnings

import pytest

from egraph_xla.system import cache
from egraph_xla.system.atomic import replacing

KEYS = [cache.digest(number) for number in range(6)]


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("EGRAPH_XLA_CACHE_DIR", str(tmp_path))
    earlier = os.umask(0)
    yield tmp_path
    os.umask(earlier)


def test_it_is_bounded_and_evicts_only_what_it_wrote(scratch, monkeypatch):
    monkeypatch.setenv("EGRAPH_XLA_CACHE_BYTES", "3500")
    cache.put(KEYS[0], b"")
    mine = [folder / name for folder in (scratch, cache.folder()) for name in ("ledger.entry", "a.entry_2025.csv")]
    mine.append(scratch / f"{KEYS[0]}.entry")
    (draft := cache.folder() / f".{KEYS[0][:50]}.0123abcd.tmp").touch()
    for path in (*mine, draft):
        path.write_bytes(bytes(5000))
        os.utime(path, (0, 0))
    for number, key in enumerate(KEYS, 1):
        cache.put(key, bytes(1000))
        os.utime(cache.folder() / f"{key}.entry", (number, number))
    assert [cache.get(key) is not None for key in KEYS] == [False] * 3 + [True] * 3
    assert all(path.exists() for path in mine) and not draft.exists()


@pytest.mark.parametrize("mode", [0o755, 0o775, 0o1777])
def test_entries_are_private_whatever_the_umask_and_the_folder(scratch, mode):
    scratch.chmod(mode)
    cache.put(KEYS[0], b"weights")
    assert cache.get(KEYS[0]) == b"weights"
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in scratch.rglob("*")) == [0o600, 0o700]


def as_another_user(monkeypatch):
    folder = cache.folder()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    monkeypatch.setattr(cache, "folder", lambda: folder)


def behind_a_link(_):
    cache.folder().symlink_to(cache.folder().rename(cache.folder().with_name("elsewhere")))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda _: cache.folder().chmod(0o770), "can be written by others"),
        (lambda _: cache.folder().parent.chmod(0o777), "can be written by others"),
        (as_another_user, "belongs to another user"),
        (behind_a_link, "is a link"),
    ],
)
def test_a_folder_that_others_can_write_is_not_used(scratch, monkeypatch, spoil, cause):
    cache.put(KEYS[0], b"planted")
    spoil(monkeypatch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert cache.get(KEYS[0]) is None
        cache.put(KEYS[1], b"weights")
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert len(list(cache.folder().iterdir())) == 1


def test_an_entry_that_others_can_write_is_a_miss(scratch):
    cache.put(KEYS[0], b"planted")
    next(cache.folder().iterdir()).chmod(0o666)
    assert cache.get(KEYS[0]) is None


def test_a_private_output_is_private_while_it_is_written(scratch):
    (path := scratch / "fast.mlir").touch(0o640)
    with replacing(path) as stream:
        assert not os.fstat(stream.fileno()).st_mode & stat.S_IRWXO
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
