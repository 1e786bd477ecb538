"""Within the script's own process. A script may set JAX's variables before it imports JAX, so we do not import it."""

import atexit
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import wrapt

import egraph_xla
from egraph_xla.cli.common import write_output
from egraph_xla.errors import Error
from egraph_xla.jitting import balance  # an import at exit can make Python forget a Ctrl-C, and exit with 1


def install_with_jax(options: dict[str, Any], report: str | None) -> None:
    accounts: list[Any] = []
    installed: list[Any] = []

    def install(_: object) -> None:
        installed.append(egraph_xla.install(**options))
        import_module("egraph_xla.jitting.hook").watchers[-1].accounts = accounts

    wrapt.register_post_import_hook(install, "jax")
    atexit.register(_summarize, installed, accounts, report, os.getpid())


def _summarize(installed: list[Any], accounts: list[Any], report: str | None, process: int) -> None:
    if os.getpid() != process:
        return
    for account in accounts:
        account.usage.end_nap()
    text = balance.as_text(accounts, sum(own.skipped for own in installed))
    try:
        if report:
            write_output(Path(report), json.dumps(balance.as_data(accounts), indent=1) + "\n")
    except Error as error:
        text += f"\negraph-xla: error: {error}"
    if sys.stderr and not sys.stderr.closed:
        print(text, file=sys.stderr)
