"""Cores and memory under made-up cgroup files, on a host of 64 cores and 512 GiB."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from fedcmi_flwr.clients.devices import within_cores
from fedcmi_flwr.helpers import machine

GIB = 2**30
V2 = ["/ {}/v2 rw shared:9 - cgroup2 cgroup2 rw"]
V1 = [
    "{root} {}/cpu ro - cgroup cgroup rw,cpu,cpuacct",
    "{root} {}/memory ro - cgroup cgroup rw,memory",
]


@pytest.fixture
def limit(monkeypatch):
    monkeypatch.setattr(machine, "PROCESS", Path.cwd())
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB))

    def write(groups, mounts, files, root="/"):
        lines = [f"30 20 0:30 {own.format(Path.cwd(), root=root)}" for own in mounts]
        lines.append("20 1 8:1 / / rw - ext4 /dev/sda rw")
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")
        return machine.usable_cores(), machine.usable_memory() / GIB

    return write


@pytest.mark.parametrize(("quota", "cores"), [(200, 2), (250, 2), (50, 1), (9000, 64), ("max", 64)])
def test_a_pod(limit, quota, cores):
    files = {"v2/cpu.max": f"{quota} 100", "v2/memory.max": 4 * GIB, "v2/memory.high": "max"}
    assert limit("0::/", V2, files) == (cores, 4)


def test_a_batch_job_is_bound_by_its_parents_and_not_its_neighbours(limit):
    files = {"v2/job/cpu.max": "300 100", "v2/job/step/cpu.max": "max 100"}
    files |= {"v2/job/memory.max": 8 * GIB, "v2/job/step/memory.high": 6 * GIB}
    assert limit("0::/job/step", V2, files | {"v2/other/memory.max": GIB}) == (3, 6)


@pytest.mark.parametrize(("root", "folder"), [("/docker/a", ""), ("/", "docker/a/")])
@pytest.mark.parametrize(("quota", "size", "found"), [(400, GIB, (4, 1)), (-1, 2**63, (64, 512))])
def test_version_1_from_inside_and_outside_a_container(limit, root, folder, quota, size, found):
    files = {f"cpu/{folder}cpu.cfs_quota_us": quota, f"cpu/{folder}cpu.cfs_period_us": 100}
    files |= {f"memory/{folder}memory.limit_in_bytes": size}
    assert limit("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/", V1 + V2, files, root) == found


def test_a_system_without_cgroups(limit):
    assert (machine.usable_cores(), machine.usable_memory()) == (64, 512 * GIB)


def test_torch_keeps_to_the_quota_and_gets_its_threads_back(limit):
    limit("0::/", V2, {"v2/cpu.max": "200 100"})
    before = torch.get_num_threads()
    try:
        for threads, used in (3, 2), (1, 1):
            torch.set_num_threads(threads)
            with within_cores():
                assert torch.get_num_threads() == used
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
