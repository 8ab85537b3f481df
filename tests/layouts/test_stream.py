"""Reading and carrying weights while others are multiplied."""

import shardwise
from shardwise.weights.open_file import OpenFile


def test_a_streamed_weight_is_asked_for_before_it_is_used(checkpoint, monkeypatch):
    lm, asked, at_entry = shardwise.load(checkpoint("gpt2"), device_map={"": "disk"}), set(), []
    monkeypatch.setattr(OpenFile, "read_ahead", lambda _, offset, size: asked.add(offset))
    layer = lm._session.root.model.transformer.h[2].attn.c_attn
    layer.register_forward_pre_hook(lambda *_: at_entry.append(layer.weight.source.offset in asked))
    lm.score([("Hi", " there")])
    assert at_entry == [True]
