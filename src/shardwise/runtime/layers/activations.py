"""Swaps activation functions that are spelt out in Python for a single operation."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from shardwise import compat
from shardwise.kernels.activations import tanh_gelu
from shardwise.runtime.layers.linear import MADE_BY

_TANH_GELUS = (activations.NewGELUActivation, activations.FastGELUActivation)


class TanhGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return tanh_gelu(x)
        y: Tensor = _TanhGelu.apply(x)  # type: ignore[no-untyped-call]
        compat.set_attributes(y, {MADE_BY: (tanh_gelu, x)})
        return y


def fuse_activations(model: nn.Module) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) in _TANH_GELUS:
                module.add_module(name, TanhGelu())


class _TanhGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return tanh_gelu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return tanh_gelu(ctx.saved_tensors[0], grad)
