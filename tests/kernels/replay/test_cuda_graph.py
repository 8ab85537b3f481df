"""Decoding steps as CUDA graphs."""

from dataclasses import replace

import pytest
import torch

import shardwise
from tests.support import models, oracle

pytestmark = pytest.mark.gpu

FAMILIES = ["gpt2", "neox", "opt", "llama", "flan-t5", "mistral-window", "gemma2-soft-caps"]
LONG = {"min_new_tokens": 12, "max_new_tokens": 12}


@pytest.fixture
def replayed(monkeypatch):
    calls, original = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (calls.append(None), original(graph)))
    return calls


def on_cuda(folder, **options):
    return shardwise.load(folder, device="cuda:0", **{"dtype": "float32"} | options)


@pytest.mark.parametrize("family", FAMILIES)
def test_all_steps_but_the_first_are_graphs(checkpoint, family, replayed):
    lm, model = on_cuda(checkpoint(family)), models.reference(checkpoint(family))
    oracle.assert_generates_alike(lm, model, num_beams=2, **LONG)
    assert len(replayed) == 10


def test_graphs_leave_no_memory_reserved(checkpoint):
    lm, reserved = on_cuda(checkpoint("llama")), []
    for _ in range(6):
        lm.generate(oracle.PROMPTS, **LONG)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


def test_other_work_gets_the_graphs_memory_back(checkpoint):
    def in_pools():
        return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))

    lm = on_cuda(checkpoint("llama"))
    lm.generate(oracle.PROMPTS, **LONG)
    before = in_pools()
    lm.score(oracle.PAIRS)
    assert in_pools() < before


def test_paused_streams_take_turns_and_outlive_a_move(checkpoint):
    lm = on_cuda(checkpoint("gpt2"))
    expected = [each[0].text for each in lm.generate(oracle.PROMPTS, **LONG)]
    streams, found = [lm.stream(prompt, **LONG) for prompt in oracle.PROMPTS], [""] * len(expected)
    for turn in range(13):
        found = [text + next(stream, "") for text, stream in zip(found, streams, strict=True)]
        if turn == 4:
            lm._session.model.places = {}
            lm._session.model.apply(lm.plan)
    assert found == expected


def test_a_step_that_cannot_be_captured_runs_plainly(checkpoint, replayed):
    folder = checkpoint("llama-dynamic-rope")
    lm = on_cuda(folder)
    lm._session.root.fast = replace(lm._session.root.fast, replay=True)
    oracle.assert_generates_alike(lm, models.reference(folder), ["Hi"], **LONG)
    assert not replayed
    assert torch.rand(2, device="cuda:0").sum() > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", "neox", "llama", "flan-t5"])
def test_half_precision_is_as_near_to_float32_as_transformers_is(tmp_path, family, dtype):
    folder = models.save(models.build(family), tmp_path)
    exact, half = models.reference(folder), models.reference(folder, dtype)
    prompts = [f"{prompt} {number}" for prompt in oracle.PROMPTS for number in range(4)]
    found = on_cuda(folder, dtype=str(dtype).removeprefix("torch.")).generate(prompts, **LONG)
    ours = theirs = 0.0
    for prompt, (each,) in zip(prompts, found, strict=True):
        truth = oracle.logprob(exact, prompt, each.token_ids)
        ours += abs(each.score - truth)
        theirs += abs(oracle.logprob(half, prompt, each.token_ids) - truth)
    assert ours < 2 * theirs
