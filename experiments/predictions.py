"""Predicted against measured time, on whole programs, which the cost constants were not fitted to.

Exits with 1 if the cost model, deciding alone, is further out than the bounds below.
"""

import statistics
import sys

from matplotlib.figure import Figure

import egraph_xla
from experiments import workloads
from experiments.common import make_parser, save

_MEDIAN_ERROR, _WORST_ERROR, _LEAST_SPEEDUP = 2.0, 8.0, 0.85


def main() -> int:
    options = make_parser(__doc__).parse_args()
    points, speedups = {}, []
    for name in options.only:
        program, inputs = workloads.lowered(name, options.target)
        timed = egraph_xla.bench(program, inputs=inputs, target=options.target, tune=False, float64=False, seconds=1)
        speedups.append(timed.speedup or 0.0 if timed.status == "ok" else 0.0)
        if timed.report and timed.seconds_before and timed.seconds_after:
            points[name] = (timed.report.predicted_seconds_before, timed.seconds_before)
            points[f"{name}, optimized"] = (timed.report.predicted_seconds_after, timed.seconds_after)
    for label, (predicted, measured) in points.items():
        print(f"{label:36}predicted {1e3 * predicted:8.2f} ms, measured {1e3 * measured:8.2f} ms")
    # A machine that is faster in everything changes no decision, so that factor stands apart.
    scale = statistics.median(predicted / measured for predicted, measured in points.values())
    errors = [max(own := predicted / measured / scale, 1 / own) for predicted, measured in points.values()]
    print(f"predictions are {scale:.2f}x the measured times at the median; beyond that common factor:")
    median, worst = statistics.median(errors), max(errors)
    print(f"error: {median:.2f}x at the median, {worst:.2f}x at worst; least speed-up: {min(speedups):.2f}x")
    save(options.output, f"predictions-{options.target}", points)
    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "predicted seconds", "ylabel": "measured seconds"})
    axes.loglog(*zip(*points.values(), strict=True), "o")
    axes.axline((1e-3, 1e-3), (1e-2, 1e-2), color="gray")
    figure.savefig(options.output / f"predictions-{options.target}.png")
    return int(median > _MEDIAN_ERROR or worst > _WORST_ERROR or min(speedups) < _LEAST_SPEEDUP)


if __name__ == "__main__":
    sys.exit(main())
