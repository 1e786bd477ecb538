"""The parts of an explanation, as lines and rows."""

import textwrap
from collections.abc import Sequence
from typing import get_args

from egraph_xla.display.tables import Rows, with_prefix
from egraph_xla.explaining.hot_spots import HotSpots
from egraph_xla.report import Report, RuleReport, Verdict, change_line

_STATUS_ORDER = ("failed", "stopped by a limit", "used", *get_args(Verdict), "not worth it", "never matched")
_MOST_SPOTS, _LEAST_SHARE, _NOTE_WIDTH = 10, 0.01, 96


def heading(found: HotSpots) -> str:
    if not found.spots:
        return ""
    if found.assigned is None:
        why = f" (it could not be run: {found.failure})" if found.failure else " (--profile measures it)"
        return f"Where the time goes, predicted{why}:"
    total = with_prefix(found.seconds, "s")
    return f"Where the time goes, measured: {total} in kernels, {found.assigned:.0%} of it assigned to a line:"


def hot_spots(found: HotSpots) -> Rows:
    """A line matters if it was large before or is large now."""
    before = sum(spot.seconds_before for spot in found.spots)
    shown = [s for s in found.spots if s.share >= _LEAST_SHARE or s.seconds_before >= 5 * _LEAST_SHARE * before]
    shown = shown[:_MOST_SPOTS]
    rows = [
        (
            f"{spot.share:.0%}",
            *(with_prefix(seconds, "s") for seconds in (spot.seconds_before, spot.seconds_after)),
            spot.source,
            spot.op,
            textwrap.shorten(spot.note, _NOTE_WIDTH, placeholder="..."),
        )
        for spot in shown
    ]
    if rest := [spot for spot in found.spots if spot not in shown]:
        times = sum(spot.seconds_before for spot in rest), sum(spot.seconds_after for spot in rest)
        share, lines = sum(spot.share for spot in rest), f"{len(rest)} more line{'s' * (len(rest) > 1)}"
        rows.append((f"{share:.0%}", *(with_prefix(seconds, "s") for seconds in times), lines, "", ""))
    return rows and [("share", "before", "now", "line", "main op", "what was done, or why nothing was"), *rows]


def changes(report: Report, most: int | None = None) -> str:
    lines = [*map(change_line, report.changes)]
    lines += [f"not made ({change.verdict}): {change_line(change)}" for change in report.declined]
    return "\n".join(lines[:most])


def opaque_ops(report: Report) -> str:
    counts = ", ".join(f"{count} {name}" for name, count in report.opaque_ops.items())
    return counts and f"No rule sees into: {counts}."


def rules(reports: Sequence[RuleReport]) -> Rows:
    rows = [
        (
            r.name,
            r.status,
            str(r.matches),
            f"{1e3 * r.seconds:.1f} ms",
            r.detail if r.status in ("failed", "not worth it", "never matched") else "",
        )
        for r in sorted(reports, key=lambda rule: (_STATUS_ORDER.index(rule.status), -rule.matches))
    ]
    return rows and [("rule", "status", "matches", "time", "why not"), *rows]
