"""Dropout that is cheap on a CPU, where drawing torch's masks takes as long as the layers around them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.kernels.dropout import seeded_dropout
from shardwise.kernels.library import variant


def dropout(x: Tensor, rate: float) -> Tensor:
    if 0 < rate < 1 and (x.is_cpu or x.is_meta) and x.dtype is torch.float32 and variant():
        y: Tensor = _Seeded.apply(x, rate, int(torch.randint(2**32, ())))  # type: ignore[no-untyped-call]
        return y
    return functional.dropout(x, rate)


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
