"""The command's time and memory as programs grow: in layers, in depth, and in constants."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from egraph_xla.mlir.program import bytecode_of
from experiments import workloads
from experiments.common import Record, save


def layers(count: int) -> str:
    def loss(weights: Any, x: Any) -> Any:
        return (workloads.transformer(weights, x) ** 3).mean()

    arguments = workloads.transformer_weights(count, 64), workloads.normal(4, 64, 64)
    return str(jax.jit(jax.grad(loss)).lower(*arguments).as_text())


def deep_chain(count: int) -> str:
    steps = (f"%v{n + 1} = stablehlo.{('tanh', 'negate', 'negate')[n % 3]} %v{n} : tensor<8xf32>" for n in range(count))
    lines = ["func.func @main(%v0: tensor<8xf32>) -> tensor<8xf32> {", *steps, f"return %v{count} : tensor<8xf32> }}"]
    return "\n".join(lines)


def constants(count: int, as_text: bool) -> str | bytes:
    """1 GiB in `count` parts. As text it takes twice that."""
    tables = [np.arange((1 << 28) // count, dtype=np.int32) + at for at in range(count)]
    lowered = jax.jit(lambda x: sum(x * table for table in tables) * 1).lower(np.int32(1))
    return str(lowered.as_text()) if as_text else bytecode_of(lowered.compiler_ir())


def huge_splat(side: int) -> str:
    return str(jax.jit(lambda x: x + (jax.numpy.ones((side, side)) * 2)[0, :8]).lower(np.ones(8, np.float32)).as_text())


def memory_in_use(command: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (command, *command.children()):
            total += process.memory_info().rss
    return total


def _run(source: Path, target: str, folder: Path) -> Record:
    """From the start of `egraph-xla optimize` to its end, with its workers. It writes the format that it read."""
    line = ["optimize", source, "-o", folder / f"out{source.suffix}", "--report", folder / "report", "--target", target]
    started, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-m", "egraph_xla", *line], stderr=subprocess.PIPE, text=True) as command:
        while command.poll() is None:
            peak = max(peak, memory_in_use(command))
            time.sleep(0.05)
        if command.returncode:
            return {"status": "failed", "detail": command.stderr.read()}
    report = json.loads((folder / "report").read_text())
    return {
        "ops": report["ops_before"],
        "seconds": round(time.perf_counter() - started, 1),
        "GB": round(peak / 1e9, 2),
        "predicted saving in ms": round(
            1e3 * (report["predicted_seconds_before"] - report["predicted_seconds_after"]), 2
        ),
        "stopped": report["fallback"] or report["stop_reason"],
    }


PROGRAMS: dict[str, Callable[[], str | bytes]] = {
    "4-layers": partial(layers, 4),
    "40-layers": partial(layers, 40),
    "4-TB-splat": partial(huge_splat, 1 << 20),
    "deep-chain": partial(deep_chain, 100_000),
    "constants-as-bytecode": partial(constants, 64, as_text=False),
    "constants-as-text": partial(constants, 64, as_text=True),
    "one-constant-as-bytecode": partial(constants, 1, as_text=False),
    "one-constant-as-text": partial(constants, 1, as_text=True),
}


def written(program: str | bytes, folder: Path) -> Path:
    path = folder / ("in.mlir" if isinstance(program, str) else "in.mlirbc")
    path.write_bytes(program.encode() if isinstance(program, str) else program)
    return path


def measure(name: str, target: str = "cpu") -> Record:
    """Of one of PROGRAMS, or of a file."""
    with tempfile.TemporaryDirectory() as folder:
        return _run(written(PROGRAMS[name](), Path(folder)) if name in PROGRAMS else Path(name), target, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=f"files, or any of {', '.join(PROGRAMS)}")
    parser.add_argument("--target", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    arguments, results = parser.parse_args(), {}
    for name in arguments.programs:
        results[name] = measure(name, arguments.target)
        print(name, results[name], flush=True)
    save(arguments.output, "scaling", results)


if __name__ == "__main__":
    main()
