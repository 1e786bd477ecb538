"""What the scripts share."""

import argparse
import json
from pathlib import Path
from typing import Any

from experiments.workloads import WORKLOADS


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--target", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    return parser


def save(folder: Path, name: str, results: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")


def speedup_text(record: dict[str, Any]) -> str:
    return f"{record['speedup']:.2f}x" if record["status"] == "ok" else str(record["status"])


def markdown_table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
