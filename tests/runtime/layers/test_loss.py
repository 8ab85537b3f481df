"""The chunked loss against torch's cross-entropy on all the logits."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardwise
from shardwise.model.lora.layers import NEW_ROWS, attach_new_rows
from shardwise.runtime.layers import loss, token_loss
from shardwise.runtime.layers.linear import SUMS_IN_PLACE
from shardwise.runtime.layers.loss import HeadTail
from shardwise.weights import sources
from tests.support import models, oracle

TOKENS, WIDTH, VOCABULARY = 23, 8, 40


@pytest.fixture
def chunks(monkeypatch):
    """The tokens in each chunk so far. There are at most five."""
    sizes, real = [], token_loss.softmax_in_place
    monkeypatch.setattr(loss, "chunk_tokens", lambda *_, **__: 5)
    for module in (loss, token_loss):
        monkeypatch.setattr(module, "softmax_in_place", lambda *given: (sizes.append(len(given[0])), real(*given))[1])
    return sizes


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("new_ids", [range(0), range(35, 38)])
@pytest.mark.parametrize(
    ("scale", "cap", "biased"), [(1, None, False), (0.4, None, False), (3, 2, False), (1, None, True)]
)
def test_every_gradient_over_several_chunks(chunks, new_ids, in_place, scale, cap, biased):
    torch.manual_seed(0)
    head, hidden = nn.Linear(WIDTH, VOCABULARY), torch.randn(TOKENS, WIDTH, requires_grad=True)
    labels, inputs, matrix = torch.arange(TOKENS) + 17, [hidden, head.weight, head.bias], head.weight
    if new_ids:
        attach_new_rows(head, new_ids)
        setattr(head, NEW_ROWS, rows := nn.Parameter(torch.randn(len(new_ids), WIDTH)))
        inputs.append(rows)
        matrix = torch.cat([matrix[: new_ids.start], rows, matrix[new_ids.stop :]])
    tail = HeadTail(scale, cap, torch.randn(VOCABULARY, requires_grad=True) if biased else None)
    inputs += [tail.bias] * biased
    logits = scale * (functional.linear(hidden, matrix, head.bias) + (tail.bias if biased else 0))
    logits = cap * torch.tanh(logits / cap) if cap else logits
    losses = functional.cross_entropy(logits, labels, reduction="none")
    expected = torch.autograd.grad(0.3 * losses.sum(), inputs)

    head.weight.grad = torch.ones_like(head.weight)  # from an earlier pass
    setattr(head.weight, SUMS_IN_PLACE, True)
    total, logprobs, _ = loss.head_scores(head, hidden, labels, 0.3 if in_place else None, tail)
    (0.3 * total).backward()
    head.weight.grad -= 1
    assert chunks == [5, 5, 5, 5, 3]
    torch.testing.assert_close((total, logprobs), (losses.sum(), -losses))
    torch.testing.assert_close([each.grad for each in inputs], list(expected))
    with torch.no_grad():
        labels = torch.where(labels % 2 == 0, logits.argmax(1), labels)
        _, logprobs, greedy = loss.head_scores(head, hidden, labels, None, tail)
    torch.testing.assert_close(logprobs, -functional.cross_entropy(logits, labels, reduction="none"))
    assert torch.equal(greedy, logits.argmax(1) == labels)


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 4, "lora_alpha": 32}])
def test_training_with_several_chunks_and_several_tiles(checkpoint, chunks, monkeypatch, tmp_path, lora):
    monkeypatch.setattr(sources, "TILE_BYTES", 6000)
    folder, examples = checkpoint("gpt2"), oracle.uneven_examples(False, (20, 9))
    model = oracle.with_starting_adapter(models.reference(folder), folder, **lora) if lora else models.reference(folder)
    layout = {"device": "cpu", "device_map": {"": "disk" if lora else "cpu"}}
    run = shardwise.train(model=folder, data=examples, output_dir=tmp_path, **oracle.SGD, **lora, **layout)
    assert len(chunks) >= 8
    oracle.assert_run_matches(run, model, examples)
