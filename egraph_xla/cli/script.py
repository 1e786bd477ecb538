"""Within the script's own process. A script may set JAX's variables before it imports JAX, so we do not import it."""

import atexit
import os
import sys
from typing import Any

import wrapt

import egraph_xla
from egraph_xla.report import one_line  # an import at exit can make Python forget a Ctrl-C, and exit with 1

_MOST_LINES = 8


def install_with_jax(options: dict[str, Any]) -> None:
    installed: list[Any] = []
    wrapt.register_post_import_hook(lambda _: installed.append(egraph_xla.install(**options)), "jax")
    atexit.register(_summarize, installed, os.getpid())


def _summarize(installed: list[Any], process: int) -> None:
    if os.getpid() != process or not sys.stderr or sys.stderr.closed:
        return
    reports, skipped = (installed[0].reports, installed[0].skipped) if installed else ([], 0)
    failed, seconds = sum(bool(report.fallback) for report in reports), sum(report.seconds for report in reports)
    counts = f"{len(reports) - failed} optimized in {seconds:.1f} s, {failed} fell back, {skipped} too small to matter"
    heaviest = sorted(reports, key=lambda report: (not report.fallback, -report.predicted_seconds_before))
    lines = [f"egraph-xla: programs: {counts}", *(f"  {one_line(report)}" for report in heaviest[:_MOST_LINES])]
    print(*lines, sep="\n", file=sys.stderr)
