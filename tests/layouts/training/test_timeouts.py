"""The trainers' collectives time out, so no rank may enter one while another could still be doing something slow."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

import shardwise
from shardwise.machine.group import Group
from shardwise.machine.processes import worker
from shardwise.options.launch import RankInfo
from shardwise.weights.sources import FileTensor
from tests.layouts.training.test_distributed import trainer_options, uneven_job
from tests.support import models


def test_only_the_group_on_the_host_waits_without_limit():
    def timeouts(group):
        groups = (distributed.group.WORLD, group.handle)
        return [each._get_backend(torch.device("cpu")).options._timeout for each in groups]

    job = SimpleNamespace(run=timeouts, log_of=lambda _: None, log_level=30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        try:
            found = worker._take_part(job, RankInfo(0, 1, 0, ""), distributed.HashStore(), 0)
        finally:
            distributed.destroy_process_group()
    assert found == [timedelta(minutes=30), timedelta(days=30)]


def collectives_after_reading(**job):
    """For each time that a rank read a file, the collectives that it began before it next met the others."""
    counts, at_read = [], []

    def begun():
        return sum(group._get_sequence_number_for_group() for group in distributed.distributed_c10d._world.pg_map)

    def rows(*args, real=FileTensor.rows):
        at_read.append(begun())
        return real(*args)

    def all_gather(*args, real=Group.all_gather):
        counts.extend(begun() - count for count in at_read)
        at_read.clear()
        return real(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileTensor, "rows", rows)
        patch.setattr(Group, "all_gather", all_gather)
        shardwise.train(**job)
    return counts


@pytest.mark.parametrize("trainer", ["ddp", "fsdp", "zero2", "zero3"])
def test_ranks_meet_on_the_host_between_reading_and_a_collective(two, tmp_path, trainer):
    folder = models.save(models.build("llama", num_hidden_layers=1), tmp_path / "base")
    job = uneven_job(lambda _: folder, "llama") | {"max_steps": 1, "batch_size": 2, "eval_data": []}
    job |= trainer_options(trainer, tmp_path) | {"output_dir": tmp_path / "run", "eval_steps": None}
    assert set(two(collectives_after_reading, **job)) == {0}
