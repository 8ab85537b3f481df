"""Dropout that is cheap on a CPU, where drawing torch's masks takes as long as the layers around them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.kernels.dropout import seeded_dropout
from shardwise.kernels.library import variant


def dropout(x: Tensor, rate: float) -> Tensor:
    if _is_cheap(x, rate):
        y: Tensor = _Seeded.apply(x, rate, _seed())  # type: ignore[no-untyped-call]
        return y
    return functional.dropout(x, rate)


def product_with_dropout(x: Tensor, rate: float, other: Tensor) -> Tensor:
    """`dropout(x) @ other`, of equal batch shapes. Backward drops x again, so that its copy need not be kept."""
    if not _is_cheap(x, rate) or other.dtype is not x.dtype:
        return dropout(x, rate).to(other.dtype) @ other
    y: Tensor = _DroppedProduct.apply(x, other, rate, _seed())  # type: ignore[no-untyped-call]
    return y


def _is_cheap(x: Tensor, rate: float) -> bool:
    return 0 < rate < 1 and (x.is_cpu or x.is_meta) and x.dtype is torch.float32 and variant() is not None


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


class _DroppedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, other: Tensor, rate: float, seed: int) -> Tensor:
        ctx.mask = rate, seed
        ctx.save_for_backward(x, other)
        return seeded_dropout(x, rate, seed) @ other

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, other = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return seeded_dropout(grad @ other.mT, *ctx.mask), seeded_dropout(x, *ctx.mask).mT @ grad, None, None
