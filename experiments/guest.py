"""What a first call does to the job around it: python -m experiments.guest [weights] [interrupts] [idling]"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from egraph_xla.system import cache

_JOB = """
import signal, sys, time
import jax, jax.numpy as jnp, numpy as np, egraph_xla
signal.signal(signal.SIGINT, signal.default_int_handler)
jit, layers, width = {jit}, {layers}, {width}
weights = [np.random.default_rng(at).standard_normal((width, width), "f4") for at in range(layers)]
for own in weights:
    own /= width**0.5

def model(x, a, v):
    for own in weights:
        x = jnp.tanh(x @ own)
    return x, a @ a @ v

arguments = jax.block_until_ready((jnp.ones((32, width)), jnp.ones((1024, 1024)), jnp.ones(1024)))
print(flush=True)
jax.block_until_ready((jitted := jit(model))(*arguments))
reports = getattr(jitted, "reports", ())
print(*(own.fallback or f"raced at {{own.tuning['speedup']}}" for own in reports), flush=True)
time.sleep({lingering})
"""


@contextlib.contextmanager
def job(jit: str, layers: int = 2, width: int = 512, lingering: float = 0) -> Iterator[psutil.Popen]:
    """One that is about to make its first call, with an empty cache. It prints a line when that returns."""
    script = _JOB.format(jit=jit, layers=layers, width=width, lingering=lingering)
    with (
        tempfile.TemporaryDirectory() as os.environ["EGRAPH_XLA_CACHE_DIR"],
        psutil.Popen(
            [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
        ) as process,
    ):
        process.stdout.readline()
        os.set_blocking(process.stdout.fileno(), False)
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.Error):
                process.kill()


def first_call(process: psutil.Popen) -> tuple[float, float, float, str]:
    """Its seconds, the peak GB of the job's own process and of that with its children, and what it printed."""
    started, own, together = time.monotonic(), 0, 0
    while not (line := process.stdout.readline()):
        with contextlib.suppress(psutil.Error):
            sizes = [each.memory_full_info().pss for each in (process, *process.children())]
            own, together = max(own, sizes[0]), max(together, sum(sizes))
        time.sleep(0.05)
    return time.monotonic() - started, own / 1e9, together / 1e9, line.decode().strip()


def weights() -> None:
    for layers, width in ((8, 2560), (1, 7241)):
        print(f"200 MiB in {layers} closed-over arrays")
        for jit in ("jax.jit", "egraph_xla.jit") * 2:
            with job(jit, layers, width, lingering=9) as process:
                print("  {:15}{:5.1f} s, {:.2f} GB, {:.2f} GB with its children  {}".format(jit, *first_call(process)))


def interrupts(count: int = 50) -> None:
    with job("egraph_xla.jit", lingering=9) as process:
        length = first_call(process)[0]
    waits, draw = [], random.Random(0)
    faults = {"went on": 0, "left a child": 0, "damaged an entry": 0}
    for _ in range(count):
        with job("egraph_xla.jit", lingering=9) as process:
            time.sleep(draw.uniform(0, length))
            children, sent = process.children(), time.monotonic()
            os.killpg(process.pid, signal.SIGINT)
            faults["went on"] += process.wait() != -signal.SIGINT
            waits.append(time.monotonic() - sent)
            faults["left a child"] += any(map(is_running, psutil.wait_procs(children, 0.5)[1]))
            faults["damaged an entry"] += any(map(is_damaged, cache.folder().glob("*")))
    print(f"{count} Ctrl-Cs within a first call of {length:.1f} s: the slowest took {max(waits):.2f} s; {faults}")


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def is_damaged(entry: Path) -> bool:
    return cache.get(entry.stem) is None


def idling() -> None:
    with job("egraph_xla.jit", lingering=90) as process:
        first_call(process)
        ended, count = time.monotonic(), len(process.children())
        while process.children() and time.monotonic() < ended + 60:
            time.sleep(0.5)
        print(f"{len(process.children())} of {count} children are left {time.monotonic() - ended:.0f} s after the call")


def main() -> None:
    trials = {trial.__name__: trial for trial in (weights, interrupts, idling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(trials), metavar="|".join(trials))
    for name in parser.parse_args().trials:
        trials[name]()


if __name__ == "__main__":
    main()
