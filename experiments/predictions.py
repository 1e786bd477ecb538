"""Predicted against measured time, on whole programs, which the cost constants were not fitted to."""

import math
import statistics

from matplotlib.figure import Figure

import egraph_xla
from experiments import workloads
from experiments.common import make_parser, save


def main() -> None:
    options = make_parser(__doc__).parse_args()
    points = {}
    for name in options.only:
        program, inputs = workloads.lowered(name, options.target)
        timed = egraph_xla.bench(program, inputs=inputs, target=options.target, float64=False, seconds=1)
        if timed.report and timed.seconds_before and timed.seconds_after:
            points[name] = (timed.report.predicted_seconds_before, timed.seconds_before)
            points[f"{name}, optimized"] = (timed.report.predicted_seconds_after, timed.seconds_after)
    for label, (predicted, measured) in points.items():
        print(f"{label:36}predicted {1e3 * predicted:8.2f} ms, measured {1e3 * measured:8.2f} ms")
    print(f"median error: {math.exp(statistics.median(abs(math.log(p / m)) for p, m in points.values())):.2f}x")
    save(options.output, f"predictions-{options.target}", points)
    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "predicted seconds", "ylabel": "measured seconds"})
    axes.loglog(*zip(*points.values(), strict=True), "o")
    axes.axline((1e-3, 1e-3), (1e-2, 1e-2), color="gray")
    figure.savefig(options.output / f"predictions-{options.target}.png")


if __name__ == "__main__":
    main()
