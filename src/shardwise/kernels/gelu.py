"""GELU in its tanh form, and its gradient. Autograd tracks neither."""

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import launch, takes


def tanh_gelu(x: Tensor, grad: Tensor | None = None) -> Tensor:
    """GELU of x. Given the output's gradient `grad`, it returns the gradient with respect to x instead."""
    if grad is not None and (grad.shape, grad.dtype) != (x.shape, x.dtype):
        raise ValueError(f"a gradient of {tuple(grad.shape)} does not suit an input of {tuple(x.shape)}")
    if not takes(x):
        return torch_tanh_gelu(x, grad)
    y = x.new_empty(x.shape)
    launch("gelu", x.contiguous(), None if grad is None else grad.contiguous(), y, x.numel(), torch.get_num_threads())
    return y


def torch_tanh_gelu(x: Tensor, grad: Tensor | None = None) -> Tensor:
    if grad is None:
        return functional.gelu(x, approximate="tanh")
    slope: Tensor = torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
    return slope
