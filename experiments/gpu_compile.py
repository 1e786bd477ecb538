"""Compiles the programs in FOLDER for an H100 with no card, as they are and as `tune=False` leaves them."""

import argparse
import sys
from pathlib import Path
from typing import Any

import jax

import egraph_xla
from experiments.common import markdown_table, save, saved
from experiments.offline_gpu import Footprint, footprint

_MOST_KERNELS, _MOST_MEMORY = 1.1, 1.3  # times the input's
_MEMORY_SLACK = 1 << 20


def compare(path: Path, known: dict[str, Any]) -> dict[str, Any]:
    """The input's footprint is kept from `known`, since it is the same in every run."""
    try:
        before = known.get("before") or footprint(path.read_text())._asdict()
    except jax.errors.JaxRuntimeError as error:
        return {"skipped": str(error)[:200]}
    result = egraph_xla.optimize(path, target="gpu", tune=False, strict=True)
    rules = sorted({name for change in result.report.changes for name in change.rules})
    return {"before": before, "after": footprint(result.stablehlo)._asdict(), "rules": rules}


def losses(before: Footprint, after: Footprint) -> list[str]:
    found = [f"no {name}" for name in before.library_calls if name not in after.library_calls]
    found += ["more kernels"] * (after.kernels > _MOST_KERNELS * before.kernels)
    return found + ["more memory"] * (after.temporary_bytes > _MOST_MEMORY * before.temporary_bytes + _MEMORY_SLACK)


def row(record: dict[str, Any]) -> list[str]:
    if "skipped" in record:
        return ["-", "-", "-", "-", f"the input does not compile: {record['skipped']}"]
    both = Footprint(**record["before"]), Footprint(**record["after"])
    columns = [
        (own.kernels, sum(own.library_calls.values()), own.bytes >> 20, own.temporary_bytes >> 20) for own in both
    ]
    return [*(f"{old:,} to {new:,}" for old, new in zip(*columns, strict=True)), ", ".join(losses(*both))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=["everyday", "models"], metavar="NAME", help="of sets or programs")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    paths = [
        path for path in sorted(options.folder.glob("*/*.mlir")) if {path.stem, path.parent.name} & {*options.only}
    ]
    if not paths:
        parser.error(f"{options.folder} has no such programs: run experiments.programs.trace --target gpu first")
    stem = f"gpu-compile-jax-{jax.__version__}"
    results = saved(options.output, stem)
    for path in paths:
        results[path.stem] = compare(path, results.get(path.stem, {}))
        print(path.stem, *row(results[path.stem]), sep="; ", file=sys.stderr)
        save(options.output, stem, results)
    head = ["Program", "Kernels", "Library calls", "MiB moved", "Temporary MiB", "To look into"]
    print(markdown_table(head, [[path.stem, *row(results[path.stem])] for path in paths]))


if __name__ == "__main__":
    main()
