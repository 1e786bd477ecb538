"""The long run: `python -m tests.transforms --programs 1000`."""

import argparse
import sys
import traceback
from collections import Counter

import jax

from tests.transforms.programs import check_random_program

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--programs", type=int, default=200)
parser.add_argument("--first-seed", type=int, default=0)
parser.add_argument("--target", choices=("cpu", "gpu"), default="cpu", help="whose transforms to force")
arguments = parser.parse_args()

made, faults = Counter(), 0
for seed in range(arguments.first_seed, arguments.first_seed + arguments.programs):
    try:
        made.update(check_random_program(seed, arguments.target))
    except Exception:
        faults += 1
        print(f"seed {seed}: {traceback.format_exc(-2)}", flush=True)
    jax.clear_caches()
print(f"{faults} faults; made: {dict(made)}")
sys.exit(faults > 0)
