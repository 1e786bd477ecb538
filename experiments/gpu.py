"""Everything that needs a GPU, in under ten minutes: calibration, the workloads with the new costs, and the tests."""

import os
import subprocess
import sys
import time

from experiments import calibrate, speedup
from experiments.common import make_parser, save

_CALIBRATION_SECONDS = 120


def main() -> int:
    options = make_parser(__doc__).parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    samples = calibrate.measure("gpu", range(1), time.monotonic() + _CALIBRATION_SECONDS)
    if not samples:
        return 1
    save(options.output, "samples-gpu", samples)
    costs = options.output / "costs-gpu.json"
    calibrate.write_constants(costs, "gpu", samples)
    results = {}
    for name in options.only:
        results[name] = {"egraph_xla": speedup.measure(name, "egraph_xla", "gpu", costs)}
        save(options.output, "speedup-gpu", results)
    print(speedup.table(results))
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n", "3", "tests/test_gpu.py"], check=False
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
