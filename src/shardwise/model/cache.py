"""A key-value cache that stores each prompt once for all its beams, and is never copied to reorder them.

Each prompt has a pool of slots. A small table says, for each row and position, which slot holds it.
The model sees ordinary rows of the logical length; only attention looks at the table.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from shardwise.checkpoint.sources import host_zeros
from shardwise.kernels.library import takes
from shardwise.kernels.pooled_attention import Lookup
from shardwise.kernels.step_attention import Ancestry
from shardwise.kernels.tape import live


class Table:
    """The ancestry that all layers of one cache share."""

    def __init__(self, prompts: int, capacity: int) -> None:
        self.prompts, self.capacity = prompts, capacity
        self.ancestry: Ancestry | None = None
        """None while the prompts are being read, with one row each and slots in order."""
        self.fixed: Lookup | None = None
        """If set, it stands for the ancestry in this step."""
        self.masks: dict[object, tuple[object, Tensor]] = {}
        """For attention, which makes each once in a step."""

    def fix(self, lookup: Lookup) -> None:
        self.fixed, self.masks = lookup, {}

    def end_prompts(self, length: int) -> None:
        self.ancestry = Ancestry(torch.arange(self.prompts), torch.arange(length).repeat(self.prompts, 1))

    def select(self, rows: Tensor) -> None:
        assert self.ancestry is not None
        self.ancestry, self.masks = Ancestry(self.ancestry.pools[rows], self.ancestry.slots[rows]), {}

    def extend(self) -> None:
        """Give each row one more slot: the lowest that no living row reads, so dead branches are reused."""
        assert self.ancestry is not None
        pools, slots = self.ancestry.pools.numpy(), self.ancestry.slots.numpy()
        taken = np.zeros((self.prompts, self.capacity), bool)
        taken[pools[:, None], slots] = True
        new = np.argsort(taken, axis=1, kind="stable")[pools, self.ancestry.lanes]
        assert not taken[pools, new].any(), "the cache is full"
        self.ancestry = Ancestry(self.ancestry.pools, torch.from_numpy(np.column_stack([slots, new])))
        self.masks = {}


class SharedLayer(DynamicLayer):  # type: ignore[misc]
    """One block's keys and values, as [prompts, heads, capacity, size]."""

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table = table
        self.length = 0
        self.pools: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states, device = (key_states, value_states), key_states.device
        if not self.pools:
            self.pools, self.is_initialized = [self._allocate(like) for like in states], True
            self._nan = key_states.new_full((), torch.nan)
        elif self.pools[0].device != device:  # the block was moved while a stream was paused
            self.pools, self._nan = [pool.to(device) for pool in self.pools], self._nan.to(device)
        if self.table.ancestry is not None:
            self._append(states)
            stand_in = self.stand_in()
            return stand_in, stand_in
        start, self.length = self.length, self.length + key_states.shape[2]
        for pool, new in zip(self.pools, states, strict=True):
            pool[:, :, start : self.length] = new
        return self.pools[0][:, :, : self.length], self.pools[1][:, :, : self.length]

    def _append(self, states: Sequence[Tensor]) -> None:
        rows = [new[:, :, 0].to(self.pools[0].dtype) for new in states]
        if self.table.fixed is None and takes(*rows):  # numpy's indexing takes a fraction of the time of torch's
            live(self._store, rows, [pool.numpy() for pool in self.pools], [new.numpy() for new in rows])
        else:
            live(self._store, rows, self.pools, None)

    def _store(self, rows: Sequence[Tensor], pools: Sequence[Any], arrays: Sequence[Any] | None) -> None:
        if arrays is None:
            lookup = self.lookup
            owners, slots = lookup.pools, lookup.slots[:, -1]
        else:
            owners, slots = self.ancestry.newest_arrays
        for pool, new in zip(pools, arrays or rows, strict=True):
            pool[owners, :, slots] = new
        self.length += 1

    def _allocate(self, like: Tensor) -> Tensor:
        shape = (self.table.prompts, like.shape[1], self.table.capacity, like.shape[3])
        return host_zeros(shape, like.dtype) if like.is_cpu else like.new_zeros(shape)

    def stand_in(self) -> Tensor:
        """What the model carries to attention. It is NaN, so that computing with it cannot go unseen."""
        keys, rows = self.pools[0], len((self.table.fixed or self.ancestry).pools)
        stand_in = self._nan.expand(rows, keys.shape[1], self.length, keys.shape[3])
        stand_in.layer = self  # type: ignore[attr-defined]
        return stand_in

    @property
    def ancestry(self) -> Ancestry:
        assert self.table.ancestry is not None
        return self.table.ancestry

    @property
    def lookup(self) -> Lookup:
        return (self.table.fixed or self.ancestry.lookup).on(self.pools[0].device)

    def get_seq_length(self) -> int:
        return self.length

    def _read(self) -> Tensor | None:
        # Cross-attention reads these attributes instead of calling update.
        return self.stand_in() if self.pools else None

    keys = values = property(_read, lambda self, _: None)


def shared_cache(table: Table) -> Cache:
    return Cache(layer_class_to_replicate=partial(SharedLayer, table))
