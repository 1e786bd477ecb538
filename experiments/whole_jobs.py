"""Scripts from start to end by the wall clock, under `python` and under `egraph-xla run`."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments import jobs
from experiments.common import Record


def measure(script: str, longer: int, runs: int) -> Record:
    """The seconds of each pair of runs. The first has empty caches; plain JAX gets its own persistent one."""

    def seconds(*words: str, **variables: str) -> float:
        started = time.perf_counter()
        environment = os.environ | variables | {"LONGER": str(longer)}
        subprocess.run([sys.executable, *words, script], env=environment, capture_output=True, check=True)
        return time.perf_counter() - started

    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        of_jax = {"JAX_COMPILATION_CACHE_DIR": theirs, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.2"}
        pairs = [
            [seconds(**of_jax), seconds("-m", "egraph_xla", "run", EGRAPH_XLA_CACHE_DIR=ours)] for _ in range(runs)
        ]
    return {"seconds": pairs}


def script_of(name: str) -> str:
    return str(Path(jobs.__file__).with_name(f"{name}.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", default=list(map(script_of, jobs.NAMES)))
    parser.add_argument("--longer", type=int, default=1, help="the variable LONGER, which multiplies a job's steps")
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    for script in options.scripts:
        pairs = measure(script, options.longer, options.runs)["seconds"]
        texts = (f"{plain:.1f} s to {ours:.1f} s, {plain / ours:.2f}x" for plain, ours in pairs)
        print(Path(script).stem, "; ".join(texts), flush=True)


if __name__ == "__main__":
    main()
