"""One linear layer for every kind of weight: trained or frozen, resident, narrow or streamed."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from shardwise.checkpoint.sources import MemoryTensor, TensorSource, Transposed
from shardwise.kernels.linear import linear, reads_in_place
from shardwise.model.lazy_weight import LazyWeight

_BAND_NUMBERS = 1 << 20


class SourcedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return project(input, self.weight, self.bias, inputs_first=False)


class SourcedConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight, self.bias, inputs_first=True)


def use_sourced_linears(model: nn.Module) -> None:
    """Subclasses with a forward of their own are left alone."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = SourcedLinear
        elif type(module) is Conv1D:
            module.__class__ = SourcedConv1D


def autocast_input(x: Tensor) -> Tensor:
    kind = "cpu" if x.is_cpu or x.is_meta else x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def project(x: Tensor, weight: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
    x = autocast_input(x)
    if not torch.is_grad_enabled():
        return multiply(x, weight, bias, inputs_first=inputs_first)
    if x.is_cpu or isinstance(weight, LazyWeight):
        y: Tensor = _Projection.apply(x, weight, bias, inputs_first)  # type: ignore[no-untyped-call]
        return y
    return functional.linear(x, weight.T if inputs_first else weight, bias)


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
    """x times a weight of [in, out] or [out, in], with no gradient."""
    if not isinstance(weight, LazyWeight):
        return linear(x, weight.T if inputs_first else weight, bias)
    source = weight.source
    if isinstance(source, Transposed):
        source, inputs_first = source.stored, not inputs_first
    if isinstance(source, MemoryTensor) and _usable_whole(x, source.tensor):
        return linear(x, source.tensor.T if inputs_first else source.tensor, bias)
    return _sum_over_tiles(x, source, bias) if inputs_first else _side_by_side(x, source, bias)


def _usable_whole(x: Tensor, weight: Tensor) -> bool:
    return reads_in_place(x, weight) or (weight.dtype, weight.device) == (x.dtype, x.device)


def _side_by_side(x: Tensor, source: TensorSource, bias: Tensor | None) -> Tensor:
    y = x.new_empty((*x.shape[:-1], source.length))
    for start, tile in source.tiles():
        outputs = slice(start, start + len(tile))
        part = linear(x, tile.to(x.device), None if bias is None else bias[outputs])
        if len(tile) == source.length:
            return part
        y[..., outputs] = part
    return y


def _sum_over_tiles(x: Tensor, source: TensorSource, bias: Tensor | None) -> Tensor:
    total = None
    for start, tile in source.tiles():
        part = linear(x[..., start : start + len(tile)], tile.to(x.device).T, None if start else bias)
        total = part if total is None else total.float().add_(part)
    assert total is not None
    return total.to(x.dtype)


def outer_product(left: Tensor, right: Tensor) -> Tensor:
    """The sum over all rows of `left[row, :, None] * right[row, None, :]`: a weight's gradient."""
    return linear(left.flatten(0, -2).T, right.flatten(0, -2).T)


def add_outer_product(total: Tensor, left: Tensor, right: Tensor, factor: float) -> None:
    """In bands, so that no second matrix of the total's size is made."""
    rows = max(_BAND_NUMBERS // total.shape[1], 1)
    for first in range(0, len(total), rows):
        total[first : first + rows].add_(outer_product(left[..., first : first + rows], right), alpha=factor)


class _Projection(torch.autograd.Function):
    """Keeps only the weight's handle for backward, which asks for the tiles again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, inputs_first: bool) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.inputs_first = inputs_first
        return multiply(x, weight, bias, inputs_first=inputs_first).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        pair = (x, grad) if ctx.inputs_first else (grad, x)
        return (
            multiply(grad, weight, None, inputs_first=not ctx.inputs_first) if wants_x else None,
            outer_product(*pair) if wants_weight else None,
            grad.flatten(0, -2).sum(0, dtype=torch.float32) if wants_bias else None,
            None,
        )
