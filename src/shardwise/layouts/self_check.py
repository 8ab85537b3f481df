"""Compares each of an accelerator's fast paths once with the plain one, and turns off any that differs or raises."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardwise.errors import first_line
from shardwise.kernels.fused_attention import attention_with_sums, fused_attention, varlen_attention
from shardwise.kernels.gpu.products import gated, routed, stacked
from shardwise.kernels.int8_cache import quantised
from shardwise.kernels.slot_lookup import SlotLookup, lookup_table
from shardwise.kernels.step_attention import StepAttention
from shardwise.layouts.prefetch import TilePrefetcher, lock_pages
from shardwise.machine.capabilities import TABLE, capabilities, current_device, is_out_of_memory
from shardwise.machine.devices import HOST, supports_bfloat16
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import MemoryTensor, TensorSource

logger = logging.getLogger(__name__)

Both = tuple[Tensor, Tensor]
"""What the fast path gave, and what it should have."""
_TOLERANCE = 0.03  # of the norm, which allows for bfloat16
_checked: set[object] = set()


def check_device_kernels(device: str) -> None:
    """A path that fails on one device is turned off on all of its kind."""
    for name, check in CHECKS.items():
        _judge(name, check, device)
    _judge("varlen_attention", _with_sums, device, "with sums")


def check_products(device: str, sources: Iterable[TensorSource], dtype: torch.dtype, *, grouped: bool) -> None:
    """Checks the kernels of each format among these weights. A mixture needs the `grouped` ones too."""
    samples: dict[str, TensorSource] = {"plain": MemoryTensor(_numbers(48, 64).to(dtype))} if grouped else {}
    for source in sources if capabilities(device).packed_products else ():
        samples |= {each.name: each for each in source.walk() if isinstance(each, PackedSource) and each.has_numbers}
    for name, sample in samples.items():
        _judge("packed_products", partial(_products, sample, dtype, grouped), device, name, dtype, grouped)


def _judge(name: str, check: Callable[[str], Both], device: str, *case: object) -> None:
    if device == HOST or (name, device, case) in _checked or not getattr(capabilities(device), name):
        return
    known = name == "varlen_attention" and not supports_bfloat16(device)  # its kernel needs a card as new as that
    if known or (fault := _fault(check, device)):
        off: dict[str, Any] = {name: False}
        TABLE[torch.device(device).type] = replace(capabilities(device), **off)
        if not known:
            logger.warning("The fast path %s is turned off, as on %s it %s. That is slower.", name, device, fault)
    _checked.add((name, device, case))


def _fault(check: Callable[[str], Both], device: str) -> str | None:
    try:
        with current_device(device), torch.enable_grad():
            found, expected = (each.detach().cpu().float() for each in check(device))
    except Exception as error:  # a driver or another version of torch can raise anything
        if is_out_of_memory(error):
            raise
        return f"raised {type(error).__name__}: {first_line(error)}"
    agrees = (found - expected).norm() <= _TOLERANCE * expected.norm()
    return None if agrees else "gave other numbers than the plain one"


def _numbers(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().float()


def _with_gradients(function: Callable[..., Tensor], inputs: list[Tensor], device: str, dtype: torch.dtype) -> Tensor:
    given = [each.to(device, dtype, copy=True).requires_grad_() for each in inputs]
    output = function(*given)
    gradients = torch.autograd.grad(output, given, _numbers(*output.shape).to(output))
    return torch.cat([each.flatten().cpu().float() for each in (output, *gradients)])


def _plain_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """On [heads, tokens, size]. The queries are the last tokens."""
    key, value = (each.repeat_interleave(len(query) // len(key), 0) for each in (key, value))
    hidden = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).triu(1 + key.shape[1] - query.shape[1])
    return (query @ key.mT * 0.2).masked_fill(hidden, -torch.inf).softmax(-1) @ value


def _attention(device: str) -> Both:
    def fused(*inputs: Tensor) -> Tensor:
        query, key, value = (each[None] for each in inputs)
        return fused_attention(query, key, value, None, is_causal=True, scale=0.2)[0]

    inputs = list(_numbers(3, 2, 9, 16))
    found = _with_gradients(fused, inputs, device, torch.float16)
    return found, _with_gradients(_plain_attention, inputs, HOST, torch.float32)


def _varlen(device: str) -> Both:
    """Two sequences with grouped heads. The second has more keys than queries."""

    def packed(*inputs: Tensor) -> Tensor:
        ends = torch.tensor([[0, 5, 8], [0, 5, 12]], dtype=torch.int32).to(device)
        query, key, value = inputs
        return varlen_attention(query, key, value, *ends, 5, 7, scale=0.2)

    def apart(*inputs: Tensor) -> Tensor:
        halves = ((each.transpose(0, 1)[:, part] for each in inputs) for part in (slice(5), slice(5, None)))
        return torch.cat([_plain_attention(*half) for half in halves], 1).transpose(0, 1)

    inputs = [_numbers(8, 4, 16), *_numbers(2, 12, 2, 16)]
    return _with_gradients(packed, inputs, device, torch.bfloat16), _with_gradients(apart, inputs, HOST, torch.float32)


def _with_sums(device: str) -> Both:
    def flattened(device: str) -> Tensor:
        query, key, value = (_numbers(1, heads, 5, 16).to(device, torch.bfloat16) for heads in (4, 2, 2))
        return torch.cat([each.flatten() for each in attention_with_sums(query, key, value, None, True, 0.2) or ()])

    return flattened(device), flattened(HOST)


def _step_attention(device: str) -> Both:
    """One row of two tiles, with grouped heads, in half precision and in 8 bits."""
    table = torch.from_numpy(lookup_table([np.arange(2, 72)], 70, 1, 2))
    query, stored = _numbers(4, 1, 16), _numbers(72, 2, 32)
    attention = StepAttention(SlotLookup(table.to(device), 1, 70, 72), None)
    given, caches = query.transpose(0, 1).to(device), (stored.half(), quantised(stored))
    found = torch.cat([attention(given, each.to(device), 16, 0.2, None, None) for each in caches])
    return found, _plain_attention(query, *stored[2:].transpose(0, 1).chunk(2, 2))[:, 0].expand_as(found)


def _products(source: TensorSource, dtype: torch.dtype, grouped: bool, device: str) -> Both:
    """Two copies of the first tile serve as two experts. Each kernel's result counts alike, whatever its size."""
    copies = [[next(source.operands(lambda tile: tile.to(device)))[1]] for _ in range(2)]  # No stack keeps them alive.
    if (stack := stacked(copies, None)) is None:  # torch has this matrix anyway.
        return torch.ones(()), torch.ones(())
    wide = next(source.operands(Tensor.cpu))[1].to(torch.float32)
    x, grad, chosen = _numbers(40, wide.shape[1]), _numbers(40, len(wide)), torch.arange(40, device=device) % 2
    given, y, alone = x.to(device, dtype), x @ wide.T, replace(stack, distances=None)
    pairs = [(alone.dequantised(dtype), wide), *((alone.product(given[:n]), y[:n]) for n in (1, 3))]
    if grouped:
        pairs += [(stack.product(given[:n], None, *routed(chosen[:n], 2)), y[:n]) for n in (2, 40)]
        pairs += [(replace(stack, transposed=True).product(grad.to(given), None, *routed(chosen, 2)), grad @ wide)]
        pairs += [(gated(given, 2, 1.0, 0.0, torch.inf, 0.0), functional.silu(x[:, ::2]) * x[:, 1::2])]
    errors = torch.stack([(found.cpu() - plain).norm() / (plain.norm() + 1e-9) for found, plain in pairs])
    return 1 + errors.max(), torch.ones(())


def _norm(device: str) -> Both:
    inputs = [_numbers(3, 32), _numbers(32)]
    fused = _with_gradients(lambda x, w: functional.rms_norm(x, (32,), w, 1e-5), inputs, device, torch.float32)
    plain = _with_gradients(lambda x, w: w * x * (x.square().mean(1, True) + 1e-5).rsqrt(), inputs, HOST, torch.float32)
    return fused, plain


def _optimizer(device: str) -> Both:
    fused, plain = (torch.zeros(32, device=each, requires_grad=True) for each in (device, HOST))
    for weight in (fused, plain):
        weight.grad = _numbers(32).to(weight)
        torch.optim.AdamW([weight], fused=weight is fused, foreach=False).step()
    return fused, plain


def _streams(device: str) -> Both:
    """Tiles in turn through both buffers, staged and from locked pages."""
    staged, in_place = _numbers(3, 256), _numbers(4, 256)
    prefetcher, locked = TilePrefetcher(device, 1024), MemoryTensor(in_place)
    lock_pages(locked, device)
    arrived = torch.stack([prefetcher.to_device(tile).clone() for tile in (*staged, *in_place)]).cpu()
    return arrived, torch.cat([staged, in_place])


CHECKS: dict[str, Callable[[str], Both]] = {
    "fused_attention": _attention,
    "varlen_attention": _varlen,
    "step_attention": _step_attention,
    "fused_norm": _norm,
    "fused_optimizer": _optimizer,
    "streams": _streams,
}
"""By field of `Capabilities`. A graph is compared with its own first step, in `CudaGraphs`."""
