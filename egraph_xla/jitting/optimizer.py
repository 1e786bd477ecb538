"""The options of one `jit` or `install`, applied to a module."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from egraph_xla.errors import LockError, OptimizationError
from egraph_xla.ir.types import Array
from egraph_xla.mlir.program import Program
from egraph_xla.options import MOMENTS, TARGET_OF_PLATFORM, TARGETS
from egraph_xla.report import Report
from egraph_xla.search.settings import Settings, make_settings
from egraph_xla.system import cache
from egraph_xla.system.pools import SEARCHERS

Inputs = Callable[[], Sequence[Array] | None]  # copies of a call's arguments, made only if they are needed


def reusable(options: dict[str, Any]) -> dict[str, Any]:
    """An iterator would be used up by its first reader."""
    return {name: tuple(value) if isinstance(value, Iterator) else value for name, value in options.items()}


@dataclass
class Optimizer:
    settings: dict[str, Settings]  # by target
    strict: bool
    when: str = field(compare=False)

    @staticmethod
    def of(*, when: str, strict: bool = False, **options: Any) -> "Optimizer":
        if when not in MOMENTS:
            raise ValueError(f"when must be one of {', '.join(MOMENTS)}, not {when!r}")
        settings = {own: make_settings(target=own, **options)._replace(has_kernels=True) for own in TARGETS}
        if settings["cpu"].lock:  # starting the search's child is most of what a replay takes
            SEARCHERS.warm_up()
        return Optimizer(settings, strict, "first-call" if settings["cpu"].lock else when)

    def under(self, outer: "Optimizer") -> "Optimizer":
        """With the lock file of `outer`, if that has one. A lock must cover all that runs within it."""
        lock, is_frozen = outer.settings["cpu"].lock, outer.settings["cpu"].is_frozen
        settings = {name: own._replace(lock=lock, is_frozen=is_frozen) for name, own in self.settings.items()}
        return Optimizer(settings, self.strict, "first-call") if lock else self

    @property
    def digest(self) -> str:
        return cache.digest(self.settings, self.strict, self.when)[:12]

    def optimize(self, program: Program, platform: str, inputs: Inputs | None) -> tuple[Any, Report]:
        """The module to use in place of the program's. Raises only a LockError, unless `strict`."""
        try:
            # A script whose modules are all skipped never pays for importing the pipeline.
            from egraph_xla.jitting.sharing import optimize_once

            if platform not in TARGET_OF_PLATFORM:
                raise OptimizationError(f"there is no cost model for {platform}")
            settings = self.settings[TARGET_OF_PLATFORM[platform]]._replace(has_kernels=program.is_compiled_here)
            module, report = optimize_once(program, settings, inputs, self.strict)
        except Exception as error:
            return program.module, self.failure(program.name, platform, error)
        return program.module if report.fallback else module, report

    def failure(self, name: str, platform: str, error: Exception) -> Report:
        if self.strict or isinstance(error, LockError):
            raise error
        return self.fallback(name, platform, f"{type(error).__name__}: {error}"[:1000])

    def fallback(self, name: str, platform: str, reason: str) -> Report:
        return Report(name, self.settings["cpu"].numerics, TARGET_OF_PLATFORM.get(platform, platform), reason, reason)


@dataclass
class Warner:
    """Gives each warning of a function, or of an installation, once."""

    given: set[str] = field(default_factory=set)

    def warn(self, report: Report) -> None:
        for message in [f"it runs unoptimized: {report.fallback}"] if report.fallback else report.warnings:
            if message not in self.given:
                self.given.add(message)
                warnings.warn(f"egraph_xla: {report.name}: {message}", RuntimeWarning, stacklevel=2)
