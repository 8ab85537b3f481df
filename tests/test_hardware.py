import pytest
import torch

from shardwise import ShardwiseError, hardware
from shardwise.sizes import GIB, MIB, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("4GiB", 4 * GIB), ("20GB", 20 * 10**9), ("1.5 gib", 3 * GIB // 2), (77, 77)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["lots", "-1GiB", "", "4 GiBs"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(ShardwiseError, match="not a size"):
        parse_size(text)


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
    threads = [64]
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    hardware.follow_cpu_quota()
    assert (hardware.free_host_memory(), threads[-1]) == (700 * MIB, 3)


def test_memory_that_the_gpu_shares_counts_once(monkeypatch):
    monkeypatch.setattr(hardware, "accelerators", lambda: ["mps:0"])
    monkeypatch.setattr(hardware, "free_host_memory", lambda: 16 * GIB)
    monkeypatch.setattr(hardware, "_free_device_memory", lambda name: 16 * GIB)
    monkeypatch.setattr(hardware, "release_memory", lambda: None)
    machine = hardware.survey(None, {}, None)
    assert machine.budgets["mps:0"] > 8 * GIB
    assert sum(machine.budgets.values()) - machine.runtime <= 16 * GIB


def test_an_absent_device_is_refused():
    with pytest.raises(ShardwiseError, match="no device cuda:99"):
        hardware.survey("cuda:99", {}, None)
