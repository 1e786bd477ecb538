"""`egraph-xla run`. The process becomes a fresh `python SCRIPT`, so that the script can tell no difference."""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import egraph_xla
from egraph_xla.cli import startup
from egraph_xla.cli.common import optimizer_options
from egraph_xla.errors import Error

_WITHOUT_STARTUP = ("-E", "-I", "-S")  # a launcher's flags, under which Python would not run our `sitecustomize`


def run(arguments: argparse.Namespace) -> int:
    try:
        command, environment = launch_of(arguments)
    except Error as error:
        print(f"egraph-xla: error: {error}", file=sys.stderr)
        return 1 if _script_line(arguments) else 2
    if os.name == "posix":
        os.execve(sys.executable, command, environment)
    signal.signal(signal.SIGINT, lambda *_: None)  # the console sends it to the script too
    return subprocess.call(command, env=environment)


def _script_line(arguments: argparse.Namespace) -> list[str]:
    line: list[str] = [*(arguments.module or ()), *arguments.script]  # the parser ends a module's arguments at a "--"
    return line[1:] if line[:1] == ["--"] else line


def launch_of(arguments: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run the script."""
    is_module, line, options = arguments.module is not None, _script_line(arguments), _checked_options(arguments)
    if report := arguments.report and arguments.report.absolute():
        _check_writable(report)
    if not line:
        raise Error("name a script to run, or a module after -m")
    if not (is_module or os.path.exists(line[0])):
        raise Error(f"{line[0]}: No such file or directory")
    return [sys.executable, *_interpreter_flags(), "-m" if is_module else "--", *line], _environment(options, report)


def _checked_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """A mistake should not wait until the script imports JAX, by when it may have changed its folder."""
    options = optimizer_options(arguments)
    if any(options.get(name) for name in ("rules", "disable", "enable", "costs")):
        from egraph_xla.search.settings import make_settings

        make_settings(**options)
    if arguments.lock:
        from egraph_xla.locking.files import read_lock

        read_lock(arguments.lock)
        options["lock"] = arguments.lock.absolute()
    rules, costs = [path.absolute() for path in arguments.rules], arguments.costs and arguments.costs.absolute()
    return options | {"rules": rules, "costs": costs, "strict": arguments.strict, "when": arguments.when}


def _check_writable(report: Path) -> None:
    """Now, and not when the job has ended."""
    nearest = next(own for own in (report, *report.parents) if own.exists())
    if nearest.is_dir() == (nearest == report) or not os.access(nearest, os.W_OK):
        raise Error(f"{report}: cannot be written")


def _interpreter_flags() -> list[str]:
    """As `multiprocessing` passes them on, which leaves out -u."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    is_unbuffered = getattr(sys.stdout, "write_through", False)
    return [flag for flag in flags if flag not in _WITHOUT_STARTUP] + ["-u"] * is_unbuffered


def _environment(options: dict[str, Any], report: Path | None) -> dict[str, str]:
    changed = {name: value for name, value in os.environ.items() if name == "PYTHONPATH"}
    request: dict[str, Any] = {"options": options, "report": report, "environment": changed}
    request["home"] = os.path.dirname(egraph_xla.__path__[0])
    path = os.pathsep.join([*startup.__path__, *filter(None, changed.values())])
    return {**os.environ, "PYTHONPATH": path, "EGRAPH_XLA_RUN": json.dumps(request, default=str)}
