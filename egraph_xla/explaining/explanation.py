"""`egraph_xla.explain`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from egraph_xla.api import optimize
from egraph_xla.display.tables import Rows, notebook_html, table
from egraph_xla.explaining import page, text
from egraph_xla.explaining.hot_spots import HotSpots, find_hot_spots
from egraph_xla.ir.types import Array
from egraph_xla.jitting.calls import Call
from egraph_xla.jitting.remaking import decided_for
from egraph_xla.jitting.wrapper import making_of
from egraph_xla.language.library import short_path
from egraph_xla.language.printing import show_graph
from egraph_xla.locking.entries import Subject
from egraph_xla.locking.subjects import subject_of
from egraph_xla.mlir.program import Program
from egraph_xla.pipeline import Optimized, optimize_program
from egraph_xla.readers.arguments import check_arguments
from egraph_xla.readers.program import Source, load, target_of
from egraph_xla.report import Report, summary
from egraph_xla.search.loop_terms import with_loop_terms
from egraph_xla.search.settings import Settings, make_settings

_SIGNATURE = inspect.signature(optimize)
_OPTIONS = {*_SIGNATURE.parameters, "profile"} - {"source"}
_CHANGES_AT_A_GLANCE = 3


class Explanation:
    """Prints as the result, then where the time goes and what was done there."""

    def __init__(
        self, optimized: Optimized, program: Program, settings: Settings, inputs: Sequence[Array] | None, profile: bool
    ) -> None:
        self._optimized = optimized
        self._program, self._settings, self._inputs, self._profile = program, settings, inputs, profile

    @cached_property
    def _hot_spots(self) -> HotSpots:
        if not self._optimized.outcome:
            return HotSpots([])
        return find_hot_spots(self._program, self._optimized.outcome, self._settings, self._inputs, self._profile)

    @property
    def report(self) -> Report:
        return self._optimized.report

    @property
    def terms(self) -> str:
        """The input as the terms that rules match."""
        return show_graph(with_loop_terms(self._optimized.graph)) if self._optimized.graph else ""

    @property
    def html(self) -> str:
        """A self-contained page with the hot spots, and the graphs before and after."""
        return page.render(self._optimized, self._hot_spots)

    @property
    def details(self) -> str:
        """The explanation with every change, made or not, and with what each rule did."""
        return _as_text(self._parts(everything=True))

    def _parts(self, everything: bool = False) -> list[str | Rows]:
        report, own_files = self.report, {short_path(rules.path) for rules in self._settings.rule_texts}
        rules = [rule for rule in report.rules if everything or rule.file.rpartition(":")[0] in own_files]
        changes = text.changes(report, None if everything else _CHANGES_AT_A_GLANCE)
        hot_spots = text.heading(self._hot_spots), text.hot_spots(self._hot_spots)
        return [summary(report), *hot_spots, changes, text.opaque_ops(report), text.rules(rules)]

    def __str__(self) -> str:
        return _as_text(self._parts())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return notebook_html(*self._parts())


def _as_text(parts: Sequence[str | Rows]) -> str:
    return "\n\n".join(part if isinstance(part, str) else table(part) for part in parts if part)


def explain(source: Source | Callable[..., Any], /, *args: Any, **keywords: Any) -> Explanation:
    """Explains a program, or a function called with these arguments. Both take the options of `optimize`.

    With `profile=True` the hot spots come from a real run. A function from `egraph_xla.jit` brings its own options,
    and is described as it runs.
    """
    call = Call.of(source, args, keywords, _OPTIONS) if callable(source) else None
    options = dict(call.options if call else keywords)
    profile = options.pop("profile", False)
    _, *given = _SIGNATURE.bind(source, *(() if call else args), **options).arguments.items()
    options = dict(given)
    inputs, strict = options.pop("inputs", None), options.pop("strict", False)
    options["target"] = target_of(source, options.get("target"))
    settings = make_settings(**options)._replace(has_kernels=True)
    program = call.program(source) if call else load(source)  # type: ignore[arg-type]
    inputs = check_arguments(program, inputs)
    decide = partial(optimize_program, program, settings, inputs, strict)
    optimized = _as_it_runs(source, subject_of(program, settings), decide) if call else decide()
    return Explanation(optimized, program, settings, inputs, profile)


def _as_it_runs(function: Any, subject: Subject, optimize: Callable[..., Optimized]) -> Optimized:
    """One from `jit` that has not met these arguments yet will find the same decisions in the cache."""
    if not (made := making_of(getattr(function, "__func__", function))):
        return optimize()
    if running := decided_for(function).get(subject):
        entry, report = running
        replayed = optimize(entry=entry)
        return replayed if replayed.report.fallback else replace(replayed, report=report)
    optimized = optimize(is_a_call=True)
    if made.options["when"] == "hot" and not made.options["lock"]:
        optimized.report.warnings.append("it runs as under jax.jit until it is hot; this is what it might become")
    return optimized
