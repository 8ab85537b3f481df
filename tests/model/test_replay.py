"""Recorded decoding steps are replayed where that is right, and nowhere else."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import shardwise
from shardwise.kernels.tape import Tape
from shardwise.model import replay
from shardwise.model.cache import SharedLayer
from shardwise.model.replay import Replays
from tests.support import models, oracle

LONG = {"min_new_tokens": 12, "max_new_tokens": 12}


@pytest.fixture
def replayed(monkeypatch):
    calls, original = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: (calls.append(None), original(*args)))
    return calls


@pytest.mark.parametrize("device_map", ["auto", {"": "disk"}])
@pytest.mark.parametrize("family", ["gpt2", "neox", "opt", "llama", "flan-t5", "mistral-window"])
def test_most_steps_are_replayed_and_give_the_same(checkpoint, family, device_map, replayed):
    lm = shardwise.load(checkpoint(family), device="cpu", device_map=device_map)
    replayed.clear()
    oracle.assert_generates_alike(lm, models.reference(checkpoint(family)), ["Hi", "Sky"], num_beams=2, **LONG)
    assert len(replayed) >= 27


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.step = function, 0

    def forward(self, x, *others):
        return self.function(self, x, *others)


@pytest.mark.parametrize(
    ("function", "steady"),
    [
        (lambda block, x: (x * 2).sin_()[:, 1:].cumsum(1), True),
        (lambda block, x: x + block.step, False),
        (lambda block, x: (x * 2)[:, block.step], False),
        (lambda block, x: x * 2 if x.sum() > 0 else x * 3, False),
        (lambda block, x: x[x > 0].sum() + x, False),
        (lambda block, x: x + block.outside, False),
        (lambda block, x: x.mul_(2), False),
    ],
)
def test_what_python_or_the_data_decides_is_never_baked_in(function, steady, replayed):
    block = Block(function)
    replays = Replays([block])
    for block.step in range(8):
        x, block.outside = torch.randn(2, 2, 8, generator=torch.Generator().manual_seed(block.step))
        with replays.step(rows=2):
            found = block(x.clone())
        torch.testing.assert_close(found, function(block, x))
    assert len(replayed) == 6 * steady


def test_a_block_that_is_given_a_dict_keeps_running_its_python():
    block, notes = Block(lambda block, x, notes: notes.setdefault(block.step, x + 1)), {}
    replays = Replays([block])
    for block.step in range(5):
        with replays.step(rows=1):
            block(torch.ones(1), notes)
    assert len(notes) == 5


def test_recordings_stay_inside_their_allowance(checkpoint, monkeypatch, replayed):
    lm = shardwise.load(checkpoint("gpt2"), device="cpu")
    monkeypatch.setattr(replay, "MOST_BYTES", 100)
    replayed.clear()
    oracle.assert_generates_alike(lm, models.reference(checkpoint("gpt2")), ["Hi"], **LONG)
    assert not replayed


def test_a_finished_decoding_frees_its_cache_without_the_garbage_collector(checkpoint, monkeypatch):
    lm, layers, original = shardwise.load(checkpoint("gpt2"), device="cpu"), weakref.WeakSet(), SharedLayer.stand_in
    monkeypatch.setattr(SharedLayer, "stand_in", lambda layer: (layers.add(layer), original(layer))[1])
    gc.disable()
    try:
        lm.generate("Hi", **LONG)
        assert not layers
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_inference_mode_gives_the_same(checkpoint, family):
    lm, model = shardwise.load(checkpoint(family), device="cpu"), models.reference(checkpoint(family))
    with torch.inference_mode():
        oracle.assert_generates_alike(lm, model, ["Hi", "Sky"], num_beams=2, **LONG)


def test_threads_that_share_a_model_each_get_their_own_answer(checkpoint):
    lm, prompts = shardwise.load(checkpoint("gpt2"), device="cpu"), list("abcdef")
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda prompt: "".join(lm.stream(prompt, **LONG)), prompts))
    assert found == [each[0].text for each in lm.generate(prompts, **LONG)]
