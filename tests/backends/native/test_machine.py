import os

import pytest

import forerun
from forerun.backends.native import machine
from tests.tiny import edit_json, make_checkpoint

CPUS = "sys/devices/system/cpu"
GB = 10**9


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (
            {
                f"{CPUS}/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}"
                for i in range(8)
            },
            4,
        ),
        ({"sys/devices/cpu_core/cpus": "0-2,5"}, 4),
        ({"sys/devices/cpu_core/cpus": "16-19"}, 8),
        ({f"{CPUS}/cpu{i}/cpu_capacity": 1024 if i < 2 else 400 for i in range(8)}, 2),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "350000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        *(
            (
                {
                    "proc/self/cgroup": "3:cpu,cpuacct:/docker/abc",
                    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
                },
                threads,
            )
            for quota, threads in ((200000, 2), (-1, 8))
        ),
    ],
)
def test_threads_fit_cores_and_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert machine.default_threads(system(tmp_path, files)) == threads


def test_threads_fit_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    assert machine.default_threads() == 1


def test_memory_fits_the_cgroup_counting_cached_files_as_free(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.store, "mapped_bytes", lambda: 30)
    files = {
        "proc/self/cgroup": "0::/job",
        "sys/fs/cgroup/job/memory.max": 1000,
        "sys/fs/cgroup/job/memory.current": 900,
        "sys/fs/cgroup/job/memory.stat": "anon 600\ninactive_file 200\nactive_file 50",
    }
    assert machine.available_memory(system(tmp_path, files)) == 320


@pytest.mark.parametrize(
    ("free", "remedy"), [(9, "Use --dtype q8"), (5, "Use --dtype q4"), (1, "Even")]
)
def test_a_model_too_large_is_refused_before_its_weights_are_read(
    tmp_path, monkeypatch, free, remedy
):
    folder = make_checkpoint(tmp_path, dtype="bf16")
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", hidden_size=1024, intermediate_size=2**20)
    monkeypatch.setattr(machine, "available_memory", lambda: free * GB)
    with pytest.raises(forerun.ForerunError, match=rf"13\.0 GB.*{free}\.0 GB.*{remedy}"):
        forerun.load(folder)
