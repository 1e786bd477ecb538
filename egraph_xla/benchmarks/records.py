"""Measurements as a table, JSON or CSV."""

import csv
import io
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from egraph_xla.benchmarks.bench import Measurement
from egraph_xla.display.tables import table, with_prefix

Record = dict[str, Any]
FORMAT = 1
_TOLERATED_LOSS = 0.05
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def as_json(records: Sequence[Record]) -> str:
    return json.dumps({"format": FORMAT, "measurements": records}, indent=1) + "\n"


def as_csv(records: Sequence[Record]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, dict):
            return json.dumps(value)
        # A spreadsheet would run a name that looks like a formula.
        return f"'{value}" if str(value).startswith(_FORMULA_STARTS) else value

    output = io.StringIO()
    columns = dict.fromkeys(name for record in (Measurement("").to_dict(), *records) for name in record)
    writer = csv.DictWriter(output, columns)
    writer.writerow({name: cell(name) for name in columns})
    writer.writerows({name: cell(value) for name, value in record.items()} for record in records)
    return output.getvalue()


def as_table(records: Sequence[Record]) -> str:
    def shown(record: Record, layout: str, *names: str, unit: str = "") -> str:
        values = [record[name] for name in names]
        return (
            "-" if None in values else layout.format(*(with_prefix(value, unit) if unit else value for value in values))
        )

    rows = [
        (
            " ".join(Path(r["name"]).name.split()),
            shown(r, "{}", "seconds_before", unit="s"),
            shown(r, "{}", "seconds_after", unit="s"),
            shown(r, "{:.2f}x", "speedup"),
            shown(r, "{:.2f}-{:.2f}", "speedup_low", "speedup_high"),
            shown(r, "{:.0%}", "noise"),
            shown(r, "{:.0e}", "error"),
            shown(r, "{:.0e} to {:.0e}", "float64_error_before", "float64_error_after"),
            shown(r, "{:.1f} s", "optimize_seconds"),
            shown(r, "{:.1f} to {:.1f} s", "compile_seconds_before", "compile_seconds_after"),
            shown(r, "{} to {}", "peak_bytes_before", "peak_bytes_after", unit="B"),
            r["status"],
        )
        for r in records
    ]
    head = ["program", "before", "after", "speed-up", "95% interval", "A/A noise", "error", "error vs float64"]
    head += ["optimize", "compile", "peak memory", "status"]
    lines = [table([head, *rows]), *(f"{r['name']}: {r['detail']}" for r in records if r["detail"])]
    good = [r for r in records if r["status"] == "ok"]
    if len(records) > 1 and good:
        mean = math.exp(sum(math.log(r["speedup"]) for r in good) / len(good))
        lines.append(f"geometric mean {mean:.2f}x over the {len(good)} of {len(records)} programs that are ok")
    if good:
        lines.append(
            ", ".join([good[0]["device"], *(f"{name} {version}" for name, version in good[0]["versions"].items())])
        )
    return "\n".join(lines) + "\n"


def regressions(baseline: Sequence[Record], records: Sequence[Record]) -> Iterator[str]:
    """A loss is real if the two intervals are apart by more than 5%. Programs are paired by file name."""
    earlier = {Path(record["name"]).name: record for record in baseline if record["status"] == "ok"}
    pairs = [(earlier[Path(r["name"]).name], r) for r in records if Path(r["name"]).name in earlier]
    if not pairs:
        yield "the baseline holds none of these programs"
    for old, new in pairs:
        if new["status"] != "ok":
            yield f"{new['name']}: was ok, and is now {new['status']}"
        elif new["speedup_high"] < old["speedup_low"] * (1 - _TOLERATED_LOSS):
            yield f"{new['name']}: the speed-up fell from {old['speedup']:.2f}x to {new['speedup']:.2f}x"
