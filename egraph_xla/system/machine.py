"""The memory and the cores that this process may use: the host's, or less where a container or a scheduler says so."""

import functools
import math
import os
import platform
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For versions 2 and 1 of cgroups: the limit, the usage, and the part of that which is only cached files.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def available_memory() -> float:
    """The bytes that can still be taken."""
    rooms = [float(psutil.virtual_memory().available)]
    for group in _groups("memory"):
        for limit, usage, cached in _MEMORY_FILES:
            if limits := _numbers(group / limit):
                reclaimable = sum(_numbers(group / "memory.stat", rf"(?m)^{cached} (\d+)"))
                rooms.append(limits[0] - sum(_numbers(group / usage)) + reclaimable)
    return max(0.0, min(rooms))


@functools.cache
def processor() -> str:
    return next(iter(re.findall(r"model name\s*: (.*)", _text(Path("/proc/cpuinfo")))), platform.machine())


def cores() -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        share = [n for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for n in _numbers(group / name)]
        if len(share) == 2:  # without a quota, there is only a period
            counts.append(math.ceil(share[0] / share[1]))
    return min(counts)


def xla_flags() -> str:
    """For a child. The user's dumps should show the user's programs alone."""
    return re.sub(r"--xla_dump\S*", "", os.environ.get("XLA_FLAGS", ""))


def age() -> float:
    """The seconds since this process started."""
    return float(time.time() - psutil.Process().create_time())


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, whose limits hold too."""
    for line in _text(_MEMBERSHIPS).splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(place.lstrip("/"))
            yield from (_CGROUPS / controllers / group for group in (own, *own.parents))


def _numbers(path: Path, pattern: str = r"(?<!\S)\d+") -> list[int]:
    return [int(found) for found in re.findall(pattern, _text(path))]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
