"""Fits the cost model's constants to this machine: python -m experiments.calibrate costs.json

Each kernel is timed as written and as optimized, since those are the forms that the model must tell apart.
Pass the file as `costs=` or `--costs`.
"""

import argparse
import json
import math
import random
from importlib import resources
from pathlib import Path

import jax
import numpy as np
from scipy.optimize import least_squares
from tqdm import tqdm

from experiments.kernels import Kernels
from experiments.sampling import Sample, TuningTask, take_samples
from experiments.workloads import PLATFORMS

SIZES = {"cpu": 1 << 20, "gpu": 1 << 25}
# What a call costs whatever it computes, what it adds once it is handed to other threads, and what each result adds.
_OVERHEADS = {"call": 10_000.0, "handoff": 50_000.0, "result": 2000.0}


def measure(target: str, seeds: range, deadline: float = math.inf) -> list[Sample]:
    kernels = [kernel for seed in seeds for kernel in Kernels(seed, SIZES[target])]
    random.Random(seeds.start).shuffle(kernels)  # so that a deadline cuts all families alike
    subjects = (
        TuningTask(name, jax.jit(function).trace(*arguments).lower(lowering_platforms=(PLATFORMS[target],)))
        for name, (function, arguments) in tqdm(kernels, disable=None)
    )
    return list(take_samples(subjects, target, deadline))


def fit(samples: list[Sample], prior: dict[str, float]) -> tuple[dict[str, float], np.ndarray]:
    """Least squares on the logarithm of time. A kind that the samples hardly show stays near its prior."""
    start = prior | _OVERHEADS
    works = [
        sample["work"] | {"call": 1, "handoff": sum(sample["work"].values()) > 1e5, "result": sample.get("results", 1)}
        for sample in samples
    ]
    counts = np.array([[work.get(kind, 0) for kind in start] for work in works])
    measured = np.log([1e9 * sample["seconds"] for sample in samples])
    centre = np.log(np.maximum(list(start.values()), 1e-9))

    def misses(logarithms: np.ndarray) -> np.ndarray:
        found: np.ndarray = np.log(counts @ np.exp(logarithms)) - measured
        return found

    solution = least_squares(
        lambda x: np.concatenate([misses(x), 0.5 * (x - centre)]), centre, loss="soft_l1", f_scale=0.5
    ).x
    return {kind: float(f"{value:.3g}") for kind, value in zip(prior, np.exp(solution), strict=False)}, misses(solution)


def write_constants(path: Path, target: str, samples: list[Sample]) -> None:
    prior = json.loads(resources.files("egraph_xla.costs").joinpath(f"{target}.json").read_text())["nanoseconds"]
    constants, misses = fit(samples, prior)
    typical = round(float(np.exp(np.median(abs(misses)))), 2)
    about = {
        "device": samples[0]["device"],
        "jax": samples[0]["jax"],
        "samples": len(samples),
        "median_error_factor": typical,
    }
    path.write_text(json.dumps({"format": 1, **about, "nanoseconds": constants}, indent=1) + "\n")
    print(f"wrote {path}; half of the {len(samples)} predictions are within {typical}x. The worst:")
    for at in np.argsort(-abs(misses))[:10]:
        print(f"  {samples[at]['name']}: predicted {np.exp(misses[at]):.2f} of {1e6 * samples[at]['seconds']:.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", choices=list(SIZES), default="cpu")
    parser.add_argument("--seeds", type=int, default=2, help="how many sizes of each kernel to time")
    parser.add_argument("--samples", type=Path, help="keep the timings here, and add to those already there")
    options = parser.parse_args()
    earlier = json.loads(options.samples.read_text()) if options.samples and options.samples.exists() else []
    samples = earlier + measure(options.target, range(len(earlier), len(earlier) + options.seeds))
    if options.samples:
        options.samples.write_text(json.dumps(samples))
    write_constants(options.output, options.target, samples)


if __name__ == "__main__":
    main()
