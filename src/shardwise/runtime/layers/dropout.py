"""Dropout that is cheap on a CPU, where torch takes as long to draw a mask as the layers around it take to run."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.kernels.activations import seeded_dropout
from shardwise.kernels.library import variant
from shardwise.machine.capabilities import capabilities_for


def dropout(x: Tensor, rate: float) -> Tensor:
    if _is_cheap(x, rate):
        y: Tensor = _Seeded.apply(x, rate, _seed())  # type: ignore[no-untyped-call]
        return y
    return functional.dropout(x, rate)


def dropped_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rate: float) -> Tensor:
    """`dropout(softmax(query @ key.mT + bias)) @ value`. Backward recomputes the attention weights to save memory."""
    if not _is_cheap(query, rate):
        return dropout(_weights(query, key, bias), rate).to(value.dtype) @ value
    y: Tensor = _DroppedAttention.apply(query, key, value, bias, rate, _seed())  # type: ignore[no-untyped-call]
    return y


def _weights(query: Tensor, key: Tensor, bias: Tensor | None) -> Tensor:
    scores = query @ key.mT
    return (scores if bias is None else scores.add_(bias)).softmax(-1, dtype=torch.float32)


def _is_cheap(x: Tensor, rate: float) -> bool:
    return 0 < rate < 1 and not capabilities_for(x).fast_dropout and x.dtype is torch.float32 and variant() is not None


def _seed() -> int:
    return int(torch.randint(2**32, ()))


class CheapDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


def use_cheap_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = CheapDropout


class _Seeded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.mask = rate, seed
        return seeded_dropout(x, rate, seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return seeded_dropout(grad, *ctx.mask), None, None


class _DroppedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *mask: Any) -> Tensor:
        ctx.mask = mask
        ctx.save_for_backward(query, key, value, bias)
        return seeded_dropout(_weights(query, key, bias), *mask) @ value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, bias = ctx.saved_tensors
        weights, grad = _weights(query, key, bias), grad.to(value.dtype)
        to_value = seeded_dropout(weights, *ctx.mask).mT @ grad
        to_weights = seeded_dropout(grad @ value.mT, *ctx.mask)
        to_scores = torch.ops.aten._softmax_backward_data(to_weights, weights, -1, weights.dtype)
        to_bias = to_scores.sum_to_size(bias.shape) if ctx.needs_input_grad[3] else None
        return to_scores @ key, to_scores.mT @ query, to_value, to_bias, None, None
