"""What one run did."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from egraph_xla.display.lines import report_html

FORMAT = 1

_LISTS_OF_CHANGES = ("changes", "declined")

# Why a change was made (the first four), or why it was not.
Verdict = Literal[
    "plain",
    "forced",
    "predicted",
    "measured",
    "lost on cost",
    "measured slower",
    "no clear gain",
    "not timed",
    "refused for memory",
    "refused for compile time",
    "other results",
]


@dataclass(frozen=True)
class Change:
    """One connected part of the program that was rewritten."""

    source: str  # the user's line, such as "model.py:42"
    summary: str
    rules: list[str]
    seconds_before: float  # predicted
    seconds_after: float
    flops_before: float
    flops_after: float
    verdict: Verdict | None = None
    measured_speedup: float | None = None  # of a cut-out around it


@dataclass(frozen=True)
class RuleReport:
    name: str
    file: str
    status: str  # "used", "not worth it", "stopped by a limit", "never matched", "failed", or a Verdict against it
    matches: int  # of its pattern and its guards
    seconds: float
    detail: str  # which guards refused it, or why it failed


@dataclass
class Report:
    name: str
    numerics: str
    target: str
    fallback: str | None = None  # why the input was handed back unchanged
    stop_reason: str = ""
    warnings: list[str] = field(default_factory=list)
    rounds: int = 0
    egraph_nodes: int = 0
    ops_before: int = 0
    ops_after: int = 0
    predicted_seconds_before: float = 0.0
    predicted_seconds_after: float = 0.0
    work_before: dict[str, float] = field(default_factory=dict)  # what the predictions count, by kind
    work_after: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    cached: bool = False
    changes: list[Change] = field(default_factory=list)
    rules: list[RuleReport] = field(default_factory=list)
    tuning: dict[str, Any] | None = None
    format: int = FORMAT
    opaque_ops: dict[str, int] = field(default_factory=dict)  # how many of each op no rule could see into
    decided_by: str = "model"  # or "measurement"
    declined: list[Change] = field(default_factory=list)  # proposed, and not made

    def _repr_html_(self) -> str:
        return report_html(self)

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        for name in _LISTS_OF_CHANGES:
            fields[name] = [{key: value for key, value in c.items() if value is not None} for c in fields[name]]
        return json.dumps(fields, indent=1) + "\n"

    @staticmethod
    def from_json(text: str | bytes) -> "Report":
        fields = json.loads(text)
        for name in _LISTS_OF_CHANGES:
            fields[name] = [Change(**change) for change in fields.get(name, ())]
        fields["rules"] = [RuleReport(**rule) for rule in fields["rules"]]
        return Report(**fields)
