"""Gives linear layers a forward for any weight: trained or frozen, resident, narrow or streamed."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.kernels.linear import add_product, linear
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.runtime.layers.trained_weight import StoredGradient, TrainedWeight
from shardwise.weights.derived import lora_update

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


def use_own_adapter_layers(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            # PEFT would widen an adapter's input for autocast to narrow again, and backward would keep that copy.
            compat.attach(module, cast_input_dtype_enabled=False)
            if type(module).__name__ == "Linear" and not getattr(module, "lora_variant", None):
                compat.attach(module, forward=partial(_with_adapter, module))


def _with_adapter(layer: Any, x: Tensor) -> Tensor:
    """Computes PEFT's LoRA layer with one cast of the input for both products."""
    (name,), x = layer.lora_A.keys(), autocast_input(x)
    update = lora_update(layer.lora_dropout[name](x), layer.lora_A[name], layer.lora_B[name], layer.scaling[name])
    y: Tensor = layer.base_layer(x) + update
    return y


def autocast_input(x: Tensor) -> Tensor:
    """Casts x for autocast. Layers with the same input share one copy while it is alive."""
    kind = "cpu" if x.is_cpu or x.is_meta else x.device.type
    if not torch.is_autocast_enabled(kind) or x.dtype is (dtype := torch.get_autocast_dtype(kind)):
        return x
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x.to(dtype)
    version, earlier = vars(x).get("cast", (None, None))
    if version != x._version or (cast := earlier()) is None:
        cast = x.to(dtype)
        compat.attach(x, cast=(x._version, weakref.ref(cast)))
    narrow: Tensor = cast
    return narrow


def project(x: Tensor, weight: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
    x = autocast_input(x)
    if not torch.is_grad_enabled():
        return multiply(x, weight, bias, inputs_first=inputs_first)
    y: Tensor = _Projection.apply(x, weight, bias, inputs_first)  # type: ignore[no-untyped-call]
    return y


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, *, inputs_first: bool) -> Tensor:
    """Multiplies x by a weight of [in, out] or [out, in]. Autograd does not track it."""
    if isinstance(weight, LazyWeight):
        return weight.project(x, bias, inputs_first)
    return linear(x, weight.T if inputs_first else weight, bias)


def add_outer_product(total: Tensor | StoredGradient, left: Tensor, right: Tensor, factor: float = 1.0) -> None:
    if isinstance(total, Tensor):
        add_product(total, left.flatten(0, -2).T, right.flatten(0, -2).T, factor)
    else:
        total.add_outer_product(left.flatten(0, -2), right.flatten(0, -2), factor)


def summed_gradient(weight: Tensor) -> Tensor | StoredGradient | None:
    """Returns the gradient that a layer may add to in place, bypassing autograd."""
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
        left, right = (x, grad) if ctx.inputs_first else (grad, x)
        if ctx.total is not None:
            add_outer_product(ctx.total, left, right)
        return (
            multiply(grad, weight, None, inputs_first=not ctx.inputs_first) if wants_x else None,
            linear(left.flatten(0, -2).T, right.flatten(0, -2).T) if wants_weight and ctx.total is None else None,
            grad.flatten(0, -2).sum(0, dtype=torch.float32) if wants_bias else None,
            None,
        )
