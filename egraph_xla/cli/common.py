"""What the commands share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from egraph_xla.errors import Error
from egraph_xla.system.atomic import replacing

_OPTIONS = (
    "numerics",
    "target",
    "rules",
    "disable",
    "enable",
    "tune",
    "tune_budget",
    "inputs",
    "costs",
    "time_limit",
    "memory_limit",
    "lock",
    "frozen",
)


def optimizer_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _OPTIONS if getattr(arguments, name, None) is not None}


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    if path == Path("-"):
        yield sys.stdout.buffer
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as stream:
            yield stream
    except OSError as error:
        raise Error(f"{path}: cannot be written: {error.strerror}") from None


def write_output(path: Path, text: str) -> None:
    with open_output(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))
