"""A container's limits, from cgroup files as Linux writes them."""

import os

import pytest

from egraph_xla.system import machine

MIB = 1 << 20
VERSION_2 = {
    "self": "0::/job/step\n",
    "job/memory.max": 100 * MIB,
    "job/memory.current": 70 * MIB,
    "job/memory.stat": f"anon 5\nactive_file 7\ninactive_file {10 * MIB}\n",
    "job/cpu.max": "250000 100000",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
}
# Docker shows a container its own group as the root.
VERSION_1 = {
    "self": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/\n",
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 70 * MIB,
    "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MIB}\n",
    "cpu,cpuacct/cpu.cfs_quota_us": 250000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
}
UNLIMITED = VERSION_1 | {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu,cpuacct/cpu.cfs_quota_us": -1}


@pytest.mark.parametrize(
    ("files", "is_limited"), [(VERSION_2, True), (VERSION_1, True), (UNLIMITED, False), ({}, False)]
)
def test_the_tightest_limit_holds(files, is_limited, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.cores() == (3 if is_limited else 64)
    assert machine.available_memory() == 40 * MIB if is_limited else 100 * MIB < machine.available_memory() < 2**50
