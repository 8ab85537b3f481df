"""The head and the cross-entropy, a chunk of tokens at a time, so that all logits never exist at once."""

from typing import Any

import torch
from torch import Tensor, nn

from shardwise.model.linear import autocast_input, multiply, outer_product
from shardwise.sizes import MIB

_CHUNK_BYTES = 32 * MIB


def chunk_tokens(vocabulary: int) -> int:
    return max(_CHUNK_BYTES // (4 * vocabulary), 64)


def head_scores(head: nn.Linear, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, and for each token its log-probability and whether it was the likeliest."""
    hidden = autocast_input(hidden)
    if torch.is_grad_enabled():
        loss, logprobs = _HeadLoss.apply(hidden, head.weight, head.bias, labels)
        return loss, logprobs, torch.zeros_like(labels, dtype=torch.bool)
    size = chunk_tokens(head.out_features)
    chunks = []
    for states, wanted in zip(hidden.split(size), labels.split(size), strict=True):
        logits = multiply(states, head.weight, head.bias, inputs_first=False).float()
        chunks.append(_softmax_in_place(logits, wanted))
        del logits
    logprobs, greedy = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return -logprobs.sum(), logprobs, greedy


def logit_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same from the model's own logits, for heads that are more than one linear layer."""
    logprobs = logits.float().log_softmax(-1).gather(1, labels[:, None])[:, 0]
    return -logprobs.sum(), logprobs.detach(), logits.argmax(-1) == labels


def _softmax_in_place(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    chosen = logits.gather(1, labels[:, None])
    highest = logits.amax(1, keepdim=True)
    total = logits.sub_(highest).exp_().sum(1, keepdim=True)
    logits.div_(total)
    return (chosen - highest - total.log())[:, 0], (chosen == highest)[:, 0]


class _HeadLoss(torch.autograd.Function):
    """Works out the gradients along with the loss, while each chunk's probabilities are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, wants_weight, wants_bias, _ = ctx.needs_input_grad
        vocabulary, size = len(weight), chunk_tokens(len(weight))
        to_hidden = torch.empty_like(hidden, dtype=torch.float32)
        to_weight = to_hidden.new_zeros(weight.shape) if wants_weight else None
        to_bias = to_hidden.new_zeros(vocabulary) if wants_bias else None
        logprobs = to_hidden.new_empty(len(labels))
        rows = max(_CHUNK_BYTES // 8 // (4 * hidden.shape[1]), 1)
        for start in range(0, len(labels), size):
            chunk = slice(start, start + size)
            grad = multiply(hidden[chunk], weight, bias, inputs_first=False).float()
            logprobs[chunk], _ = _softmax_in_place(grad, labels[chunk])
            grad.scatter_add_(1, labels[chunk, None], grad.new_full((len(grad), 1), -1.0))
            if to_bias is not None:
                to_bias += grad.sum(0)
            grad = grad.to(hidden.dtype)
            to_hidden[chunk] = multiply(grad, weight, None, inputs_first=True)
            if to_weight is not None:
                for first in range(0, vocabulary, rows):  # in bands, so that no second whole one is made
                    to_weight[first : first + rows] += outer_product(
                        grad[:, first : first + rows], hidden[chunk]
                    )
            del grad
        ctx.gradients = to_hidden, to_weight, to_bias
        ctx.mark_non_differentiable(logprobs)
        return -logprobs.sum(), logprobs

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(scale) for gradient in gradients), None
