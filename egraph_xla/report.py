"""What one run did, as data and in words."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from egraph_xla.display.tables import Rows, notebook_html, with_prefix

FORMAT = 1

_LISTS_OF_CHANGES = ("changes", "declined")
_ROWS_IN_A_NOTEBOOK = 8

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
    "same program",
    "disabled",
]


@dataclass(frozen=True)
class ChangeReport:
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
    changes: list[ChangeReport] = field(default_factory=list)
    rules: list[RuleReport] = field(default_factory=list)
    tuning: dict[str, Any] | None = None
    format: int = FORMAT
    opaque_ops: dict[str, int] = field(default_factory=dict)  # how many of each op no rule could see into
    decided_by: str = "model"  # or "measurement", or "lock"
    declined: list[ChangeReport] = field(default_factory=list)  # proposed, and not made
    no_kernels: str | None = None  # why kernels of our own could not be used, where they were wanted
    decisions: dict[str, Any] | None = None  # as an entry of a lock file

    def _repr_html_(self) -> str:
        return _html(self)

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for name in _LISTS_OF_CHANGES:
            fields[name] = [{key: value for key, value in c.items() if value is not None} for c in fields[name]]
        return fields

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1) + "\n"

    @staticmethod
    def from_json(text: str | bytes) -> "Report":
        fields = json.loads(text)
        for name in _LISTS_OF_CHANGES:
            fields[name] = [ChangeReport(**change) for change in fields.get(name, ())]
        fields["rules"] = [RuleReport(**rule) for rule in fields["rules"]]
        return Report(**fields)


def undone(report: Report) -> Report:
    """For a program that runs as written after all."""
    as_written = report.decisions and report.decisions | {"as_written": True, "changes": [], "result": ""}
    return dataclasses.replace(report, changes=[], declined=report.changes + report.declined, decisions=as_written)


def measured_speedup(report: Report) -> float | None:
    """Of the whole program."""
    log = report.tuning or {}
    return log["speedup"] if log.get("measured") else None


def one_line(report: Report) -> str:
    return f"{report.name}: {outcome(report)}"


def outcome(report: Report) -> str:
    if report.fallback:
        return f"handed back unchanged: {report.fallback}"
    count = len(report.changes)
    if not count:
        return "unchanged: no change was worth making"
    if speedup := measured_speedup(report):
        effect = f"measured {speedup:.2f}x"
    else:
        times = (report.predicted_seconds_before, report.predicted_seconds_after)
        effect = "predicted {} to {}".format(*(with_prefix(seconds, "s") for seconds in times))
    return f"{effect}, with {count} change{'s' * (count > 1)}"


def summary(report: Report) -> str:
    if report.fallback:
        return one_line(report)
    search = (
        f"{report.ops_before} ops to {report.ops_after}; stopped after {report.rounds} rounds ({report.stop_reason}); "
        f"{report.seconds:.1f} s{', from the cache' * report.cached}"
    )
    notes = [f"no kernels of our own: {report.no_kernels}"] if report.no_kernels else []
    return "\n".join([one_line(report), basis(report), search, *notes, *(f"warning: {own}" for own in report.warnings)])


def basis(report: Report) -> str:
    """How the result was decided on."""
    log = report.tuning or {}
    if report.decided_by == "lock":
        return "nothing was measured: a lock file decided"
    if log.get("measured") and log["winner"] == "input":
        return f"measured on {log['device']}: nothing was faster, so this is the input as it came"
    if log.get("measured"):
        return f"measured as a whole with {log['inputs']} arguments, on {log['device']}"
    reason = f" ({log['reason']})" if "reason" in log else ""
    if report.decided_by == "measurement":
        return f"measured on {log['device']} in cut-outs, and not as a whole{reason}"
    return f"nothing was measured: the cost model decided alone{reason}"


def action(change: ChangeReport) -> str:
    what = change.summary.split(". ")[0].rstrip(".") or "rewritten"
    return what[0].lower() + what[1:]


def _effect(change: ChangeReport) -> str:
    if change.measured_speedup is not None:
        return f"measured {change.measured_speedup:.2f}x on a cut-out"
    return f"predicted to save {with_prefix(change.seconds_before - change.seconds_after, 's')}"


def _rule_names(change: ChangeReport) -> str:
    return ", ".join(change.rules[:4]) + (", ..." if len(change.rules) > 4 else "")


def change_line(change: ChangeReport) -> str:
    flops = f"{with_prefix(change.flops_before, 'FLOP')} to {with_prefix(change.flops_after, 'FLOP')}"
    return f"{change.source}: {action(change)}, {flops}, {_effect(change)} [{_rule_names(change)}]"


def _html(report: Report) -> str:
    shown, more = report.changes[:_ROWS_IN_A_NOTEBOOK], len(report.changes) - _ROWS_IN_A_NOTEBOOK
    rows: Rows = [(change.source, action(change), _effect(change), _rule_names(change)) for change in shown]
    return notebook_html(
        summary(report),
        rows and [("line", "change", "effect", "rules"), *rows],
        f"{more} more in .changes" * (more > 0),
    )
