"""Speed-up over plain XLA on each workload, beside a round trip with no rules and beside Enzyme-JAX."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import egraph_xla
from experiments import peer, workloads
from experiments.common import make_parser, markdown_table, save, saved, speedup_text, summary_texts

Results = dict[str, dict[str, dict[str, Any]]]  # by workload, then by contender


def measure(name: str, contender: str, target: str, costs: Path | None = None) -> dict[str, Any]:
    program, inputs = workloads.lowered(name, target)
    options: dict[str, Any] = {"no rules": {"disable": "*"}, "tuned": {"tune": True}}.get(contender, {})  # type: ignore[assignment]
    try:
        if contender == peer.NAME:
            options["against"] = peer.optimized(program.as_text())
        return egraph_xla.bench(program, inputs=inputs, target=target, costs=costs, **options).to_dict()
    except (subprocess.SubprocessError, egraph_xla.Error) as error:
        return {"status": "failed", "detail": str(error)[-300:]}


def table(results: Results) -> str:
    contenders = list(next(iter(results.values())))
    rows = [[name, *(speedup_text(own[contender]) for contender in contenders)] for name, own in results.items()]
    means = [summary_texts([own[contender] for own in results.values()])[0] for contender in contenders]
    return markdown_table(["Workload", *contenders], [*rows, ["Geometric mean", *means]])


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8, 1 + 0.5 * len(results)), layout="constrained")
    axes, contenders = figure.subplots(), list(next(iter(results.values())))
    for number, contender in enumerate(contenders):
        good = [(row, own[contender]) for row, own in enumerate(results.values()) if own[contender]["status"] == "ok"]
        spans = [[abs(r["speedup"] - r[end]) for _, r in good] for end in ("speedup_low", "speedup_high")]
        heights = [row + 0.2 * (number - (len(contenders) - 1) / 2) for row, _ in good]
        axes.errorbar([r["speedup"] for _, r in good], heights, xerr=spans, fmt="o", label=contender)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over plain XLA, with 95% intervals")
    axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tune", action="store_true", help="add a column with tuning, which takes a minute a workload")
    parser.add_argument("--resume", action="store_true", help="keep the timings already in the output folder")
    options = parser.parse_args()
    contenders = ["egraph_xla", *["tuned"] * options.tune, "no rules", *[peer.NAME] * peer.IS_INSTALLED]
    stem = f"speedup-{options.target}"
    earlier = saved(options.output, stem) if options.resume else {}
    results: Results = {}
    for name in options.only:
        results[name] = {c: earlier.get(name, {}).get(c) or measure(name, c, options.target) for c in contenders}
        print(name, *(f"{c}: {speedup_text(record)}" for c, record in results[name].items()), sep="  ", file=sys.stderr)
        save(options.output, stem, earlier | results)
    print(table(results))
    plot(results, options.output / f"{stem}.png")


if __name__ == "__main__":
    main()
