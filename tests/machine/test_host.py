import pytest
import torch

from shardwise.machine import host
from shardwise.sizes import MIB

CONTAINERS = {
    "0::/job/step": {
        "job/memory.max": 1000 * MIB,
        "job/memory.current": 900 * MIB,
        "job/memory.stat": f"anon 1\nactive_file {200 * MIB}\ninactive_file {400 * MIB}",
        "job/step/memory.max": "max",
        "job/step/cpu.max": "250000 100000",
    },
    "4:memory:/job\n3:cpu,cpuacct:/job": {
        "memory/memory.limit_in_bytes": 1000 * MIB,
        "memory/memory.usage_in_bytes": 900 * MIB,
        "memory/memory.stat": f"total_active_file {200 * MIB}\ntotal_inactive_file {400 * MIB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 250000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("membership", CONTAINERS)
def test_a_containers_limits_are_followed(membership, tmp_path, monkeypatch):
    for name, content in {"own": membership, **CONTAINERS[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(host, "_core_quotas", host._core_quotas.__wrapped__)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (host.free_host_memory(), host.usable_threads()) == (700 * MIB, 3)


def test_a_kernel_without_memory_statistics_or_a_high_water_mark(tmp_path, monkeypatch):
    """As gVisor's."""
    files = {"own": "0::/", "memory.max": 1000 * MIB, "memory.current": 900 * MIB, "status": "VmRSS: 5 kB"}
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    for name, path in {
        "_CGROUPS": tmp_path,
        "_OWN_CGROUP": tmp_path / "own",
        "_OWN_STATUS": tmp_path / "status",
    }.items():
        monkeypatch.setattr(host, name, path)
    assert host.free_host_memory() == 100 * MIB
    assert host.peak_resident_memory() > 0.9 * host.resident_memory()
