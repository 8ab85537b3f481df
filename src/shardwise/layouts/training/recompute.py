"""Gradient checkpointing. Weights are fetched inside the recomputed call, so streamed ones are read again."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardwise.compat import runs_every_expert
from shardwise.compat.patching import attach
from shardwise.layouts.offload.workspace import Link, Workspace
from shardwise.planning.costs import FLOAT
from shardwise.planning.plan import Plan
from shardwise.runtime.layers.recomputed import recomputed
from shardwise.runtime.root import Root
from shardwise.weights.stores import Store


@dataclass(frozen=True, eq=False)
class _Stored:
    store: Store
    link: Link
    shape: torch.Size
    dtype: torch.dtype
    before: Store | None
    """Holds the input of the block before, which backward needs next."""


class BlockInputs:
    """Keeps the blocks' inputs on the host or on disk until backward, each in a store as large as a pass's."""

    def __init__(self, root: Root, plan: Plan, workspace: Workspace) -> None:
        assert plan.settings.inputs_on is not None
        self._size = plan.settings.limit.tokens * root.structure.width
        self._free: dict[torch.device, list[Store]] = {}
        self._links: dict[torch.device, Link] = {}
        self._last: Store | None = None
        for unit in root.structure.blocks:
            link = workspace.link(device := plan.places[unit.name].computes)
            self._links[link.device] = link
            self._free.setdefault(link.device, []).extend(
                workspace.store((self._size,), plan.settings.inputs_on, copied_to=device) for _ in unit.modules
            )

    def storing(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a block. If autograd saves its input, that goes to a store. Other tensors, such as masks, stay."""
        if not args and "hidden_states" in kwargs:  # it is the first argument, and only those by position are saved
            args = (kwargs.pop("hidden_states"),)
        # The hooks live until backward, so they must not hold the tensor.
        with saved_tensors_hooks(partial(self._pack, id(args[0])), self._unpack) if args else nullcontext():
            return forward(*args, **kwargs)

    def _pack(self, wanted: int, tensor: Tensor) -> Tensor | _Stored:
        free = self._free.get(tensor.device)
        if id(tensor) != wanted or not free or tensor.nbytes > self._size * FLOAT or tensor.nbytes % FLOAT:
            return tensor.detach()
        stored = _Stored(free.pop(), self._links[tensor.device], tensor.shape, tensor.dtype, self._last)
        weakref.finalize(stored, free.append, stored.store)
        self._last = stored.store
        for part, tile in self._tiles(stored, tensor.detach().contiguous(), save=True):
            tile.copy_(part)
        return stored

    def _unpack(self, stored: Tensor | _Stored) -> Tensor:
        if isinstance(stored, Tensor):
            return stored
        if stored.before is not None:
            stored.before.read_ahead()
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device=stored.link.device)
        for part, tile in self._tiles(stored, tensor, save=False):
            part.copy_(tile)
        return tensor

    @staticmethod
    def _tiles(stored: _Stored, tensor: Tensor, *, save: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part of the tensor, with the tile of the store that it belongs in. Both are in the tensor's dtype."""
        step = stored.link.size
        for index, part in enumerate(tensor.view(-1).split(step * FLOAT // tensor.itemsize)):
            with stored.link.tile(stored.store, index * step, part.nbytes // FLOAT, load=not save, save=save) as tile:
                yield part, tile.view(tensor.dtype)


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
