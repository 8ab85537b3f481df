"""Gives each token of a pass the update of its own adapter, where many adapters share one base."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor, nn

from shardwise.kernels.library import launch, takes
from shardwise.kernels.linear import linear
from shardwise.kernels.matrix import PLAIN_DTYPES
from shardwise.machine.capabilities import sent
from shardwise.machine.process import setting
from shardwise.model.lora.mixing import LoraStack
from shardwise.weights.derived import lora_update

_numbers = ContextVar[Tensor | None]("adapters", default=None)


def using_adapters(numbers: Tensor | None) -> AbstractContextManager[None]:
    """Inside this block a pass uses these adapters: one for each token, for each row, or for all. 0 is the base.

    The layers never read the numbers in Python, so a recorded step follows them when it is replayed.
    """
    return setting(_numbers, numbers if numbers is None else numbers.flatten().contiguous())


def hook_adapters(model: nn.Module) -> bool:
    """Makes each layer add its adapters' updates, and returns whether the model has any."""
    stacks = [(layer, each) for layer in model.modules() for each in layer.children() if isinstance(each, LoraStack)]
    for layer, stack in stacks:
        layer.register_forward_hook(partial(_add_updates, stack))
    return bool(stacks)


def _add_updates(stack: LoraStack, _layer: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
    x, numbers = inputs[0], _numbers.get()
    if numbers is None or not x.numel():
        return y
    down, up, rows = stack.down, stack.up, x.numel() // x.shape[-1]
    assert rows % len(numbers) == 0, "a layer's input does not match the pass's adapters"
    if takes(x, y) and y.is_contiguous() and up.dtype is down.dtype in PLAIN_DTYPES:
        sizes = rows, rows // len(numbers), x.shape[-1], y.shape[-1], len(down), PLAIN_DTYPES.index(down.dtype)
        tensors = x.contiguous(), numbers.cpu(), down, up, stack.owners, stack.scales, y
        launch("lora_rows", *tensors, *sizes, torch.get_num_threads())
        return y
    # Two products serve all adapters, because each token's scale is zero at the ranks of the others.
    scales = torch.where(sent(numbers, x.device)[:, None, None] == stack.owners, stack.scales, 0)
    runs = x.reshape(len(numbers), -1, x.shape[-1])
    update = lora_update(runs, lambda x: linear(x, down).mul_(scales), partial(linear, weight=up.T))
    return y.add_(update.view(y.shape))
