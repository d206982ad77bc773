"""Limits on memory and kinds of cores, on faked systems."""

import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from forerun.backends.native import machine

GB = 10**9


@pytest.fixture(autouse=True)
def sixteen_gb_with_two_free(monkeypatch):
    memory = SimpleNamespace(total=16 * GB, available=2 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine.store, "mapped_bytes", lambda: 30)


def fake_macos(monkeypatch, values):
    def sysctl(command, **_):
        *flags, asked = command[1:]
        lines = (
            f"{value}\n" if "-n" in flags else f"{name}: {value}\n"
            for name, value in values.items()
            if f"{name}.".startswith(f"{asked}.")
        )
        return SimpleNamespace(stdout="".join(lines))

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(subprocess, "run", sysctl)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 3)


@pytest.mark.parametrize(
    ("high", "highest", "room"), [(700, "max", 70), (700, 1000, 70), ("max", 900, 270), (1, 900, 0)]
)
def test_memory_high_of_a_parent_group_is_a_limit(tmp_path, high, highest, room):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/slice/job\n")
    (group := tmp_path / "sys/fs/cgroup/slice").mkdir(parents=True)
    for name, value in {"high": high, "max": highest, "current": 600}.items():
        (group / f"memory.{name}").write_text(f"{value}\n")
    assert machine.available_memory(tmp_path) == room


@pytest.mark.parametrize(("kind", "room"), [(resource.RLIMIT_AS, 400), (resource.RLIMIT_DATA, 900)])
def test_a_limit_on_mappings_counts_packed_weights_once(tmp_path, monkeypatch, kind, room):
    none = resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda k: (1000 if k == kind else none, none))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(vms=600, data=100))
    assert machine.available_memory(tmp_path) == room


@pytest.mark.parametrize(("values", "room"), [({"kern.memorystatus_level": 50}, 8), ({}, 2)])
def test_macos_has_what_its_kernel_calls_available(tmp_path, monkeypatch, values, room):
    fake_macos(monkeypatch, values)
    assert machine.available_memory(tmp_path) == room * GB - 30


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ([("Super", 6), ("Performance", 12)], 18),
        ([("Super", 4), ("Efficiency", 6)], 4),
        ([("Performance", 8), ("Efficiency", 2)], 8),
        ([(None, 4), (None, 2)], 4),
        ([], 3),
    ],
    ids=["M5 Max", "M5", "M1 Max", "levels without names", "no levels"],
)
def test_apple_threads_leave_out_only_efficiency_cores(tmp_path, monkeypatch, levels, threads):
    values = {"hw.nperflevels": len(levels)} if levels else {}
    for level, (name, cores) in enumerate(levels):
        values[f"hw.perflevel{level}.physicalcpu"] = cores
        values |= {f"hw.perflevel{level}.name": name} if name else {}
    fake_macos(monkeypatch, values)
    assert machine.default_threads(tmp_path) == threads
