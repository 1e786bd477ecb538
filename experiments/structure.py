"""Times `egraph_xla.jit` against `jax.jit` on programs with structure: `python -m experiments.structure [NAME ...]`."""

import sys
from statistics import geometric_mean

import egraph_xla
from experiments.programs.structure import CASES


def main(names: list[str]) -> None:
    speedups = []
    for name in names or CASES:
        function, args = CASES[name]()
        timed = egraph_xla.bench(function, *args, seconds=0.6, float64=False)
        changes = timed.report.changes if timed.report else []
        rules = sorted({change.rules[0] for change in changes if change.verdict != "plain"})
        speedups.append(timed.speedup if timed.status == "ok" and timed.speedup else 1.0)
        print(f"{name:32} {timed.status} {speedups[-1]:6.2f}x  {' '.join(rules)}", flush=True)
    print(f"geometric mean {geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
