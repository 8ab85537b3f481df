from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.machine import devices
from shardwise.machine.group import Group
from shardwise.options.model import ModelOptions
from shardwise.planning.site import Site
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


def test_the_page_cache_is_free_for_a_gpu_that_shares_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(devices, "accelerators", lambda: ["cuda:0"])
    monkeypatch.setattr(devices, "free_host_memory", lambda: 60 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=True))
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (2 * GIB, 64 * GIB))
    assert 50 * GIB < devices.survey(None, {}, None).budgets["cuda:0"] < 60 * GIB


def dtypes_by_device(folder):
    with mock.patch.object(torch.sim, "with_bfloat16", {1}):
        return [shardwise.load(folder, device=device)._session.dtype for device in ("sim:0", "sim:1")]


def test_bfloat16_is_asked_of_the_chosen_card(simulator, checkpoint):
    assert simulator(dtypes_by_device, checkpoint("gpt2")) == [torch.float32, torch.bfloat16]


def current_devices(folder):
    """While a model on the third card computes, and afterwards."""
    lm, seen = shardwise.load(folder, device="sim:2"), set()
    lm._session.root.register_forward_pre_hook(lambda *_: seen.add(torch.sim.current_device()))
    lm.score([("a", "b")]), lm.generate("a", max_new_tokens=1)
    return seen, torch.sim.current_device()


def test_a_job_makes_its_own_device_current(simulator, checkpoint):
    assert simulator(current_devices, checkpoint("gpt2")) == ({2}, 0)


def devices_of_two_ranks(cards, options_by_rank, uuids="aa"):
    """As under torchrun or srun, on a machine where each rank sees this many cards."""
    rank = torch.distributed.get_rank()
    group = Group(rank, 2, torch.distributed.group.WORLD, rank, 2)
    with (
        mock.patch.object(devices, "accelerators", lambda: [f"cuda:{index}" for index in range(cards)]),
        mock.patch.object(devices, "_free_device_memory", lambda _: GIB),
        mock.patch.object(torch.cuda, "get_device_properties", lambda name: SimpleNamespace(uuid=uuids[rank] + name)),
    ):
        return group.all_gather(Site(ModelOptions(**options_by_rank[rank]), None, group).survey().compute)


def test_each_rank_takes_its_own_card_or_the_job_is_refused(two):
    def taken(cards, *options, **others):
        return two(devices_of_two_ranks, cards=cards, options_by_rank=options * 2, **others)

    assert taken(4, {"device": "cuda"}) == [["cuda:0"], ["cuda:1"]]
    assert taken(4, {"device": "cuda:3"}, {"device": "cuda:2"}) == [["cuda:3"], ["cuda:2"]]
    assert taken(1, {}, uuids="ab") == [["cuda:0"], ["cuda:0"]]  # Slurm shows each task only its own
    for cards, options in [(2, {"device": "cuda:0"}), (2, {"max_memory": ("cuda:0=1GiB",)}), (1, {})]:
        with pytest.raises(ShardwiseError, match="would compute on cuda:0"):
            taken(cards, options)
