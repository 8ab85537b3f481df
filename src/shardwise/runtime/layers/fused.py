"""Swaps activations and norms that are spelt out in Python for one kernel: ours, or torch's norm on a GPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise import compat
from shardwise.kernels.activations import norm, tanh_gelu
from shardwise.kernels.library import takes
from shardwise.machine.capabilities import capabilities
from shardwise.runtime.layers.backward import with_backward
from shardwise.runtime.layers.linear import MADE_BY


class TanhGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return tanh_gelu(x)
        y = with_backward(tanh_gelu, lambda grad, x: [tanh_gelu(x, grad)], x, saves=True)
        compat.set_attributes(y, {MADE_BY: (tanh_gelu, x)})
        return y


def fuse_norms(model: nn.Module) -> None:
    is_rms: dict[type, bool] = {}
    for module in model.modules():
        if getattr(module._parameters.get("weight"), "ndim", 0) != 1:
            continue
        if type(module) is nn.LayerNorm:
            compat.attach(module, forward=partial(_forward, module, module.eps, True))
        elif isinstance(epsilon := getattr(module, "variance_epsilon", None), float):
            if type(module) not in is_rms:
                is_rms[type(module)] = _is_rms_norm(module, epsilon)
            if is_rms[type(module)]:
                compat.attach(module, forward=partial(_forward, module, epsilon, False))


def _is_rms_norm(module: nn.Module, epsilon: float) -> bool:
    """Each family has its own norm class, and some differ, so this compares its output with a true RMS norm's."""
    if list(module.state_dict()) != ["weight"]:
        return False
    weight = torch.linspace(-1, 2, len(module.get_parameter("weight")))
    x = (weight.cos() + torch.arange(2.0)[:, None]) * epsilon**0.5
    try:
        found = torch.func.functional_call(module, {"weight": weight}, (x[None],))
        return torch.allclose(found, torch.rms_norm(x, weight.shape, weight, epsilon), atol=1e-6)
    except (TypeError, ValueError, RuntimeError, AttributeError):  # it wants other arguments or shapes
        return False


def _forward(module: Any, epsilon: float, centred: bool, /, *args: Any, **kwargs: Any) -> Any:
    weight = module.weight
    if len(args) == 1 and not kwargs:
        x: Tensor = args[0]
        fusable = not centred and x.dtype is weight.dtype and capabilities(x.device).fused_norm
        if fusable and x.dtype is torch.float32:
            return functional.rms_norm(x, weight.shape, weight, epsilon)
        if fusable and not torch.is_autocast_enabled(x.device.type):
            return weight * functional.rms_norm(x, weight.shape, None, epsilon)  # it rounds where transformers does
        if not torch.is_grad_enabled() and takes(x, weight):
            return norm(x, weight, module._parameters.get("bias"), epsilon, centred=centred)
    return type(module).forward(module, *args, **kwargs)
