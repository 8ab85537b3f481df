"""Gradient checkpointing. Weights are fetched inside the recomputed call, so streamed ones are read again."""

import operator
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardwise.compat import runs_every_expert
from shardwise.compat.patching import attach
from shardwise.layouts.offload import Link, Workspace
from shardwise.planning.costs import FLOAT
from shardwise.planning.plan import Plan
from shardwise.runtime.layers.backward import recomputed
from shardwise.runtime.root import Root
from shardwise.weights.stores import Store


class BlockInputs:
    """Keeps the blocks' inputs on the host or on disk until backward, each in a store as large as a pass's."""

    def __init__(self, root: Root, plan: Plan, workspace: Workspace) -> None:
        assert plan.settings.inputs_on is not None
        self._size = plan.settings.limit.tokens * root.structure.width
        self._free: dict[torch.device, list[tuple[Store, Link]]] = {}
        self._last: Store | None = None
        for unit in root.structure.blocks:
            link = workspace.link(device := plan.places[unit.name].computes)
            stores = (workspace.store((self._size,), plan.settings.inputs_on, copied_to=device) for _ in unit.modules)
            self._free.setdefault(link.device, []).extend((store, link) for store in stores)

    def storing(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a block. If autograd saves its input, that goes to a store. Other tensors, such as masks, stay."""
        if not args and "hidden_states" in kwargs:  # it is the first argument, and only those by position are saved
            args = (kwargs.pop("hidden_states"),)
        # The hooks live until backward, so they must not hold the tensor.
        with saved_tensors_hooks(partial(self._pack, id(args[0])), operator.call) if args else nullcontext():
            return forward(*args, **kwargs)

    def _pack(self, wanted: int, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns a function that gives the tensor back. Its store is free again once that function is dropped."""
        free = self._free.get(tensor.device)
        if id(tensor) != wanted or not free or tensor.nbytes > self._size * FLOAT or tensor.nbytes % FLOAT:
            return partial(Tensor.detach, tensor.detach())
        store, link = free.pop()
        unpack, self._last = partial(_unpack, store, link, tensor.shape, tensor.dtype, self._last), store
        weakref.finalize(unpack, free.append, (store, link))
        _copy(store, link, tensor.detach().contiguous(), save=True)
        return unpack


def _unpack(store: Store, link: Link, shape: torch.Size, dtype: torch.dtype, before: Store | None) -> Tensor:
    """`before` holds the input of the block before, which backward needs next."""
    if before is not None:
        before.read_ahead()
    return _copy(store, link, torch.empty(shape, dtype=dtype, device=link.device), save=False)


def _copy(store: Store, link: Link, tensor: Tensor, *, save: bool) -> Tensor:
    """Copies the tensor's bytes to the store or from it, a tile at a time, and returns the tensor."""
    for index, part in enumerate(tensor.view(-1).split(link.size * FLOAT // tensor.itemsize)):
        with link.tile(store, index * link.size, part.nbytes // FLOAT, load=not save, save=save) as tile:
            target, source = (tile.view(tensor.dtype), part) if save else (part, tile.view(tensor.dtype))
            target.copy_(source)
    return tensor


def checkpoint_blocks(root: Root, inputs: BlockInputs | None = None) -> None:
    """With `inputs`, each block's input waits for backward in a store, and not on its device."""
    for unit in root.structure.blocks:
        for block in {root.model.get_submodule(name) for name in unit.modules}:
            block.forward = partial(recomputed, block.forward)
            if inputs is not None:
                block.forward = partial(inputs.storing, block.forward)


def checkpoint_other_layers(root: Root, *, gathered: bool) -> None:
    """Recompute the modules that multiply by a matrix without our linear layer, such as routers.

    Autograd would otherwise keep their cast, gathered or streamed weights until backward. If weights are `gathered`,
    experts are recomputed too, as each is a view that would keep its whole stack.
    """
    for unit in root.structure.blocks:
        matrices = [weight for weight in unit.weights if len(weight.shape) > 1 and not weight.tiled]
        matrices += [weight for weight in unit.weights if weight.active_experts and gathered]
        owners = {name.rpartition(".")[0] for weight in matrices for name in weight.names}
        outermost = [name for name in owners if not name.startswith(tuple(f"{other}." for other in owners))]
        # Llama 4's mixture computes its experts without calling their module.
        parents = {name: name.rpartition(".")[0] for name in outermost}
        outermost = [up if runs_every_expert(root.model.get_submodule(up)) else name for name, up in parents.items()]
        for module in {root.model.get_submodule(name) for name in outermost}:
            module.forward = partial(_recomputed_from_same_state, module, module.forward)


def _recomputed_from_same_state(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A recurrent layer may leave its last state in an attribute, and would start from that the second time."""
    state = {name: value for name, value in vars(module).items() if value is None or isinstance(value, Tensor)}

    def from_state(*args: Any, **kwargs: Any) -> Any:
        attach(module, **state)
        return forward(*args, **kwargs)

    return recomputed(from_state, *args, **kwargs)
