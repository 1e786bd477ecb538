"""Mistakes in a rule that show without running it."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from egraph_xla.checking.cases import Case, graph_of
from egraph_xla.language.expressions import FIELDS, is_variable
from egraph_xla.language.rules import Rule
from egraph_xla.language.schedule import schedule
from egraph_xla.language.syntax import Form
from egraph_xla.search.saturation.applier import Limits
from egraph_xla.search.saturation.runner import saturate

_ROUNDS_TO_SETTLE = 16
_LIKE_A_WORD = re.compile(r"(?:[fsuic]|bf)\d\d|[A-Z]\w+")


def lint(rule: Rule, everyone: Sequence[Rule]) -> Iterator[str]:
    if not rule.named:
        yield 'the rule has no name; add `:name "..."`'
    twin = next(other for other in everyone if other.name == rule.name)
    if twin is not rule:
        yield f"duplicate name `{rule.name}`, also at {twin.where}"
    if not any(example.fires for example in rule.examples):
        yield f"`{rule.name}` has no example; add a `; fires:` line just above it"
    uses = Counter(_variables(rule.source))
    matched = {name for name, *_ in rule.variables}
    for name, count in uses.items():
        if count == 1 and name in matched and not name.startswith("_"):
            alike = [other for other in uses if other != name and _looks_like(name, other)]
            if alike or _LIKE_A_WORD.fullmatch(name):
                guess = f"a mistyped `{alike[0]}`" if alike else "a mistyped type or operator"
                yield f"the variable `{name}` is used once and looks like {guess}; write `_` to match anything"


def runaway(rule: Rule, case: Case) -> str | None:
    """Alone on one example, a rule should soon run out of new matches."""
    if rule.expands:
        return None
    saturation = saturate(graph_of([case]).graph, [rule], Limits(_ROUNDS_TO_SETTLE, 2000, 2000))
    if saturation.stop_reason == "saturated":
        return None
    return (
        f"`{rule.name}` runs away: its right side matches its left side again, and its example had not settled after "
        f"{saturation.rounds} rounds; add a guard or `:worth` that ends this, or put it in `:ruleset expand`"
    )


def _variables(part: Any) -> Iterator[str]:
    if isinstance(part, Form):
        for item in part[1:] if part.head else part:
            yield from _variables(item)
    elif is_variable(part) and not part.startswith(":") and part not in schedule().rulesets:
        yield part.rpartition(".")[0] if part.rpartition(".")[2] in FIELDS else part


def _looks_like(name: str, other: str) -> bool:
    return name.lower() == other.lower() or difflib.SequenceMatcher(None, name, other).ratio() >= 0.66
