"""A report as lines of text."""

from collections.abc import Sequence
from typing import get_args

from egraph_xla.report import Change, Report, Verdict

_STATUS_ORDER = ("failed", "stopped by a limit", "used", *get_args(Verdict), "not worth it", "never matched")


def with_prefix(amount: float, unit: str) -> str:
    """Such as "2.1 GFLOP" or "35 us"."""
    prefixes = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")) if unit != "s" else ()
    for scale, prefix in (*prefixes, (1, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n")):
        if abs(amount) >= scale:
            return f"{amount / scale:.{1 if abs(amount) < 100 * scale else 0}f} {prefix}{unit}"
    return f"0 {unit}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def summary(report: Report) -> str:
    if report.fallback:
        return f"{report.name}: handed back unchanged: {report.fallback}"
    before, after = (with_prefix(s, "s") for s in (report.predicted_seconds_before, report.predicted_seconds_after))
    lines = [
        f"{report.name}: {len(report.changes)} changes, {report.ops_before} ops to {report.ops_after}, predicted "
        f"{before} to {after}; stopped after {report.rounds} rounds ({report.stop_reason}) in {report.seconds:.1f} s"
    ]
    return "\n".join([*lines, basis(report), *(f"warning: {warning}" for warning in report.warnings)])


def basis(report: Report) -> str:
    """How the result was decided on."""
    log = report.tuning or {}
    if log.get("measured") and log["winner"] == "input":
        return f"measured on {log['device']}: nothing was faster, so this is the input as it came"
    if log.get("measured"):
        return f"measured on {log['device']}: {log['speedup']:.2f}x as a whole, on {log['inputs']} arguments"
    reason = f" ({log['reason']})" if "reason" in log else ""
    if report.decided_by == "measurement":
        return f"measured on {log['device']} in cut-outs, and not as a whole{reason}"
    return f"nothing was measured: the cost model decided alone{reason}"


def change_line(change: Change) -> str:
    what = change.summary.split(". ")[0].rstrip(".") or "rewritten"
    flops = f"{with_prefix(change.flops_before, 'FLOP')} to {with_prefix(change.flops_after, 'FLOP')}"
    effect = f"predicted to save {with_prefix(change.seconds_before - change.seconds_after, 's')}"
    if change.measured_speedup is not None:
        effect = f"measured {change.measured_speedup:.2f}x on a cut-out"
    rules = ", ".join(change.rules[:4]) + (", ..." if len(change.rules) > 4 else "")
    return f"{change.source}: {what[0].lower()}{what[1:]}, {flops}, {effect} [{rules}]"


def changes(report: Report) -> str:
    made = list(map(change_line, report.changes)) or ["Nothing changed."]
    return "\n".join([*made, *(f"not made ({change.verdict}): {change_line(change)}" for change in report.declined)])


def opaque_ops(report: Report) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in report.opaque_ops.items())
    return counts and f"No rule sees into: {counts}."


def rules(report: Report) -> str:
    ordered = sorted(report.rules, key=lambda rule: (_STATUS_ORDER.index(rule.status), -rule.matches))
    rows = [
        (
            r.name,
            r.status,
            str(r.matches),
            f"{1e3 * r.seconds:.1f} ms",
            r.detail if r.status in ("failed", "not worth it", "never matched") else "",
        )
        for r in ordered
    ]
    return table([("rule", "status", "matches", "time", "why not"), *rows])
