"""`egraph_xla.install`."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax

from egraph_xla.jitting import hook
from egraph_xla.jitting.optimizer import Optimizer, reusable
from egraph_xla.options import MEMORY_LIMIT, TIME_LIMIT, TUNE_BUDGET
from egraph_xla.report import Report
from egraph_xla.search.settings import PathLike


class Installation(contextlib.AbstractContextManager["Installation"]):
    """Acts in every thread until it is uninstalled. Of several, the newest acts."""

    def __init__(self, watcher: hook.Watcher) -> None:
        self._watcher = watcher

    @property
    def reports(self) -> list[Report]:
        """One for each program that was optimized meanwhile."""
        return self._watcher.reports

    @property
    def skipped(self) -> int:
        """How many modules did too little work to matter."""
        return len(self._watcher.skipped)

    def uninstall(self) -> None:
        with contextlib.suppress(ValueError):
            hook.watchers.remove(self._watcher)
            if self._watcher.has_acted:
                jax.clear_caches()

    def __exit__(self, *_: object) -> None:
        self.uninstall()


def install(
    *,
    numerics: str = "standard",
    rules: PathLike | Iterable[PathLike] | None = (),
    disable: str | Iterable[str] = (),
    enable: str | Iterable[str] = (),
    tune: bool | None = None,
    tune_budget: float = TUNE_BUDGET,
    costs: PathLike | None = None,
    time_limit: float = TIME_LIMIT,
    memory_limit: float = MEMORY_LIMIT,
    strict: bool = False,
    lock: PathLike | None = None,
    frozen: bool = False,
    when: str | None = None,
) -> Installation:
    """Optimizes the programs that JAX compiles from now on, whoever called `jax.jit`. The options are `jit`'s.

    `when` is "hot" by default. With `tune=False`, which promises the same results in every run, it is "first-call".
    """
    when = when or ("first-call" if tune is False else "hot")
    options: dict[str, Any] = reusable(locals())
    watcher = hook.Watcher(Optimizer.of(**options))
    hook.attach()
    hook.watchers.append(watcher)
    jax.clear_caches()  # or what was compiled before would stay as it is
    return Installation(watcher)
