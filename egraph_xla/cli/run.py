"""`egraph-xla run`. A script may set JAX's variables before it imports JAX, so JAX is not imported for it."""

import argparse
import atexit
import os
import runpy
import sys
from pathlib import Path
from types import TracebackType
from typing import Any

import wrapt

import egraph_xla
from egraph_xla.cli.common import optimizer_options
from egraph_xla.display.lines import one_line
from egraph_xla.errors import Error

_MOST_LINES = 8


def run(arguments: argparse.Namespace) -> int:
    is_module = arguments.module is not None
    # The parser ends a module's arguments at a "--".
    line = [*arguments.module, *arguments.script] if is_module else arguments.script
    line = line[1:] if line[:1] == ["--"] else line
    try:
        options = _checked_options(arguments)
        if not line:
            raise Error("name a script to run, or a module after -m")
        if not (is_module or os.path.exists(line[0])):
            raise Error(f"{line[0]}: No such file or directory")
    except Error as error:
        print(f"egraph-xla: error: {error}", file=sys.stderr)
        return 1 if line else 2
    installed: list[Any] = []
    wrapt.register_post_import_hook(lambda _: installed.append(egraph_xla.install(**options)), "jax")
    atexit.register(_summarize, installed, os.getpid())
    sys.argv, sys.excepthook = line, _print_without_our_frames
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else str(Path(line[0]).resolve().parent)
    if is_module:
        runpy.run_module(line[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(line[0], run_name="__main__")
    return 0


def _checked_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """A mistake should not wait until the script imports JAX, by when it may have changed its folder."""
    options = optimizer_options(arguments)
    if any(options.get(name) for name in ("rules", "disable", "enable", "costs")):
        from egraph_xla.search.settings import make_settings

        make_settings(**options)
    rules, costs = [path.absolute() for path in arguments.rules], arguments.costs and arguments.costs.absolute()
    return options | {"rules": rules, "costs": costs, "strict": arguments.strict}


def _print_without_our_frames(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    start = trace
    while trace:
        if trace.tb_frame.f_globals.get("__name__") in ("runpy", __name__):
            start = trace.tb_next
        trace = trace.tb_next
    sys.__excepthook__(kind, error.with_traceback(start), start)


def _summarize(installed: list[Any], process: int) -> None:
    if os.getpid() != process or not sys.stderr or sys.stderr.closed:
        return
    reports, skipped = (installed[0].reports, installed[0].skipped) if installed else ([], 0)
    failed, seconds = sum(bool(report.fallback) for report in reports), sum(report.seconds for report in reports)
    counts = f"{len(reports) - failed} optimized in {seconds:.1f} s, {failed} fell back, {skipped} too small to matter"
    heaviest = sorted(reports, key=lambda report: (not report.fallback, -report.predicted_seconds_before))
    lines = [f"egraph-xla: programs: {counts}", *(f"  {one_line(report)}" for report in heaviest[:_MOST_LINES])]
    print(*lines, sep="\n", file=sys.stderr)
