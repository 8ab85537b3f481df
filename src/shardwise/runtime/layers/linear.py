"""One linear layer for every kind of weight: trained or frozen, resident, narrow or streamed."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise.kernels.linear import add_product, linear, reads_in_place, rough_linear
from shardwise.kernels.matrix import Matrix
from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.layers.trained_weight import StoredGradient, TrainedWeight
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Concatenated, Reordered
from shardwise.weights.sources import Move, TensorSource, Transposed

SUMS_IN_PLACE = "sums_in_place"
"""Marks a parameter whose `.grad` backward may add to directly, because it exists and no trainer hooks it."""
MADE_BY = "made_by"
"""Marks an activation that backward recomputes. It holds a cheap function and its input, which is saved anyway."""


class SourcedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return project(input, self.weight, self.bias, inputs_first=False)


class SourcedConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight, self.bias, inputs_first=True)


def use_sourced_linears(model: nn.Module) -> None:
    """Subclasses of these layers are left alone, as they may have a forward of their own."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = SourcedLinear
        elif type(module) is Conv1D:
            module.__class__ = SourcedConv1D
        elif hasattr(module, "cast_input_dtype_enabled"):
            # PEFT would widen an adapter's input for autocast to narrow again, and backward would keep that copy.
            vars(module)["cast_input_dtype_enabled"] = False
            if type(module).__name__ == "Linear" and not getattr(module, "lora_variant", None):
                vars(module)["forward"] = partial(_with_adapter, module)


def _with_adapter(layer: Any, x: Tensor) -> Tensor:
    """PEFT's LoRA layer, with one cast of the input for both products, and the scale applied at the low rank."""
    (name,), x = layer.lora_A.keys(), autocast_input(x)
    low_rank = layer.lora_A[name](layer.lora_dropout[name](x)) * layer.scaling[name]
    y: Tensor = layer.base_layer(x) + layer.lora_B[name](low_rank)
    return y


def autocast_input(x: Tensor) -> Tensor:
    """Layers that read the same input share its cast, for as long as backward keeps that."""
    kind = "cpu" if x.is_cpu or x.is_meta else x.device.type
    if not torch.is_autocast_enabled(kind) or x.dtype is (dtype := torch.get_autocast_dtype(kind)):
        return x
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x.to(dtype)
    version, earlier = vars(x).get("cast", (None, None))
    if version != x._version or (cast := earlier()) is None:
        cast = x.to(dtype)
        vars(x)["cast"] = x._version, weakref.ref(cast)
    narrow: Tensor = cast
    return narrow


def project(x: Tensor, weight: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
    x = autocast_input(x)
    if not torch.is_grad_enabled():
        return multiply(x, weight, bias, inputs_first=inputs_first)
    y: Tensor = _Projection.apply(x, weight, bias, inputs_first)  # type: ignore[no-untyped-call]
    return y


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
    """x times a weight of [in, out] or [out, in], with no gradient."""
    if not isinstance(weight, LazyWeight):
        return linear(x, weight.T if inputs_first else weight, bias)
    if (draft := weight.draft_in_use) is not None:
        if (whole := draft.operand) is not None and reads_in_place(x, whole):
            return rough_linear(x, whole, bias)
        return _by_source(x, draft, bias, False, _in_place)
    if weight.upcoming:
        untraced(_read_ahead, weight.upcoming)
    return _by_source(x, weight.source, bias, inputs_first, weight.move)


def _in_place(tile: Tensor) -> Tensor:
    return tile


def _read_ahead(sources: Sequence[TensorSource]) -> None:
    for source in sources:
        source.read_ahead()


def _by_source(x: Tensor, source: TensorSource, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
    if isinstance(source, Transposed):
        return _by_source(x, source.stored, bias, not inputs_first, move)
    if isinstance(source, PlusProduct):  # merging would cost more than the product itself
        return _by_source(x, source.base, bias, inputs_first, move).add_(untraced(_low_rank, x, source, inputs_first))
    if isinstance(source, Concatenated):
        return _by_members(x, source, bias, inputs_first, move)
    if isinstance(source, Reordered):
        order = source.order.to(x.device)
        if inputs_first:
            return _by_source(x.index_select(-1, order.argsort()), source.stored, bias, True, move)
        y = _by_source(x, source.stored, None, False, move).index_select(-1, order)
        return y if bias is None else y.add_(bias)
    whole = source.operand
    if whole is not None and _usable_whole(x, whole := whole.T if inputs_first else whole):
        return linear(x, whole, bias)
    return untraced(_sum_over_tiles if inputs_first else _side_by_side, x, source, bias, move)


def _by_members(x: Tensor, source: Concatenated, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
    if inputs_first:
        parts = [_by_source(x[..., at : at + each.length], each, None, True, move) for at, each in source.placed]
        y = sum(parts[1:], parts[0])
    else:
        y = torch.cat([_by_source(x, each, None, False, move) for each in source.members], -1)
    return y if bias is None else y.add_(bias)


def _usable_whole(x: Tensor, weight: Matrix) -> bool:
    if isinstance(weight, Tensor):
        return (weight.dtype, weight.device) == (x.dtype, x.device) or reads_in_place(x, weight)
    return weight.has_device_kernels or reads_in_place(x, weight)


def _low_rank(x: Tensor, source: PlusProduct, inputs_first: bool) -> Tensor:
    first, second = (source.left.T, source.right.T) if inputs_first else (source.right, source.left)
    return linear(linear(x, first.to(x.device)), second.to(x.device))


def _side_by_side(x: Tensor, source: TensorSource, bias: Tensor | None, move: Move) -> Tensor:
    y = x.new_empty((*x.shape[:-1], source.length))
    for start, tile in source.operands(move):
        outputs = slice(start, start + tile.shape[0])
        part = linear(x, tile, None if bias is None else bias[outputs])
        if tile.shape[0] == source.length:
            return part
        y[..., outputs] = part
    return y


def _sum_over_tiles(x: Tensor, source: TensorSource, bias: Tensor | None, move: Move) -> Tensor:
    total = None
    for start, tile in source.operands(move):
        part = linear(x[..., start : start + tile.shape[0]], tile.T, None if start else bias)
        total = part if total is None else total.float().add_(part)
    assert total is not None
    return total.to(x.dtype)


def outer_product(left: Tensor, right: Tensor) -> Tensor:
    """The sum over all rows of `left[row, :, None] * right[row, None, :]`: a weight's gradient."""
    return linear(left.flatten(0, -2).T, right.flatten(0, -2).T)


def add_outer_product(total: Tensor | StoredGradient, left: Tensor, right: Tensor, factor: float = 1.0) -> None:
    if isinstance(total, Tensor):
        add_product(total, left.flatten(0, -2).T, right.flatten(0, -2).T, factor)
    else:
        total.add_outer_product(left.flatten(0, -2), right.flatten(0, -2), factor)


def summed_gradient(weight: Tensor) -> Tensor | StoredGradient | None:
    """What a layer may add this weight's gradient to, without handing it to autograd."""
    if isinstance(weight, TrainedWeight):
        return weight.gradient
    return weight.grad if getattr(weight, SUMS_IN_PLACE, False) else None


class _Projection(torch.autograd.Function):
    """Saves the parameter itself for backward, and never a cast, a view or a tile of it.

    torch's own linear saves what it multiplied by. That would keep autocast's copy of every weight until backward,
    and under FSDP2 or ZeRO-3 the whole of a weight that the trainer has just released.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, inputs_first: bool) -> Tensor:
        ctx.remake, kept = getattr(x, MADE_BY, (None, x)) if x._version == 0 else (None, x)
        ctx.save_for_backward(kept if weight.requires_grad else None, weight)
        ctx.inputs_first = inputs_first
        ctx.total = summed_gradient(weight)
        return multiply(x, weight, bias, inputs_first=inputs_first).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        x = ctx.remake(x) if ctx.remake and wants_weight else x
        pair = (x, grad) if ctx.inputs_first else (grad, x)
        if ctx.total is not None:
            add_outer_product(ctx.total, *pair)
        return (
            multiply(grad, weight, None, inputs_first=not ctx.inputs_first) if wants_x else None,
            outer_product(*pair) if wants_weight and ctx.total is None else None,
            grad.flatten(0, -2).sum(0, dtype=torch.float32) if wants_bias else None,
            None,
        )
