"""Stores what was decided for a graph, so that a rerun gives the same program although timings never repeat."""

import contextlib
import dataclasses
import functools
import io
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from egraph_xla.errors import Error
from egraph_xla.language.library import BUILT_IN
from egraph_xla.measuring.device import identity
from egraph_xla.measuring.subject import Decided, Subject
from egraph_xla.measuring.versions import versions
from egraph_xla.search.outcome import CUT_SHORT
from egraph_xla.search.settings import Settings
from egraph_xla.system import cache

_BUSY_SECONDS = 3600  # for so long, what was decided on a busy machine stands
LARGEST_STORED = 1 << 28  # bytes; storing and loading an entry takes several times its size in memory


def key_of(program: bytes, settings: Settings, *more: object) -> str:
    """Limits are left out: a result that a limit cut short is not stored. Nor do the paths of rule files matter."""
    rules = [(rule.path.name, rule.tier, rule.text) for rule in settings.rule_texts]
    options, device = settings._replace(rule_texts=(), time_limit=0, memory_limit=0), None
    with contextlib.suppress(Error):
        device = identity(settings.target) if settings.measures else None
    return cache.digest(program, rules, options, device, versions(), _code_digest(), *more)


@functools.cache
def _code_digest() -> str:
    """A checkout changes without its version number."""
    package = Path(__file__).parent.parent
    sources = sorted({*package.rglob("*.py"), *package.glob("lowering/*.py"), *BUILT_IN.rglob("*.egg")})
    return cache.digest(*(path.read_bytes() for path in sources))


def remembered(subject: Subject, decide: Callable[[Subject], Decided]) -> tuple[Decided, bool]:
    """And whether it was found in the cache. A graph has no source locations, so moving a line costs nothing."""
    source, program = cache.Digest(), subject.program
    pickler = pickle.Pickler(source)
    pickler.fast = True  # the bytes then depend on the values alone, and not on which objects are shared
    pickler.dump(subject.graph)
    inputs = [array.tobytes() for array in subject.inputs or ()]
    key = key_of(source.hash.digest(), subject.settings, "decided", _shardings(subject), *inputs)
    if stored := cache.get(key):
        with contextlib.suppress(pickle.UnpicklingError):
            expiry, decided = _RecordsOnly(io.BytesIO(stored)).load()
            if expiry is None or time.time() < expiry:
                return decided, True
    decided = decide(subject)
    outcome, expiry = decided.outcome, time.time() + _BUSY_SECONDS if (decided.log or {}).get("busy") else None
    is_whole = outcome.stop_reason not in CUT_SHORT and all(rule.status != "failed" for rule in outcome.rules)
    if is_whole and source.size < LARGEST_STORED and not program.payloads:
        cache.put(key, pickle.dumps((expiry, decided)))
    return decided, False


def _shardings(subject: Subject) -> tuple[bool, str]:
    """What a sharded program may communicate depends on attributes that a graph does not hold."""
    if not any(scope.partitioned for scope in subject.graph.scopes):
        return False, ""
    return subject.program.has_all_shardings, subject.program.module.operation.get_asm(assume_verified=True)


class _RecordsOnly(pickle.Unpickler):
    """A cache may be shared, so an entry can build our records and call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("egraph_xla.") and "." not in name and not module.endswith("__main__"):
            found = super().find_class(module, name)
            if isinstance(found, type) and (issubclass(found, tuple) or dataclasses.is_dataclass(found)):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is not one of our records")
