import gc
import warnings
from unittest import mock

import pytest
import torch

import shardwise
from shardwise.layouts.prefetch import TilePrefetcher
from tests.support import models
from tests.support.simulated import streams


def tile_sums(skipped=None):
    """`skipped` names a wait that the prefetcher then does without."""
    torch.ones(8, device="sim:0").mul_(2)  # queued work, whose memory the buffers may get
    default = streams.DEFAULTS[0]
    owner, name, applies = {
        None: (streams.Event, "synchronize", lambda _: False),
        "host for the copy": (streams.Event, "synchronize", lambda _: True),
        "copy for the last reader": (streams.Stream, "wait_event", lambda stream: stream is not default),
        "reader for the copy": (streams.Stream, "wait_event", lambda stream: stream is default),
        "copy for the allocator": (streams.Stream, "wait_stream", lambda stream: stream is not default),
    }[skipped]
    real = getattr(owner, name)
    with mock.patch.object(owner, name, lambda self, *given: None if applies(self) else real(self, *given)):
        prefetcher = TilePrefetcher("sim:0", 32)
        return torch.stack([prefetcher.to_device(torch.full((8,), float(at))).sum() for at in range(6)]).tolist()


def test_tiles_arrive_in_order(simulator):
    assert simulator(tile_sums) == [8 * at for at in range(6)]


@pytest.mark.parametrize(
    "skipped", ["host for the copy", "copy for the last reader", "reader for the copy", "copy for the allocator"]
)
def test_each_wait_is_needed(simulator, skipped):
    with pytest.raises(streams.MissingWait):
        simulator(tile_sums, skipped)


def counted_generation(folder, store):
    lm = shardwise.load(folder, device="sim:0", device_map={"": store})
    gc.collect()  # an earlier model waits for its copies when it unlocks its pages
    with streams.counting() as counts:
        lm.generate(["Hi", "The sky"], num_beams=2, min_new_tokens=4, max_new_tokens=4)
    return counts


@pytest.mark.parametrize("store", ["sim:0", "cpu"])
def test_a_deeper_model_synchronises_no_more_and_sends_each_streamed_weight_once_a_pass(simulator, tmp_path, store):
    built = [models.build("llama", num_hidden_layers=depth) for depth in (2, 4)]
    shallow, deep = (
        simulator(counted_generation, models.save(each, tmp_path / str(id(each))), store) for each in built
    )
    block = sum(each.nbytes for each in built[0].model.layers[0].parameters() if each.ndim == 2)
    assert deep.synchronisations == shallow.synchronisations > 0
    assert deep.staged_bytes == 0
    assert deep.bytes_to_device - shallow.bytes_to_device == 4 * 2 * block * (store == "cpu")


@pytest.mark.gpu
def test_no_tile_is_overwritten_while_slow_work_on_it_is_queued():
    prefetcher, busy, sums = TilePrefetcher("cuda:0", 4 << 20), torch.ones(4096, 4096, device="cuda:0"), []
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

    waits(1)  # a process's first call also sets its libraries up
    assert waits(8) <= waits(2)
