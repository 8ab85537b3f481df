"""The operations on activations that are fused into one pass over memory. Autograd tracks none of them."""

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import launch, takes

_WIDEST_VECTOR = 16
_LEVELS = 1 << 24
_WORD = (1 << 32) - 1


def tanh_gelu(x: Tensor, grad: Tensor | None = None) -> Tensor:
    """GELU of x, in its tanh form. Given the output's gradient `grad`, it returns that of x instead."""
    if grad is not None and (grad.shape, grad.dtype) != (x.shape, x.dtype):
        raise ValueError(f"a gradient of {tuple(grad.shape)} does not suit an input of {tuple(x.shape)}")
    if takes(x):
        y, grad = x.new_empty(x.shape), None if grad is None else grad.contiguous()
        launch("gelu", x.contiguous(), grad, y, x.numel(), torch.get_num_threads())
        return y
    if grad is None:
        return functional.gelu(x, approximate="tanh")
    slope: Tensor = torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
    return slope


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, *, centred: bool) -> Tensor:
    """Layer norm if `centred`, and otherwise RMS norm, over the last dimension."""
    width, tensors = x.shape[-1], (weight,) if bias is None else (weight, bias)
    if any(each.shape != (width,) for each in tensors):
        raise ValueError(f"a norm of {tuple(weight.shape)} does not suit an input of {tuple(x.shape)}")
    if takes(x, *tensors) and width % _WIDEST_VECTOR == 0:
        y, bias = x.new_empty(x.shape), None if bias is None else bias.contiguous()
        sizes = x.numel() // width, width, centred, torch.get_num_threads()
        launch("norm", x.contiguous(), weight.contiguous(), bias, y, *sizes, epsilon)
        return y
    if centred:
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon)
    y = functional.rms_norm(x, weight.shape, weight, epsilon)
    return y if bias is None else y + bias


def log_sum_exp(x: Tensor) -> Tensor:
    """The softmax's normaliser for each row. Where torch gives an infinity, this may give NaN instead."""
    rows, length = x.shape
    if not takes(x) or length < _WIDEST_VECTOR:
        return x.logsumexp(1)
    y = x.new_empty(rows)
    launch("log_sum_exp", x.contiguous(), y, rows, length, torch.get_num_threads())
    return y


def seeded_dropout(x: Tensor, rate: float, seed: int, first: int = 0) -> Tensor:
    """The mask is computed from the seed, so that it need not be stored. x begins at its element `first`."""
    if not (0 <= rate < 1 and 0 <= seed <= _WORD):
        raise ValueError(f"cannot drop at the rate {rate} with the seed {seed}")
    if x.is_meta:
        return torch.empty_like(x)
    threshold, scale, seed = round(rate * _LEVELS), 1 / (1 - rate), (first * 0x9E3779B1 + seed) & _WORD
    if takes(x):
        y = x.new_empty(x.shape)
        launch("dropout", x.contiguous(), y, x.numel(), seed, threshold, torch.get_num_threads(), scale)
        return y
    hashes = torch.arange(x.numel(), device=x.device).mul_(0x9E3779B1).add_(seed).bitwise_and_(_WORD)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        hashes.bitwise_xor_(hashes >> shift).mul_(factor).bitwise_and_(_WORD)
    return x * ((hashes >= threshold << 8).view(x.shape) * scale).to(x.dtype)
