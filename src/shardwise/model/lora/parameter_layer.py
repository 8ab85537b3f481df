"""LoRA on a bare parameter, such as a stack of experts or a router's matrix, which is no layer for PEFT to replace."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import compat


class ParameterLora(nn.Module):
    """The update is `scale * left @ right`, for each expert if the parameter is a stack."""

    def __init__(self, shape: torch.Size, rank: int, scale: float) -> None:
        super().__init__()
        *experts, rows, columns = shape
        self.left = nn.Parameter(torch.empty(*experts, rows, rank, device="meta"))
        self.right = nn.Parameter(torch.empty(*experts, rank, columns, device="meta"))
        self.scale = scale


def lora_of(module: nn.Module, name: str) -> ParameterLora | None:
    lora = module._modules.get(f"lora_{name}")
    return lora if isinstance(lora, ParameterLora) else None


def attach_lora(module: nn.Module, name: str, rank: int, scale: float) -> None:
    """Our experts apply a stack's update themselves. A single matrix is given to its module with the update added."""
    shape = module.get_parameter(name).shape
    lora = ParameterLora(shape, rank, scale)
    module.add_module(f"lora_{name}", lora)
    if len(shape) == 2:
        compat.attach(module, forward=partial(_with_update, module, name, lora, module.forward))


def _with_update(
    module: Any, name: str, lora: ParameterLora, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    frozen: Tensor = module._parameters[name]
    module._parameters[name] = frozen + (lora.scale * lora.left @ lora.right).to(frozen.dtype)
    try:
        return forward(*args, **kwargs)
    finally:
        module._parameters[name] = frozen
