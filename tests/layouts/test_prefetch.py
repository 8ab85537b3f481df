import warnings

import pytest
import torch

import shardwise
from shardwise.layouts.prefetch import TilePrefetcher
from tests.support import models


@pytest.mark.gpu
def test_no_tile_is_overwritten_while_slow_work_on_it_is_queued():
    prefetcher, busy, sums = TilePrefetcher("cuda:0"), torch.ones(4096, 4096, device="cuda:0"), []
    for value in range(12):
        tile = prefetcher.to_device(torch.full((1024, 1024), float(value)))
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
