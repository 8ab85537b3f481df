"""Keeps the blocks' inputs, which recomputation starts from, on the host or on disk until backward needs them."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardwise.layouts.offload.link import Link
from shardwise.layouts.offload.workspace import Workspace
from shardwise.planning.costs import FLOAT
from shardwise.planning.plan import Plan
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
    """There is a store for each block, as large as a pass's hidden states."""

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

    def saving(self, hidden: object) -> AbstractContextManager[None]:
        """If autograd saves `hidden` inside this block, it goes to a store. Other tensors, such as masks, stay."""
        # The hooks live until backward, so they must not hold the tensor.
        hooks: AbstractContextManager[None] = saved_tensors_hooks(partial(self._pack, id(hidden)), self._unpack)
        return hooks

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
