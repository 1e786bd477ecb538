"""`egraph-xla bisect`."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from egraph_xla.cli.run import launch_of
from egraph_xla.errors import Error
from egraph_xla.locking.bisection import bisected
from egraph_xla.locking.files import read_lock


def run(arguments: argparse.Namespace) -> int:
    if arguments.lock and not arguments.lock.exists():
        raise Error(f"{arguments.lock}: No such file or directory")
    known = list(read_lock(arguments.lock).values()) if arguments.lock else []
    last_words: list[str] = []

    def passes(lock: Path) -> bool:
        command, environment = launch_of(argparse.Namespace(**vars(arguments) | {"lock": lock, "frozen": False}))
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        last_words[:] = done.stderr.decode(errors="replace").splitlines()[-20:]
        print(f"egraph-xla: run {int(lock.stem) + 1} exits with {done.returncode}", file=sys.stderr)
        return done.returncode == 0

    with tempfile.TemporaryDirectory() as folder:
        try:
            print(bisected(Path(folder), known, passes))
        except Error as error:
            raise Error("\n".join([str(error), *last_words])) from None
    return 0
