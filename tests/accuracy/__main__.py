"""The run at full size: `python -m tests.accuracy`."""

import argparse
import sys

from egraph_xla.language import library
from tests.accuracy.judge import FULL, QUICK, judge
from tests.accuracy.programs import PROGRAMS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(PROGRAMS), metavar="PROGRAM")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--quick", action="store_true", help="use the sizes of the test suite")
parser.add_argument("--kernels", action="store_true", help="run every op that can in a kernel of our own")
arguments = parser.parse_args()

verdicts = []
for name in arguments.names:
    verdicts.append(found := judge(name, QUICK if arguments.quick else FULL, arguments.seed, arguments.kernels))
    print(*found.faults, f"{name}: at most {found.worst_ratio:.1f} times the error of jax.jit", sep="\n", flush=True)
faults, reached = sum(len(own.faults) for own in verdicts), set().union(*(own.rules for own in verdicts))
missed = [r.name for r in library.select("standard") if r.tier == "standard" and r.name not in reached]
print(f"{sum(own.comparisons for own in verdicts)} comparisons, {len(reached)} rules, {faults} faults")
if not arguments.kernels:
    print(f"rules of the standard tier that no program reached: {', '.join(missed) or 'none'}")
sys.exit(bool(faults))
