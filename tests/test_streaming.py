"""Reading and carrying weights while others are multiplied."""

import os
import warnings

import pytest
import torch

import shardwise
from shardwise.checkpoint.open_file import OpenFile
from shardwise.layouts.conveyor import Conveyor
from tests.support import models


def test_what_is_not_in_the_page_cache_is_read_ahead(tmp_path):
    size = 8 << 20
    (tmp_path / "weights").write_bytes(os.urandom(size))
    file = OpenFile(tmp_path / "weights")
    os.fsync(file.descriptor)
    os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if not file._is_missing(0):
        pytest.skip("this file system cannot drop its cache, or cannot tell")
    file.read_ahead(0, size)
    file._reader.shutdown()
    assert not any(map(file._is_missing, range(0, size, 1 << 19)))


def test_a_streamed_weight_is_asked_for_before_it_is_used(checkpoint, monkeypatch):
    lm, asked, at_entry = shardwise.load(checkpoint("gpt2"), device_map={"": "disk"}), set(), []
    monkeypatch.setattr(OpenFile, "read_ahead", lambda _, offset, size: asked.add(offset))
    layer = lm._session.root.model.transformer.h[2].attn.c_attn
    layer.register_forward_pre_hook(lambda *_: at_entry.append(layer.weight.source.offset in asked))
    lm.score([("Hi", " there")])
    assert at_entry == [True]


@pytest.mark.gpu
def test_no_tile_is_overwritten_while_slow_work_on_it_is_queued():
    conveyor, busy, sums = Conveyor("cuda:0"), torch.ones(4096, 4096, device="cuda:0"), []
    for value in range(12):
        tile = conveyor.carry(torch.full((1024, 1024), float(value)))
        torch.mm(busy, busy)
        sums.append(tile.mean())
    assert torch.stack(sums).tolist() == list(range(12))


@pytest.mark.gpu
@pytest.mark.parametrize("device_map", [{"": "cuda:0"}, {"": "cpu"}])
def test_the_host_waits_no_more_often_for_a_deeper_model(tmp_path, device_map):
    def waits(depth):
        folder = models.save(models.build("llama", num_hidden_layers=depth), tmp_path / str(depth))
        lm = shardwise.load(folder, device="cuda:0", device_map=device_map)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            lm.generate(["Hi", "The sky"], num_beams=2, min_new_tokens=4, max_new_tokens=4)
            torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(each.message) for each in caught)

    assert waits(8) <= waits(2)
