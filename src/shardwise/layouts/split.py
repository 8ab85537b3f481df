"""Runs a model whose blocks are on several devices: every tensor argument follows a block to its device."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardwise.runtime.root import Root


def connect(root: Root, devices: Mapping[str, torch.device], input_device: torch.device) -> ExitStack:
    """Hooks the modules named in `devices`. Closing the result unhooks them."""
    hooks = ExitStack()
    if len(set(devices.values())) == 1:
        return hooks
    modules = dict(root.model.named_modules(remove_duplicate=False))
    blocks = [(unit.stack, name) for unit in root.structure.blocks for name in unit.modules]
    # A block's output stays on its device for the next block, and the head's stays too. Other outputs, including
    # that of a stack's last block, go back to the input device, where the model's code between the blocks runs.
    stays = {name for _, name in blocks} - set(dict(blocks).values()) | {root.structure.head}
    for name, device in devices.items():
        if name in modules:
            hooks.enter_context(modules[name].register_forward_pre_hook(partial(_enter, device), with_kwargs=True))
            if name not in stays and device != input_device:
                hooks.enter_context(modules[name].register_forward_hook(partial(_leave, input_device)))
    return hooks


def _enter(device: torch.device, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))


def _leave(device: torch.device, _module: nn.Module, _args: Any, output: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), output)
