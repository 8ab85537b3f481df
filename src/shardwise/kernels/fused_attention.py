"""torch's fused attention, restricted to the kernels that stay fast when sequence lengths keep changing."""

import inspect
from contextlib import nullcontext
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise.machine.capabilities import capabilities

# cuDNN's kernel, the default on some GPUs, is left out because it builds a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_signature = cache(inspect.signature)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float = 0.0, **options: Any
) -> Tensor:
    with sdpa_kernel(_BACKENDS) if capabilities(query.device).fused_attention else nullcontext():
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout, **options)


def takes_varlen(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    suits = query.dtype.itemsize == 2 and size == value.shape[-1] <= 256 and size % 8 == 0
    return suits and capabilities(query.device).varlen_attention


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, *lengths: Any, scale: float) -> Tensor:
    """Causal, on [tokens, heads, size]. A sequence that has fewer queries than keys has its last ones."""
    from torch.nn.attention import varlen  # it is slow to import

    takes = _signature(varlen.varlen_attn).parameters  # They differ between torch 2.11 and 2.13.
    options: dict[str, Any] = {"window_size": (-1, 0)} if "window_size" in takes else {"is_causal": True}
    if (group := query.shape[1] // key.shape[1]) > 1:
        if "enable_gqa" in takes:
            options["enable_gqa"] = True
        else:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return cast(Tensor, varlen.varlen_attn(query, key, value, *lengths, scale=scale, **options))


def attention_with_sums(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor] | None:
    """Gives each query's log-sum-exp beside its result, or None if no fused kernel takes these."""
    size, aten = value.shape[-1], torch.ops.aten
    if size < key.shape[-1]:  # The kernels need keys and values of one size, and zeros change nothing.
        value = functional.pad(value, (0, key.shape[-1] - size))
    if query.is_cpu and size <= key.shape[-1]:
        found = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=bias, scale=scale
        )
    elif bias is None and takes_varlen(query, value):
        found = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scale)
    else:
        return None
    return found[0][..., :size], found[1]
