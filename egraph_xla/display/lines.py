"""What a report says, in words."""

from typing import TYPE_CHECKING

from egraph_xla.display.tables import Rows, notebook_html, with_prefix

if TYPE_CHECKING:
    from egraph_xla.report import Change, Report

_ROWS_IN_A_NOTEBOOK = 8


def one_line(report: "Report") -> str:
    if report.fallback:
        return f"{report.name}: handed back unchanged: {report.fallback}"
    log, count = report.tuning or {}, len(report.changes)
    if not count:
        return f"{report.name}: no change was worth making"
    if log.get("measured"):
        effect = f"measured {log['speedup']:.2f}x"
    else:
        times = (report.predicted_seconds_before, report.predicted_seconds_after)
        effect = "predicted {} to {}".format(*(with_prefix(seconds, "s") for seconds in times))
    return f"{report.name}: {effect}, with {count} change{'s' * (count > 1)}"


def summary(report: "Report") -> str:
    if report.fallback:
        return one_line(report)
    search = (
        f"{report.ops_before} ops to {report.ops_after}; stopped after {report.rounds} rounds ({report.stop_reason}); "
        f"{report.seconds:.1f} s{', from the cache' * report.cached}"
    )
    return "\n".join([one_line(report), basis(report), search, *(f"warning: {text}" for text in report.warnings)])


def basis(report: "Report") -> str:
    """How the result was decided on."""
    log = report.tuning or {}
    if log.get("measured") and log["winner"] == "input":
        return f"measured on {log['device']}: nothing was faster, so this is the input as it came"
    if log.get("measured"):
        return f"measured as a whole with {log['inputs']} arguments, on {log['device']}"
    reason = f" ({log['reason']})" if "reason" in log else ""
    if report.decided_by == "measurement":
        return f"measured on {log['device']} in cut-outs, and not as a whole{reason}"
    return f"nothing was measured: the cost model decided alone{reason}"


def action(change: "Change") -> str:
    what = change.summary.split(". ")[0].rstrip(".") or "rewritten"
    return what[0].lower() + what[1:]


def _effect(change: "Change") -> str:
    if change.measured_speedup is not None:
        return f"measured {change.measured_speedup:.2f}x on a cut-out"
    return f"predicted to save {with_prefix(change.seconds_before - change.seconds_after, 's')}"


def _rule_names(change: "Change") -> str:
    return ", ".join(change.rules[:4]) + (", ..." if len(change.rules) > 4 else "")


def change_line(change: "Change") -> str:
    flops = f"{with_prefix(change.flops_before, 'FLOP')} to {with_prefix(change.flops_after, 'FLOP')}"
    return f"{change.source}: {action(change)}, {flops}, {_effect(change)} [{_rule_names(change)}]"


def report_html(report: "Report") -> str:
    shown, more = report.changes[:_ROWS_IN_A_NOTEBOOK], len(report.changes) - _ROWS_IN_A_NOTEBOOK
    rows: Rows = [(change.source, action(change), _effect(change), _rule_names(change)) for change in shown]
    return notebook_html(
        summary(report),
        rows and [("line", "change", "effect", "rules"), *rows],
        f"{more} more in .changes" * (more > 0),
    )
