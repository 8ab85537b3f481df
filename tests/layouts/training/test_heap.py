from types import SimpleNamespace

import pytest
import torch

import shardwise
from shardwise.layouts.training import heap
from tests.support import models, oracle


@pytest.mark.parametrize("resident", [0, 1 << 50])
def test_the_heap_is_trimmed_at_each_block_only_near_the_forecast(checkpoint, tmp_path, monkeypatch, resident):
    in_forward, process = [], SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=resident))
    monkeypatch.setattr(heap, "psutil", SimpleNamespace(Process=lambda: process))
    monkeypatch.setattr(heap, "release_memory", lambda: in_forward.append(torch.is_grad_enabled()))
    examples, model = oracle.uneven_examples(False, [9]), models.reference(checkpoint("llama"))
    run = shardwise.train(model=checkpoint("llama"), data=examples, output_dir=tmp_path, device="cpu", **oracle.SGD)
    blocks = model.config.num_hidden_layers
    assert in_forward[: 2 * blocks] == ([True] * blocks + [False] * blocks if resident else [])
    oracle.assert_run_matches(run, model, examples)
