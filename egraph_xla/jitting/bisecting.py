"""`egraph_xla.bisect`."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from egraph_xla.jitting.remaking import Remade, decided_for
from egraph_xla.locking.bisection import Bisection, bisected
from egraph_xla.locking.files import read_lock


def bisect(function: Callable[..., Any], /, *args: Any, good: Callable[[Any], object], **options: Any) -> Bisection:
    """Finds and prints the fewest changes to `function` with which `good(function(*args))` is false.

    `good` may also fail an assertion. The options are those of `jit`, and a function from `jit` brings its own, and the
    changes that it runs with. Raises Error if the check fails with no change made.
    """
    remade = Remade.of(function, args, options)
    lock = remade.options.get("lock")
    known = (read_lock(Path(lock)) if lock else {}) | {own.subject: own for own, _ in decided_for(function).values()}

    def passes(trial: Path) -> bool:
        result = remade.optimized(lock=trial, frozen=False, strict=True)[0]
        try:
            verdict = good(result)
        except AssertionError:
            return False
        return verdict is None or bool(verdict)

    with tempfile.TemporaryDirectory() as folder:
        found = bisected(Path(folder), list(known.values()), passes)
    print(found)
    return found
