"""A plan for training counts its disk, and keeps its working files within their budget."""

import pytest
import transformers

import shardwise
from shardwise import ShardwiseError


def test_a_budget_for_the_disk_limits_the_working_file(checkpoint, tmp_path):
    offloaded = {"task": "train", "device_map": {"": "disk"}, "offload_folder": tmp_path}
    needed = shardwise.plan(checkpoint("gpt2"), **offloaded).disk.working_bytes
    with pytest.raises(ShardwiseError, match="on disk for this job, and the budget is 1 KiB") as refusal:
        shardwise.plan(checkpoint("gpt2"), **offloaded, max_memory={"disk": "1KiB"})
    assert not refusal.value.plan.fits
    plan = shardwise.plan(checkpoint("gpt2"), **offloaded, max_memory=refusal.value.fixes[-1].split()[1])
    assert 1024 < plan.disk.working_bytes <= needed


@pytest.mark.slow
def test_a_plan_that_needs_less_disk_is_taken_if_the_fastest_has_no_room(tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path)
    job = {"task": "train", "hardware": "1x24GiB", "device": "cpu", "max_length": 256}
    fastest = shardwise.plan(tmp_path, **job, max_memory="cpu=2GiB").disk.working_bytes
    limit = fastest - 2**26
    assert shardwise.plan(tmp_path, **job, max_memory=f"cpu=2GiB,disk={limit}").disk.working_bytes <= limit
