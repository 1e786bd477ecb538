"""XLA's real compiler for an H100, on a machine with no card. It needs `jax[cuda13]`, and does no autotuning."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from jax.experimental import topologies

from egraph_xla.mlir import xla

# NVIDIA's figures for the H100 SXM, in the fields of XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"  dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84825604096  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0"  cub_version: "3.1.2"
}
"""
_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?)\s([a-z][\w-]*)\((.*?)\)(,.*|$)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)]")
_LAUNCHING = ("fusion", "custom-call", "sort", "copy", "fft", "triangular-solve", "cholesky")
_UNKNOWN_TRIPS = 10


class Footprint(NamedTuple):
    """Of one call. A loop's body counts once for each trip, and a conditional as its cheapest branch."""

    kernels: int
    bytes: int  # each kernel's operands and results, whole
    library_calls: dict[str, int]
    temporary_bytes: int
    compile_seconds: float


@cache
def _device() -> Any:
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1").devices[0]


def footprint(module: str) -> Footprint:
    device, started = _device(), time.perf_counter()
    compiled = xla.compile_without_loading(module, device)
    seconds, counts = time.perf_counter() - started, count_work(compiled.hlo_modules()[0].to_string())
    kernels, moved = counts.pop("kernels", 0), counts.pop("bytes", 0)
    return Footprint(kernels, moved, dict(counts), compiled.get_compiled_memory_stats().temp_size_in_bytes, seconds)


def count_work(hlo: str) -> Counter[str]:
    """The "kernels", the "bytes" and the calls of each library routine, in a compiled module."""
    totals, sizes, total = dict[str, Counter[str]](), dict[str, int](), Counter[str]()
    for line in hlo.splitlines():  # a computation comes before its callers
        if header := _HEADER.match(line):
            total = totals["ENTRY" if header[1] else header[2]] = Counter()
        elif found := _INSTRUCTION.match(line):
            name, shape, opcode, operands, rest = found.groups()
            sizes[name] = sum(_bytes_of_arrays(shape))
            callees = [totals[own] for own in re.findall(r"%([\w.-]+)", rest) if own in totals]
            if opcode in _LAUNCHING:
                read = sum(sizes.get(own, 0) for own in re.findall(r"%([\w.-]+)", operands))
                total.update(kernels=1, bytes=read + sizes[name])
                total.update(re.findall(r'custom_call_target="([^"]*)"', rest))
                total.update(re.findall(r'"kind":"(__(?:triton|cudnn)[\w$]*)"', rest))
            elif opcode == "conditional":
                total.update(min(callees, key=lambda own: own["kernels"]))
            elif opcode in ("while", "call"):
                known = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                trips = 1 if opcode == "call" else int(known[1]) if known else _UNKNOWN_TRIPS
                total.update({kind: trips * count for kind, count in sum(callees, Counter()).items()})
    return totals["ENTRY"]


def _bytes_of_arrays(shape: str) -> Iterator[int]:
    for bits, sizes in _ARRAY.findall(shape):
        size = max(1, int(bits or 8) // 8)
        for length in filter(None, sizes.split(",")):
            size *= int(length)
        yield size
