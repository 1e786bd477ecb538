"""`egraph_xla.explain`."""

from collections.abc import Callable
from typing import Any

import jax

from egraph_xla.api import Result, optimize
from egraph_xla.explaining import page, text
from egraph_xla.language.printing import show_graph
from egraph_xla.readers.program import Source
from egraph_xla.report import Report


class Explanation:
    """Prints as what changed and what each rule did."""

    def __init__(self, result: Result) -> None:
        self._optimized = result._optimized

    @property
    def report(self) -> Report:
        return self._optimized.report

    @property
    def terms(self) -> str:
        """The input as the terms that rules match."""
        return show_graph(self._optimized.graph) if self._optimized.graph else ""

    @property
    def html(self) -> str:
        """A self-contained page with the graphs before and after."""
        return page.render(self._optimized)

    def __str__(self) -> str:
        sections = (text.summary, text.changes, text.opaque_ops, text.rules)
        return "\n\n".join(filter(None, (section(self.report) for section in sections)))


def explain(source: Source | Callable[..., Any], /, *args: Any, **keywords: Any) -> Explanation:
    """Explains a program, with the options of `optimize`; or a function, called with these arguments.

    A function from `egraph_xla.jit` is explained with its own options.
    """
    if not callable(source):
        return Explanation(optimize(source, *args, **keywords))
    plain, options = getattr(source, "_egraph_xla", None) or (None, {})
    jitted: Any = plain() if plain else source if hasattr(source, "lower") else jax.jit(source)
    bound = (source.__self__,) if plain and hasattr(source, "__self__") else ()
    target = "gpu" if jax.default_backend() == "gpu" else "cpu"
    explanation = Explanation(optimize(jitted.lower(*bound, *args, **keywords), target=target, **options))
    explanation.report.name = getattr(source, "__name__", explanation.report.name)
    return explanation
