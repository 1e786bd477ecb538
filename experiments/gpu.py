"""All that needs a GPU, the most valuable first: its tests, the whole programs in FOLDER, then calibration.

Each result is written at once. A run ends within about ten minutes, and the next goes on from there.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from egraph_xla.options import TARGETS
from egraph_xla.tuning.device import describe
from experiments import calibrate, calls, whole_programs
from experiments.common import in_a_new_process, save, saved

_SETS = ("everyday", "models")
_LONGEST_STEP_SECONDS = 180  # none starts with less left
_CALIBRATION_SECONDS = 120


def _tests() -> dict[str, Any]:
    line = [sys.executable, "-m", "pytest", "-q", "-n", "4", "--tb=short", "tests/test_gpu.py"]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    return {"status": "failed" if done.returncode else "ok", "detail": done.stdout}


def _calibration(target: str, output: Path) -> dict[str, Any]:
    samples = calibrate.measure(target, range(1), time.monotonic() + _CALIBRATION_SECONDS)
    if samples:
        calibrate.write_constants(output / f"costs-{target}.json", target, samples)
    return {"status": "ok" if samples else "failed", "samples": samples}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", choices=TARGETS, default="gpu", help="cpu rehearses the run")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ |= {"JAX_PLATFORMS": "cpu"} if options.target == "cpu" else {}
    target, output, deadline = options.target, options.output, time.monotonic() + options.seconds
    paths = [path for name in _SETS for path in sorted((options.folder / name).glob("*.mlir"))]
    if not paths:
        parser.error(f"{options.folder} has no programs: run experiments.programs.trace --target {target} first")
    stored = output / f"{target}-run.json"
    results: dict[str, Any] = saved(output, stored.stem) or {"device": describe(target)}
    if results["device"] != describe(target):
        parser.error(f"{stored} was timed on {results['device']}; name another --output")
    steps: dict[str, Callable[[], dict[str, Any]]] = {"tests": _tests}
    for path in paths:
        steps[path.stem] = partial(in_a_new_process, calls.of_a_file, str(path), "default")
    steps["calibration"] = partial(_calibration, target, output)
    left = [name for name in steps if name not in results]
    while left:
        name = left.pop(0)
        results[name] = steps[name]()
        save(output, stored.stem, results)
        print(name, results[name]["status"], file=sys.stderr)
        if time.monotonic() + _LONGEST_STEP_SECONDS > deadline:
            break
    for set_name in _SETS:
        names = [path.stem for path in paths if path.parent.name == set_name and path.stem in results]
        if timed := {name: {"default": results[name]} for name in names}:
            print(f"\n{set_name}, on {results['device']}\n\n{whole_programs.table(timed, ['default'])}")
    print(f"\n{len(left)} steps are left; run it again." if left else f"\nAll is in {stored}.")
    return int(any(results[name]["status"] != "ok" for name in steps if name in results))


if __name__ == "__main__":
    sys.exit(main())
