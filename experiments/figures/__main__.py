"""Measures the figures that the output folder lacks, and writes all of them into the docs."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from experiments import peer
from experiments.common import Record, in_a_new_process, save, saved
from experiments.figures import plan
from experiments.figures.tables import Tables

_ROOT = Path(__file__).parent.parent.parent
PAGES = (_ROOT / "README.md", _ROOT / "docs/performance.md")


def measured(steps: Iterable[plan.Step], pythons: Mapping[str, str], output: Path) -> dict[str, Record]:
    """Each record is stored at once. A step that crashed is tried again by the next run."""
    earlier, records = saved(output, "figures"), {}
    for key, function, arguments in steps:
        if (record := earlier.get(name := "/".join(key))) is None or record["status"] == "failed":
            record = earlier[name] = in_a_new_process(function, *arguments, python=pythons[key[0]])
            save(output, "figures", earlier)
            print(name, record["status"], record.get("detail", ""), file=sys.stderr)
        records[name] = record
    return records


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="a folder from experiments.programs.trace")
    for version in plan.VERSIONS:
        parser.add_argument(f"--{version}", required=True, metavar="PYTHON", help=f"one with the {version} jax")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    records = measured(plan.steps(options.programs), vars(options), options.output)
    ours = (name for name, own in records.items() if own["status"] != "ok" and peer.NAME not in name)
    if failures := ", ".join(ours):
        print(f"The docs are unchanged, since these failed or gave other results: {failures}", file=sys.stderr)
        return 1
    for page in PAGES:
        page.write_text(Tables(records).written_into(page.read_text()))
    return 0


if __name__ == "__main__":
    sys.exit(main())
