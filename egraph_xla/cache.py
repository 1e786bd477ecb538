"""A bounded store on disk. Any trouble with it is only a miss."""

import contextlib
import hashlib
import os
from functools import cache
from importlib import metadata
from pathlib import Path

import platformdirs

import egraph_xla
from egraph_xla.atomic import replacing
from egraph_xla.language.library import BUILT_IN, built_in_texts
from egraph_xla.settings import Settings

_DEFAULT_BYTES = 1 << 30
_SUFFIX = ".entry"


def folder() -> Path:
    if os.environ.get("EGRAPH_XLA_CACHE_DIR"):
        return Path(os.environ["EGRAPH_XLA_CACHE_DIR"])
    return Path(os.environ.get("XDG_CACHE_HOME") or platformdirs.user_cache_dir(), "egraph_xla")


def _capacity() -> int:
    setting = os.environ.get("EGRAPH_XLA_CACHE_BYTES", "")
    return int(setting) if setting.isdecimal() else _DEFAULT_BYTES


@cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "egglog", "highspy", "numpy")}
    return {"egraph_xla": egraph_xla.__version__, **libraries}


@cache
def _code_digest() -> str:
    """A checkout changes without its version number."""
    package = Path(egraph_xla.__file__).parent
    sources = sorted({*package.rglob("*.py"), *package.glob("lowering/*.py")})
    return digest(
        *(path.read_bytes() for path in [*sources, BUILT_IN / "prelude.egg"]), [rule.text for rule in built_in_texts()]
    )


def digest(*parts: object) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return hashed.hexdigest()


def key_of(program: bytes, settings: Settings, *more: object) -> str:
    """Limits are left out: a result that a limit cut short is not stored. Nor do the paths of rule files matter."""
    rules = [(rule.path.name, rule.tier, rule.text) for rule in settings.rule_texts]
    options = settings._replace(rule_texts=(), time_limit=0, memory_limit=0)
    return digest(program, rules, options, versions(), _code_digest(), *more)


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
