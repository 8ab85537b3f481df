"""Supports experts that are separate modules, as in Switch and NLLB-MoE, under the trainers that shard gradients.

A process runs only the experts that its own tokens choose. FSDP2 and ZeRO pack gradients as backward produces them,
so unless every process produces the same ones in the same order, one expert is given another's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.runtime.root import Root


def blocks_with_separate_experts(root: Root) -> list[nn.Module]:
    blocks = dict.fromkeys(root.model.get_submodule(name) for unit in root.structure.blocks for name in unit.modules)
    return [block for block in blocks if any(_holds_experts(*each) for each in block.named_modules())]


def _holds_experts(name: str, module: nn.Module) -> bool:
    return name.endswith("experts") and isinstance(module, nn.ModuleList | nn.ModuleDict)


def reach_every_expert(root: Root) -> None:
    """Makes backward give a gradient to each trained weight of these blocks, in one order, whether or not it ran."""
    for block in blocks_with_separate_experts(root):
        block.forward = partial(_reaching_weights, block, block.forward)


def _reaching_weights(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    hidden, *others = args or [kwargs.pop("hidden_states")]
    if torch.is_grad_enabled():
        for weight in block.parameters():
            if weight.requires_grad:
                hidden = with_zero_gradient(hidden, weight)
    return forward(hidden, *others, **kwargs)


def with_zero_gradient(value: Tensor, weight: Tensor) -> Tensor:
    """Returns `value`, made to depend on `weight`. The weight's gradient is complete only after the value's is."""
    linked: Tensor = _ZeroGradient.apply(value, weight)  # type: ignore[no-untyped-call]
    return linked


class _ZeroGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor) -> Tensor:
        ctx.zeros = weight.new_zeros(()).expand(weight.shape)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.zeros
