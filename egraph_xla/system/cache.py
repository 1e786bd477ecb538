"""A bounded store on disk, private to its user. Any trouble with it is only a miss."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import warnings
from pathlib import Path

import platformdirs

from egraph_xla.system.atomic import replacing

_DEFAULT_BYTES = 1 << 30
_SUFFIX = ".entry"
_OURS = re.compile(r"[0-9a-f]{64}\.entry|\.[0-9a-f]{50}\.[0-9a-f]{8}\.tmp")  # entries, and what killed writers left
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_HAS_OWNERS = hasattr(os, "geteuid")
_OVERSHOOT = 0.001  # of the capacity, that a process writes before it lists the folder again
_written: dict[Path, int] = {}


def folder() -> Path:
    """Ours alone, within the cache's folder, which may hold other files and serve other users."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir(), "egraph_xla")
    name = f"egraph_xla-entries-{os.geteuid()}" if _HAS_OWNERS else "egraph_xla-entries"
    return Path(os.environ.get("EGRAPH_XLA_CACHE_DIR") or default, name)


def _capacity() -> int:
    setting = os.environ.get("EGRAPH_XLA_CACHE_BYTES", "")
    return int(setting) if setting.isdecimal() else _DEFAULT_BYTES


def is_on() -> bool:
    return _capacity() > 0


def digest(*parts: object) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes | memoryview) else repr(part).encode()).digest())
    return hashed.hexdigest()


class Digest:
    """A file that keeps only the hash and the size of what is written to it."""

    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.size += len(data)


def get(key: str) -> bytes | None:
    """`key` is a `digest`."""
    try:
        if not (is_on() and _is_trusted(own := folder())):
            return None
        with (path := own / f"{key}{_SUFFIX}").open("rb") as stream:
            if _flaw(os.fstat(stream.fileno())):
                return None
            checksum, value = stream.read(64), stream.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return value if checksum == digest(key, value).encode() else None


def put(key: str, value: bytes) -> None:
    if len(value) >= (capacity := _capacity()):
        return
    with contextlib.suppress(OSError):
        (own := folder()).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        own.mkdir(exist_ok=True, mode=0o700)
        if _is_trusted(own):
            with replacing(own / f"{key}{_SUFFIX}", is_private=True) as stream:
                stream.writelines([digest(key, value).encode(), value])
            _written[own] = _written.get(own, capacity) + len(value)
            if _written[own] >= _OVERSHOOT * capacity:
                _written[own] = 0
                _evict(own, capacity)


def _flaw(status: os.stat_result) -> str:
    """Why somebody else could have put a program there, which we would run."""
    if _HAS_OWNERS and status.st_uid != os.geteuid():
        return "belongs to another user"
    if stat.S_ISLNK(status.st_mode):
        return "is a link"
    return "can be written by others" if _HAS_OWNERS and status.st_mode & _WRITABLE_BY_OTHERS else ""


def _is_trusted(own: Path) -> bool:
    outer = own.parent.stat().st_mode
    if _HAS_OWNERS and outer & stat.S_IWOTH and not outer & stat.S_ISVTX:  # anybody could swap our folder
        _warn_once(f"{own.parent} can be written by others")
    elif flaw := _flaw(own.lstat()):
        _warn_once(f"{own} {flaw}")
    else:
        return True
    return False


@functools.cache
def _warn_once(reason: str) -> None:
    advice = "set EGRAPH_XLA_CACHE_DIR to a folder that only you can write"
    warnings.warn(f"egraph_xla: running without a cache, since {reason}; {advice}", RuntimeWarning, stacklevel=1)


def _evict(own: Path, capacity: int) -> None:
    """Removes the least recently used entries beyond the capacity."""
    entries = []
    for path in filter(lambda path: _OURS.fullmatch(path.name), own.iterdir()):
        with contextlib.suppress(OSError):
            status = path.lstat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    used = 0
    for _, size, path in sorted(entries, reverse=True):
        used += size
        if used > capacity:
            path.unlink(missing_ok=True)
