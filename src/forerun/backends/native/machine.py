"""What this process may use of the machine."""

import ctypes
import os
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from forerun import _kernels
from forerun.checkpoint import store
from forerun.errors import ForerunError

_KERNELS = "FORERUN_KERNELS"
_ROOT = Path("/")
_M_ARENA_MAX = -8  # from glibc's malloc.h


def choose_kernels() -> None:
    """Those that the environment names, if any, in place of the fastest."""
    if name := os.environ.get(_KERNELS):
        if name not in (known := _kernels.instruction_sets()):
            raise ForerunError(
                f"{_KERNELS} is {name!r:.40}, but this processor runs {', '.join(known)}. Set it "
                "to one of those, or unset it."
            )
        _kernels.use_instruction_set(name)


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
    """Bytes that can be allocated without swapping, or passing a cgroup's or a process's limit."""
    resident = min([_system_memory(), *_cgroup_memory(root)]) - store.mapped_bytes()
    return max(0, min([resident, *_address_space()]))


def spare_address_space() -> None:
    """Under `ulimit -v`, keep glibc from reserving 64 MiB of it for each thread's own heap."""
    if (
        sys.platform == "linux"
        and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    ):
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Give the system what glibc's heap holds unused. Parsing a tokenizer leaves much of that."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def memory_bandwidth(threads: int) -> float:
    """Bytes a second that plain reading reaches, over far more memory than any cache holds."""
    return _kernels.memory_bandwidth(min(2**31, available_memory() // 2), threads)


def _system_memory() -> int:
    memory = psutil.virtual_memory()
    # On macOS psutil counts only free and inactive pages. The kernel's own percentage counts all
    # that is neither wired nor compressed, since it makes room by compressing (XNU, vm_page.h).
    percent = int(_sysctl("kern.memorystatus_level").get("kern.memorystatus_level", 0))
    return max(memory.available, memory.total * percent // 100)


def _cgroup_memory(root: Path) -> Iterator[int]:
    """The room under each limit. Past memory.high a process is not killed, but throttled."""
    for group in _cgroups("memory", root):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [limit for name in names for limit in _numbers(group / name)]
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limits and used:
            words = _read(group / "memory.stat").split()
            stat = dict(zip(words[::2], words[1::2], strict=False))
            reclaimable = sum(  # cached files count as used, but make way
                int(stat.get(f"total_{kind}", stat.get(kind, 0)))
                for kind in ("inactive_file", "active_file")
            )
            yield min(limits) - used[0] + reclaimable


def _address_space() -> Iterator[int]:
    """The room under `ulimit -v` and `ulimit -d`, which count mappings, resident or not."""
    for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - getattr(psutil.Process().memory_info(), field, 0)  # macOS has no `data`


def _linux_cores(allowed: set[int], root: Path) -> int:
    cpus = root / "sys/devices/system/cpu"
    allowed = allowed & _cpu_list(_read(root / "sys/devices/cpu_core/cpus")) or allowed
    capacity = {cpu: sum(_numbers(cpus / f"cpu{cpu}/cpu_capacity")) for cpu in allowed}
    fast = [cpu for cpu in allowed if capacity[cpu] >= 0.7 * max(capacity.values())]
    return len({_read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in fast})


def _apple_cores() -> int:
    """All but the efficiency cores. An M5 Pro has none: its levels are Super and Performance."""
    hardware = _sysctl("hw")
    return sum(
        int(hardware.get(f"hw.perflevel{level}.physicalcpu", 0))
        for level in range(int(hardware.get("hw.nperflevels", 0)))
        if level == 0 or hardware.get(f"hw.perflevel{level}.name", "Efficiency") != "Efficiency"
    )


def _sysctl(name: str) -> dict[str, str]:
    """The values of macOS at or under this name. Other systems have none."""
    if sys.platform != "darwin":
        return {}
    lines = subprocess.run(["/usr/sbin/sysctl", name], capture_output=True, text=True).stdout
    return dict(re.findall(r"^([\w.]+): (.+)$", lines, re.MULTILINE))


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
