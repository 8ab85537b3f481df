"""Runs a model that is split over devices, so that each can go on to the next micro-batch once it has passed one on.

Nothing is scheduled. The host queues one pass after another, and each device runs its share of them in that order.
They overlap for as long as the host reads nothing, no copy makes its sender wait, and no pass returns to a device.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from shardwise import compat
from shardwise.kernels.replay.cuda_graph import host_turn
from shardwise.machine.capabilities import capabilities, sender, sent, side_stream
from shardwise.machine.process import setting
from shardwise.runtime.layers.backward import with_backward
from shardwise.runtime.root import Root
from shardwise.sizes import MIB

_MOST_PINNED = MIB  # torch keeps the pinned memory that it has once used, and no plan counts it.


def connect_stages(root: Root, devices: Mapping[str, torch.device], home: torch.device) -> ExitStack:
    """Makes tensors follow a pass to each module's device, until the result is closed. Inputs arrive at `home`."""
    hooks, modules, structure = ExitStack(), dict(root.model.named_modules(remove_duplicate=False)), root.structure
    if len(set(devices.values())) == 1:
        return hooks
    compat.attach(root, forward=partial(_pass, root.forward))
    hooks.callback(compat.detach, root, "forward")
    stacks = {name: unit.stack for unit in structure.blocks for name in unit.modules}
    ends = {stack: name for name, stack in stacks.items()}.values()
    for name in devices.keys() & modules.keys():
        module, is_norm = modules[name], all(each.ndim < 2 for each in modules[name].parameters())
        enter = partial(_enter, partial(_moved, devices[name], is_norm))
        hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
        # The model's own code makes its tensors at home, so what comes before the blocks goes there.
        if devices[name] != home and name != structure.head and (name in ends or name not in stacks):
            leave = _leading if name in ends else partial(_moved, home, True)
            hooks.enter_context(module.register_forward_hook(partial(_leave, leave)))
    return hooks


def _enter(change: Callable[[Tensor], Tensor], _module: object, args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, change, (args, kwargs))


def _leave(change: Callable[[Tensor], Tensor], _module: object, _args: Any, output: Any) -> Any:
    return tree_map_only(Tensor, change, output)


def _pass(forward: Callable[..., Any], work: Any) -> Any:
    """What the blocks of a pass share, such as its positions, is copied once to each device."""
    copies: dict[Tensor, dict[torch.device, Tensor]] = WeakTensorKeyDictionary()  # type: ignore[assignment]

    def send(tensor: Tensor, device: torch.device) -> Tensor:
        own, source = {} if tensor.is_cpu else copies.setdefault(tensor, {}), tensor.device
        if device not in own:
            own[device] = with_backward(partial(_copy, device), lambda grad: [_copy(source, grad)], tensor)
        return own[device]

    with setting(sender, send):
        return forward(work)


def _copy(device: torch.device, tensor: Tensor) -> Tensor:
    """A plain copy would wait for all that the receiver has queued, and so would the device or host that sends."""
    if not capabilities(device).streams or (tensor.is_cpu and not 0 < tensor.nbytes <= _MOST_PINNED):
        return tensor.to(device)
    if not tensor.is_cpu:
        return host_turn(partial(_across, device, tensor))
    pinned = capabilities(device).allocate_pinned(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def _across(device: torch.device, tensor: Tensor) -> Tensor:
    module, arrivals = torch.get_device_module(device), side_stream(device, tensor.device)
    with module.stream(arrivals):
        copy = tensor.to(device)
    module.current_stream(device).wait_stream(arrivals)
    copy.record_stream(module.current_stream(device))
    return copy


class _Leading(Tensor):
    """The output of a stack stays on its device. What it is combined with, such as a norm's weight, is sent there."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(function, "__name__", ""), (args, kwargs or {})
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        with torch._C.DisableTorchFunctionSubclass():
            device = next(each for each in tree_leaves(given) if is_in_place or isinstance(each, cls)).device
            args, kwargs = tree_map_only(Tensor, lambda each: each if each.is_cpu else sent(each, device), given)
            result = function(*args, **kwargs)
            return tree_map_only(Tensor, lambda each: _leading(each) if each.device == device else each, result)


def _leading(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, _Leading) else tensor.as_subclass(_Leading)


def _moved(device: torch.device, may_lead: bool, tensor: Tensor) -> Tensor:
    """A tensor that leads stays where it is if it may, and otherwise becomes a plain one."""
    if may_lead and isinstance(tensor, _Leading):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        moved = sent(tensor, device)
    return moved.as_subclass(Tensor) if isinstance(moved, _Leading) else moved
