"""Ranks whose machines or commands differ either agree or are refused."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.api import opening
from shardwise.machine import devices
from shardwise.machine.group import Group
from shardwise.options.model import ModelOptions
from shardwise.planning.site import Site
from shardwise.sizes import GIB
from tests.support import oracle

pytestmark = [pytest.mark.shallow, pytest.mark.steps_only]


def surveyed(cards_by_rank):
    """Each rank sees the cards with these UUIDs, and they have a GiB for each letter."""
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    group, cards = Group(rank, size, torch.distributed.group.WORLD, rank, size), cards_by_rank[rank].split()
    with (
        mock.patch.object(devices, "accelerators", lambda: [f"cuda:{index}" for index in range(len(cards))]),
        mock.patch.object(devices, "_free_device_memory", lambda name: GIB * len(cards[int(name[-1])])),
        mock.patch.object(torch.cuda, "get_device_properties", lambda name: SimpleNamespace(uuid=cards[int(name[-1])])),
    ):
        hardware = Site(ModelOptions(), None, group).survey()
        return group.all_gather({cards[int(name[-1])]: hardware.budgets[name] // GIB for name in hardware.compute})


def test_each_task_uses_all_the_gpus_that_slurm_gives_it(two, three):
    assert two(surveyed, cards_by_rank=["a b", "c d"]) == [{"a": 1, "b": 1}, {"c": 1, "d": 1}]
    assert [list(each) for each in three(surveyed, cards_by_rank=["a b", "c d", "e f"])] == [[*"ab"], [*"cd"], [*"ef"]]


def test_nodes_with_unequal_numbers_of_gpus_plan_for_the_smallest_card(three):
    assert three(surveyed, cards_by_rank=["aaa bbbb", "aaa bbbb", "cc"]) == [{"aaa": 2}, {"bbbb": 2}, {"cc": 2}]


def test_ranks_with_unequal_devices_are_refused(two):
    with pytest.raises(ShardwiseError, match="devices: cuda and cuda on rank 0, and cpu on rank 1"):
        two(surveyed, cards_by_rank=["a b", ""])


def dtypes_if_only_the_first_has_bfloat16():
    rank = torch.distributed.get_rank()
    group = Group(rank, 2, torch.distributed.group.WORLD, rank, 2)
    with mock.patch.object(opening, "supports_bfloat16", lambda _: rank == 0):
        return group.all_gather(opening.arithmetic_dtype(Site(ModelOptions(), None, group)))


def test_the_default_dtype_is_one_that_every_node_has(two):
    assert two(dtypes_if_only_the_first_has_bfloat16) == [torch.float32] * 2


def train_with_the_second_changed(changes, **job):
    shardwise.train(**job | (changes if torch.distributed.get_rank() else {}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "bfloat16"}, "dtype: auto on rank 0, and bfloat16 on rank 1"),
        ({"strategy": "fsdp"}, "plan: ddp.* on rank 0, and fsdp.* on rank 1"),
        ({"learning_rate": 1.0}, "--learning-rate: 0.05 on rank 0, and 1.0 on rank 1"),
    ],
)
def test_ranks_that_would_train_differently_are_refused(two, checkpoint, tmp_path, changes, message):
    job = oracle.SGD | {"model": checkpoint("gpt2"), "data": oracle.uneven_examples(False), "device": "cpu"}
    with pytest.raises(ShardwiseError, match=message):
        two(train_with_the_second_changed, changes=changes, **job, output_dir=tmp_path / "run")
    assert not (tmp_path / "run/checkpoints").exists()
