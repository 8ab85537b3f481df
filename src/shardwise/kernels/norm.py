"""Layer norm and RMS norm over the last dimension. Autograd tracks neither."""

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import launch, takes

_WIDEST_VECTOR = 16


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Tensor:
    width, tensors = x.shape[-1], (weight,) if bias is None else (weight, bias)
    if any(each.shape != (width,) for each in tensors):
        raise ValueError(f"a norm of {tuple(weight.shape)} does not suit an input of {tuple(x.shape)}")
    if not takes(x, *tensors) or width % _WIDEST_VECTOR:
        return torch_norm(x, weight, bias, epsilon, centred=centred)
    y, bias = x.new_empty(x.shape), None if bias is None else bias.contiguous()
    sizes = x.numel() // width, width, centred, torch.get_num_threads()
    launch("norm", x.contiguous(), weight.contiguous(), bias, y, *sizes, epsilon)
    return y


def torch_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Tensor:
    if centred:
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)
    y = functional.rms_norm(x, weight.shape, weight, epsilon)
    return y if bias is None else y + bias
