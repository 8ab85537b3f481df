"""Dropout that is cheap on a CPU, where torch takes as long to draw a mask as the layers around it take to run."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.kernels.activations import seeded_dropout
from shardwise.kernels.library import variant
from shardwise.machine.capabilities import capabilities_for
from shardwise.runtime.layers.backward import with_backward


def dropout(x: Tensor, rate: float) -> Tensor:
    if not _is_cheap(x, rate):
        return functional.dropout(x, rate)
    drop = _new_mask(rate)
    return with_backward(drop, lambda grad: [drop(grad)], x)


def dropped_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rate: float) -> Tensor:
    """`dropout(softmax(query @ key.mT + bias)) @ value`. Backward recomputes the attention weights to save memory."""
    if not _is_cheap(query, rate):
        return dropout(_weights(query, key, bias), rate).to(value.dtype) @ value
    drop = _new_mask(rate)

    def backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> list[Tensor | None]:
        weights, grad = _weights(query, key, bias), grad.to(value.dtype)
        to_value = drop(weights).mT @ grad
        to_scores = torch.ops.aten._softmax_backward_data(drop(grad @ value.mT), weights, -1, weights.dtype)
        to_bias = to_scores.sum_to_size(bias.shape) if bias is not None and bias.requires_grad else None
        return [to_scores @ key, to_scores.mT @ query, to_value, to_bias]

    inputs = query, key, value, bias
    return with_backward(lambda *_: drop(_weights(query, key, bias)) @ value, backward, *inputs, saves=True)


def _weights(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = query @ key.mT
    return (scores if bias is None else scores.add_(bias)).softmax(-1, dtype=torch.float32)


def _is_cheap(x: Tensor, rate: float) -> bool:
    return 0 < rate < 1 and not capabilities_for(x).fast_dropout and x.dtype is torch.float32 and variant() is not None


def _new_mask(rate: float) -> Callable[[Tensor], Tensor]:
    """Returns a function that drops the same places each time."""
    return partial(seeded_dropout, rate=rate, seed=int(torch.randint(2**32, ())))


class CheapDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input
