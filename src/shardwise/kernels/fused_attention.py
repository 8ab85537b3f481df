"""Fused attention for many queries: our C kernel, and those of torch's that stay fast when lengths keep changing."""

import ctypes
import inspect
from contextlib import nullcontext
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardwise.kernels.library import launch, takes, variant
from shardwise.machine.capabilities import capabilities

# cuDNN's kernel, the default on some GPUs, is left out because it builds a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FEWEST_QUERIES, _WIDEST_HEAD = 12, 264  # for the C kernel
_signature = cache(inspect.signature)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float = 0.0, **options: Any
) -> Tensor:
    with sdpa_kernel(_BACKENDS) if capabilities(query.device).fused_attention else nullcontext():
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout, **options)


def c_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor] | None:
    """Gives what `attention_with_sums` does, if no gradient is wanted. On AMD's CPUs, torch's own is much slower."""
    (rows, heads, queries, size), (key_heads, keys, value_size) = query.shape, value.shape[1:]
    bias = None if bias is None else bias.expand(rows, heads, queries, keys)
    given = [each for each in (query, key, value, bias) if each is not None]
    suits = queries >= _FEWEST_QUERIES and max(size, value_size) <= _WIDEST_HEAD and heads % key_heads == 0
    suits &= key.shape == (len(value), key_heads, keys, size) and len(value) == rows and not torch.is_grad_enabled()
    if not (suits and takes(*given) and variant() != "baseline" and {each.stride(3) for each in given[:3]} == {1}):
        return None
    out, sums = query.new_empty(rows, queries, heads, value_size), query.new_empty(rows, heads, queries)
    strides = (ctypes.c_int64 * 16)(*(stride for each in given for stride in each.stride()))
    sizes = rows, heads, key_heads, queries, keys, size, value_size, causal, torch.get_num_threads()
    launch("prompt_attention", query, key, value, bias, out, sums, strides, *sizes, scale)
    return out.transpose(1, 2), sums


def takes_varlen(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    suits = query.dtype.itemsize == 2 and size == value.shape[-1] <= 256 and size % 8 == 0
    return suits and capabilities(query.device).varlen_attention


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, *lengths: Any, scale: float) -> Tensor:
    """Causal, on [tokens, heads, size]. A sequence that has fewer queries than keys has its last ones."""
    from torch.nn.attention import varlen  # it is slow to import

    known = _signature(varlen.varlen_attn).parameters  # They differ between torch 2.11 and 2.13.
    options: dict[str, Any] = {"window_size": (-1, 0)} if "window_size" in known else {"is_causal": True}
    if (group := query.shape[1] // key.shape[1]) > 1:
        if "enable_gqa" in known:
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
