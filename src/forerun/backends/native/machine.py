"""What this process may use of the machine."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from forerun import _kernels
from forerun.backends.native import store

_ROOT = Path("/")


def default_threads(root: Path = _ROOT) -> int:
    """One thread for each physical performance core that affinity and the CPU quota allow."""
    if hasattr(os, "sched_getaffinity"):
        cores = _linux_cores(os.sched_getaffinity(0), root)
    else:
        cores = _apple_cores() or psutil.cpu_count(logical=False) or 1
    for group in _cgroups("cpu", root):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[1] > 0:  # an unlimited quota is "max" or -1
            cores = min(cores, quota[0] // quota[1])
    return max(1, cores)


def available_memory(root: Path = _ROOT) -> int:
    """Bytes that can be allocated without swapping or passing a cgroup's limit."""
    available: int = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and used:
            words = _read(group / "memory.stat").split()
            stat = dict(zip(words[::2], words[1::2], strict=False))
            reclaimable = sum(  # cached files count as used, but make way
                int(stat.get(f"total_{kind}", stat.get(kind, 0)))
                for kind in ("inactive_file", "active_file")
            )
            available = min(available, limit[0] - used[0] + reclaimable)
    return max(0, available - store.mapped_bytes())


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that plain reading reaches, over far more memory than any cache holds."""
    return _kernels.memory_bandwidth(min(2**31, available_memory() // 2), threads)


def _linux_cores(allowed: set[int], root: Path) -> int:
    cpus = root / "sys/devices/system/cpu"
    allowed = allowed & _cpu_list(_read(root / "sys/devices/cpu_core/cpus")) or allowed
    capacity = {cpu: sum(_numbers(cpus / f"cpu{cpu}/cpu_capacity")) for cpu in allowed}
    fast = [cpu for cpu in allowed if capacity[cpu] >= 0.7 * max(capacity.values())]
    return len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def _apple_cores() -> int:
    if sys.platform != "darwin":
        return 0
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    return int(subprocess.run(command, capture_output=True, text=True).stdout.strip() or 0)


def _cpu_list(text: str) -> set[int]:
    spans = [part.split("-") for part in text.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in version 1 or 2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
