"""`optimize` and its result."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from egraph_xla.lowering.formats import serialize, stablehlo_text
from egraph_xla.options import MEMORY_LIMIT, TIME_LIMIT, TUNE_BUDGET
from egraph_xla.pipeline import Optimized, optimize_program
from egraph_xla.readers.arguments import check_arguments
from egraph_xla.readers.program import Source, load, target_of
from egraph_xla.report import Report
from egraph_xla.search.settings import PathLike, make_settings
from egraph_xla.system.interrupts import interruptible
from egraph_xla.system.pools import SEARCHERS


class Result:
    """An optimized program, with the same arguments and results as the input."""

    def __init__(self, optimized: Optimized) -> None:
        self._optimized = optimized

    @property
    def report(self) -> Report:
        return self._optimized.report

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    @cached_property
    def stablehlo(self) -> str:
        return stablehlo_text(self._optimized.program)

    @cached_property
    def hlo(self) -> str:
        return self.serialize("hlo").decode()

    def serialize(self, format: str = "stablehlo") -> bytes:
        """The program as "stablehlo" or "hlo" text, "bytecode", a "portable" artifact, or an "hlo-proto"."""
        return serialize(self._optimized.program, format)


@interruptible
def optimize(
    source: Source,
    numerics: str = "standard",
    target: str | None = None,
    rules: PathLike | Iterable[PathLike] | None = (),
    *,
    disable: str | Iterable[str] = (),
    enable: str | Iterable[str] = (),
    tune: bool | None = None,
    tune_budget: float = TUNE_BUDGET,
    inputs: PathLike | Sequence[Any] | None = None,
    costs: PathLike | None = None,
    time_limit: float = TIME_LIMIT,
    memory_limit: float = MEMORY_LIMIT,
    strict: bool = False,
    lock: PathLike | None = None,
    frozen: bool = False,
) -> Result:
    """Optimizes program text, bytes, a `Path`, or a JAX `Lowered` or `Exported`.

    Timings on the target device decide what is kept. `tune=True` searches longer; `tune=False` runs nothing.
    `lock` names a file whose decisions are replayed, and gets those that it lacks. If `frozen`, that is a LockError.

    Raises InputError or RuleError for bad input. If the optimizer itself fails, the result is the input
    and `report.fallback` says why; with `strict` an OptimizationError is raised instead.
    """
    limits = time_limit, memory_limit, tune, tune_budget
    settings = make_settings(numerics, target_of(source, target), rules, disable, enable, costs, *limits, lock, frozen)
    SEARCHERS.warm_up()
    program = load(source)
    return Result(optimize_program(program, settings, check_arguments(program, inputs), strict))
