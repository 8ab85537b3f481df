"""The CUDA graphs' code, on simulated devices."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

import shardwise
from tests.support import models, oracle
from tests.support.simulated import graphs, streams

LONG = {"min_new_tokens": 7, "max_new_tokens": 7}


def captures_and_replays(folder, environment=(), force=False, **options):
    with mock.patch.dict(os.environ, environment):
        lm = shardwise.load(folder, device="sim:1", **options)
    lm._session.root.fast = replace(lm._session.root.fast, replay=lm._session.root.fast.replay or force)
    with streams.counting() as counts:
        oracle.assert_generates_alike(lm, models.reference(folder), ["Hi", "Sky"], num_beams=2, **LONG)
    return counts.captures, counts.replays


def switched_off(folder):
    return captures_and_replays(folder, {"SHARDWISE_CUDA_GRAPHS": "off"})


@pytest.mark.parametrize("family", ["gpt2", "llama", "flan-t5", "gemma2-soft-caps"])
def test_all_steps_but_the_first_are_replays_of_one_graph(simulator, checkpoint, family):
    assert simulator(captures_and_replays, checkpoint(family)) == (1, 5)


def test_graphs_can_be_switched_off(simulator, checkpoint):
    assert simulator(switched_off, checkpoint("gpt2")) == (0, 0)


def test_a_capture_that_would_fail_is_never_begun(simulator, checkpoint):
    assert simulator(captures_and_replays, checkpoint("llama-dynamic-rope"), (), True) == (0, 0)


def with_failing_capture(folder, error):
    with mock.patch.object(graphs.Graph, "add", side_effect=error):
        return captures_and_replays(folder)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("not supported")])
def test_decoding_outlasts_a_capture_that_fails(simulator, checkpoint, error):
    assert simulator(with_failing_capture, checkpoint("gpt2"), error) == (1, 0)


def paused_streams(folder):
    lm = shardwise.load(folder, device="sim:0")
    expected = [each[0].text for each in lm.generate(oracle.PROMPTS[:2], **LONG)]
    paused, found = [lm.stream(prompt, **LONG) for prompt in oracle.PROMPTS[:2]], ["", ""]
    for turn in range(8):
        found = [text + next(stream, "") for text, stream in zip(found, paused, strict=True)]
        if turn == 2:
            lm._session.model.places = {}
            lm._session.model.apply(lm.plan)
    return found, expected


def test_paused_streams_take_turns_and_outlive_a_move(simulator, checkpoint):
    found, expected = simulator(paused_streams, checkpoint("gpt2"))
    assert found == expected
