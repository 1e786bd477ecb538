"""What one run did."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

FORMAT = 1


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


@dataclass(frozen=True)
class RuleReport:
    name: str
    file: str
    status: str  # "used", "lost on cost", "not worth it", "stopped by a limit", "never matched" or "failed"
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

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1) + "\n"

    @staticmethod
    def from_json(text: str | bytes) -> "Report":
        fields = json.loads(text)
        fields["changes"] = [Change(**change) for change in fields["changes"]]
        fields["rules"] = [RuleReport(**rule) for rule in fields["rules"]]
        return Report(**fields)
