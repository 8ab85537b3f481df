import pytest

from shardwise import ShardwiseError
from shardwise.machine import devices
from shardwise.sizes import GIB


def test_memory_that_the_gpu_shares_counts_once(monkeypatch):
    monkeypatch.setattr(devices, "accelerators", lambda: ["mps:0"])
    monkeypatch.setattr(devices, "free_host_memory", lambda: 16 * GIB)
    monkeypatch.setattr(devices, "_free_device_memory", lambda name: 16 * GIB)
    monkeypatch.setattr(devices, "resident_memory", lambda: GIB)
    machine = devices.survey(None, {}, None)
    assert machine.budgets["mps:0"] > 8 * GIB
    assert sum(machine.budgets.values()) - machine.runtime <= 16 * GIB


def test_an_absent_device_is_refused():
    with pytest.raises(ShardwiseError, match="no device cuda:99"):
        devices.survey("cuda:99", {}, None)
