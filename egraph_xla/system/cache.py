"""A bounded store on disk. Any trouble with it is only a miss."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from egraph_xla.system.atomic import replacing

_DEFAULT_BYTES = 1 << 30
_SUFFIX = ".entry"


def folder() -> Path:
    if os.environ.get("EGRAPH_XLA_CACHE_DIR"):
        return Path(os.environ["EGRAPH_XLA_CACHE_DIR"])
    return Path(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir(), "egraph_xla")


def _capacity() -> int:
    setting = os.environ.get("EGRAPH_XLA_CACHE_BYTES", "")
    return int(setting) if setting.isdecimal() else _DEFAULT_BYTES


def digest(*parts: object) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return hashed.hexdigest()


class Digest:
    """A file that keeps only the hash and the size of what is written to it."""

    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.size += len(data)


def get(key: str) -> bytes | None:
    path = folder() / f"{key}{_SUFFIX}"
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if not _capacity() or data[:64] != digest(key, data[64:]).encode():
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return data[64:]


def put(key: str, value: bytes) -> None:
    with contextlib.suppress(OSError):
        if len(value) < _capacity():
            folder().mkdir(parents=True, exist_ok=True, mode=0o700)
            with replacing(folder() / f"{key}{_SUFFIX}") as stream:
                stream.writelines([digest(key, value).encode(), value])
            _evict()


def _evict() -> None:
    """Removes the least recently used entries beyond the capacity, and what killed writers left."""
    entries = []
    for path in folder().glob(f"*{_SUFFIX}*"):
        with contextlib.suppress(OSError):
            entries.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    used = 0
    for _, size, path in sorted(entries, reverse=True):
        used += size
        if used > _capacity():
            path.unlink(missing_ok=True)
