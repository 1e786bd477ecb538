"""What the scripts share."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import jax

from egraph_xla.system.atomic import replacing
from experiments.workloads import WORKLOADS

Record = dict[str, Any]  # of one measurement; its "status" is "ok" if it counts

SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "Geometric mean": geometric_mean,
    "Median": median,
    "Worst": min,
}
_CALL = """
import importlib, json, sys
module, name, *arguments = sys.argv[1:]
print(json.dumps(getattr(importlib.import_module(module), name)(*map(json.loads, arguments))))
"""


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--target", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    return parser


def in_a_new_process(function: Callable[..., Record], *arguments: Any, python: str = sys.executable) -> Record:
    """With an empty cache, and this package as it lies here."""
    line = [python, "-c", _CALL, function.__module__, function.__name__, *map(json.dumps, arguments)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"EGRAPH_XLA_CACHE_DIR": cache, "PYTHONPATH": str(Path(__file__).parent.parent)}
        done = subprocess.run(line, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        return {"status": "failed", "detail": done.stderr[-500:]}
    return {"status": "ok", **json.loads(done.stdout.splitlines()[-1])}


def seconds_a_call(call: Callable[[], Any], count: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(count):
        jax.block_until_ready(call())
    return (time.perf_counter() - started) / count


def save(folder: Path, name: str, results: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / f"{name}.json") as stream:
        stream.write(json.dumps(results, indent=1).encode() + b"\n")


def saved(folder: Path, name: str) -> dict[str, Any]:
    path = folder / f"{name}.json"
    return dict(json.loads(path.read_text())) if path.exists() else {}


def speedup_text(record: Record) -> str:
    return f"{record['speedup']:.2f}x" if record["status"] == "ok" else str(record["status"])


def summary_texts(records: list[Record]) -> list[str]:
    """One for each of SUMMARIES. They say so if some records do not count."""
    good = [own["speedup"] for own in records if own["status"] == "ok"]
    part = f" ({len(good)} of {len(records)})" * (len(good) < len(records))
    return [f"{summary(good):.2f}x{part}" if good else "-" for summary in SUMMARIES.values()]


def markdown_table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *(f"| {' | '.join(row)} |" for row in rows)])
