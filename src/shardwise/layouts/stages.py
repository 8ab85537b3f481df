"""Runs a model that is split over devices, so that each can go on to the next micro-batch once it has passed one on.

Nothing is scheduled. The host queues one pass after another, and each device runs its share of them in that order.
They overlap for as long as the host reads nothing, no copy makes its sender wait, and no pass returns to a device.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise import compat
from shardwise.machine.capabilities import capabilities, sender, sent
from shardwise.runtime.layers.backward import with_backward
from shardwise.runtime.root import Root
from shardwise.sizes import MIB

_MOST_PINNED = 4 * MIB  # torch keeps the pinned memory that it has once used, and no plan counts it.


class Stages:
    """Makes every tensor follow a pass from device to device."""

    def __init__(self) -> None:
        self._arrivals: dict[tuple[torch.device, torch.device], Any] = {}
        """Has an otherwise idle stream on each receiver, for each sender."""
        self._copies: Any = None
        """Keeps what the blocks of one pass share, such as its positions, on each device."""

    def connect(self, root: Root, devices: Mapping[str, torch.device], input_device: torch.device) -> ExitStack:
        """Hooks the modules, which `devices` lists by name, until the result is closed."""
        hooks, modules = ExitStack(), dict(root.model.named_modules(remove_duplicate=False))
        if len(set(devices.values())) == 1:
            return hooks
        compat.attach(root, forward=partial(self._pass, root.forward))
        hooks.callback(compat.detach, root, "forward")
        blocks = [(unit.stack, name) for unit in root.structure.blocks for name in unit.modules]
        ends = {*dict(blocks).values(), *root.fast.follows} - {root.structure.head}
        stays = {root.structure.head, *(name for _, name in blocks)}
        for name in devices.keys() & modules.keys():
            module, device = modules[name], devices[name]
            hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, device), with_kwargs=True))
            # The model's own code makes its tensors on the input device. What comes before the blocks goes to them.
            if device != input_device and (name in ends or name not in stays):
                leave = _leading if name in ends else partial(sent, device=input_device)
                hooks.enter_context(module.register_forward_hook(partial(_leave, leave)))
        return hooks

    def _pass(self, forward: Callable[..., Any], work: Any) -> Any:
        token, self._copies = sender.set(sender.get() or self._send), WeakTensorKeyDictionary()
        try:
            return forward(work)
        finally:
            sender.reset(token)
            self._copies = None

    def _enter(self, device: torch.device, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        def follow(tensor: Tensor) -> Tensor:
            plain = tensor.as_subclass(Tensor) if isinstance(tensor, _Leading) else tensor
            if plain.device == device or self._copies is None:
                return sent(plain, device)
            copies, key = self._copies.setdefault(tensor, {}), (device, tensor._version)
            copies[key] = copy = copies[key] if key in copies else sent(plain, device)
            return copy

        return tree_map_only(Tensor, follow, (args, kwargs))

    def _send(self, tensor: Tensor, device: torch.device) -> Tensor:
        home = tensor.device
        return with_backward(partial(self._copy, device), lambda grad: [self._copy(home, grad)], tensor)

    def _copy(self, device: torch.device, tensor: Tensor) -> Tensor:
        """A plain copy would wait for all that the receiver has queued, and so would the device or host that sends."""
        abilities, module = capabilities(device), torch.get_device_module(device)
        if not abilities.streams or (tensor.is_cpu and not 0 < tensor.nbytes <= _MOST_PINNED):
            return tensor.to(device)
        if tensor.is_cpu:
            pinned = abilities.allocate_pinned(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
            return pinned.copy_(tensor).to(device, non_blocking=True)
        if (link := (tensor.device, device)) not in self._arrivals:
            self._arrivals[link] = module.Stream(device)
        with module.stream(self._arrivals[link]):
            copy = tensor.to(device)
        module.current_stream(device).wait_stream(self._arrivals[link])
        copy.record_stream(module.current_stream(device))
        return copy


class _Leading(Tensor):
    """The output of a stack stays on its device, and whatever the model's code combines it with is sent there."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        name = getattr(function, "__name__", "")
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        with torch._C.DisableTorchFunctionSubclass():
            device = next(each for each in tensors if is_in_place or isinstance(each, cls)).device
            args, kwargs = tree_map_only(Tensor, lambda each: each if each.is_cpu else sent(each, device), (args, kwargs))
            result = function(*args, **(kwargs or {}))
            return tree_map_only(Tensor, lambda each: _leading(each) if each.device == device else each, result)


def _leading(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(_Leading)


def _leave(change: Callable[[Tensor], Tensor], _module: nn.Module, _args: Any, output: Any) -> Any:
    return tree_map_only(Tensor, change, output)
