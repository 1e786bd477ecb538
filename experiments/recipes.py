"""Runs each block of docs/recipes.md in processes of its own, with and without the optimizer in turn."""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_PAGE = Path(__file__).parent.parent / "docs/recipes.md"
_TOLERANCE = 1e-3
# A recipe has called `run` once, so a second call holds no first compilation.
_TIMED = """
import json, time
started = time.perf_counter()
result = float(run())
print(json.dumps([result, time.perf_counter() - started]))
"""


class Run(NamedTuple):
    result: float
    seconds: float


def recipes() -> dict[str, str]:
    return dict(re.findall(r"^## (\w+).*?```python\n(.*?)```", _PAGE.read_text(), re.S | re.M))


def run_recipe(code: str, optimized: bool) -> Run:
    """A fallback is an error."""
    line = [sys.executable, "-W", "error:egraph_xla:RuntimeWarning", "-c", code + _TIMED]
    environment = os.environ | {"EGRAPH_XLA_DISABLE": str(int(not optimized))}
    printed = subprocess.run(line, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return Run(*json.loads(printed.splitlines()[-1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(recipes()), default=list(recipes()))
    parser.add_argument("--rounds", type=int, default=3)
    options, failures = parser.parse_args(), 0
    for name in options.only:
        try:
            pairs = [[run_recipe(recipes()[name], own) for own in (False, True)] for _ in range(options.rounds)]
        except subprocess.CalledProcessError:
            print(f"{name}: failed")
            failures += 1
            continue
        speedup = statistics.median(plain.seconds / ours.seconds for plain, ours in pairs)
        failures += not all(math.isclose(plain.result, ours.result, rel_tol=_TOLERANCE) for plain, ours in pairs)
        print(f"{name}: {speedup:.2f}x; result {pairs[0][1].result:.7g}, and {pairs[0][0].result:.7g} without")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
