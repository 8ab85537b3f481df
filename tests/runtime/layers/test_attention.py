"""Attention over whole sequences, and its gradients, against the formula in float64."""

import pytest
import torch

from shardwise.runtime.layers.attention import softmax
from shardwise.runtime.layers.attention.softmax import AttentionSettings, softmax_attention, under_long_mask
from shardwise.runtime.layers.dropout import dropout

TOKENS = 11


def formula(query, key, value, sees, softcap, sinks):
    key, value = (each.double().repeat_interleave(2, 1) for each in (key, value))
    scores = 0.4 * query.double() @ key.mT
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~sees, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., :TOKENS] @ value).transpose(1, 2).float()


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("value_size", [5, 8, 24])
@pytest.mark.parametrize("kind", ["plain", "soft cap", "sinks"])
def test_outputs_and_gradients(monkeypatch, kind, value_size, window):
    if kind == "soft cap":  # torch's kernel serves the others
        monkeypatch.setattr(softmax, "QUERY_BLOCK", 4)
    torch.manual_seed(0)
    shapes = (2, 4, TOKENS, 8), (2, 2, TOKENS, 8), (2, 2, TOKENS, value_size), (4,)
    *states, sinks = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    settings = AttentionSettings(0.4, 1.5 if kind == "soft cap" else None, sinks=sinks if kind == "sinks" else None)
    sees = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril().triu(1 - (window or TOKENS))
    found = softmax_attention(*states, settings._replace(sees=window and sees, causal=window is None))
    expected, weights = formula(*states, sees, settings.softcap, settings.sinks), torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs, weights, materialize_grads=True) for each in (found, expected))
    )


def test_dropped_attention_is_worked_out_again_with_the_same_mask():
    generator, shapes = torch.Generator().manual_seed(0), [(2, 3, 5, 4), (2, 3, 9, 4), (2, 3, 9, 6), (1, 3, 5, 9)]
    query, key, value, bias = inputs = [torch.randn(each, generator=generator, requires_grad=True) for each in shapes]
    results = []
    for attend in (
        lambda: dropout((query @ key.mT + bias).softmax(-1), 0.3) @ value,
        lambda: softmax_attention(query, key, value, AttentionSettings(1.0, dropout=0.3, bias=bias)),
    ):
        torch.manual_seed(0)
        results.append(torch.autograd.grad(attend().square().sum(), inputs))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", ["soft cap", "dropout", "mask"])
def test_neither_scores_nor_masks_are_kept_for_backward(monkeypatch, kind):
    monkeypatch.setattr(softmax, "_MASKED_BLOCK" if kind == "mask" else "QUERY_BLOCK", 16)
    query, kept = torch.randn(1, 1, 256, 2, requires_grad=True), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        if kind == "mask":
            under_long_mask(query, query, query, torch.ones(256, 256).tril().bool().__getitem__, AttentionSettings(1))
        else:
            settings = {"softcap": 2.0} if kind == "soft cap" else {"dropout": 0.1}
            softmax_attention(query, query, query, AttentionSettings(1.0, causal=True, **settings))
    assert 0 < sum(kept.values()) < 4 * query.nbytes
