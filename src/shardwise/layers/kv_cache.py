"""A key-value cache that stores each prompt once for all its beams, and is never copied to reorder them.

Each prompt has a pool of slots. The slot table says, for each row and position, which slot holds it.
The model sees ordinary rows of the logical length; only attention looks at the table.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from shardwise.kernels.library import takes
from shardwise.kernels.slot_lookup import SlotLookup
from shardwise.kernels.step_attention import StepAttention
from shardwise.machine.allocator import host_zeros
from shardwise.replay.cpu_graph import untraced


class CacheState:
    """What all layers of one cache share."""

    def __init__(self, prompts: int, capacity: int, *, grows: bool = True) -> None:
        self.prompts, self.capacity, self.grows = prompts, capacity, grows
        self.lookup: SlotLookup | None = None
        """None during prefill, when each prompt has one row and fills its slots in order."""
        self.steps = 0
        self.attentions: dict[object, tuple[Tensor | None, StepAttention]] = {}
        """This step's attention objects, by mask and device, each with the position bias that it was made for."""

    def begin_step(self, lookup: SlotLookup) -> None:
        self.lookup, self.attentions = lookup, {}
        self.steps += 1


class SharedLayer(DynamicLayer):  # type: ignore[misc]
    """One block's keys and values, as [prompts, heads, capacity, size]."""

    def __init__(self, state: CacheState) -> None:
        super().__init__()
        self.state = state
        self._read_so_far = self._stored_step = 0
        self.pools: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states, device = (key_states, value_states), key_states.device
        if not self.pools:
            self.pools, self.is_initialized = [self._allocate(like) for like in states], True
            self._nan = key_states.new_full((), torch.nan)
        elif self.pools[0].device != device:  # the block was moved while a stream was paused
            self.pools, self._nan = [pool.to(device) for pool in self.pools], self._nan.to(device)
        if self.state.lookup is not None:
            self._append(states, self.state.lookup.on(device))
            stand_in = self.stand_in()
            return stand_in, stand_in
        start, stop = self._read_so_far, self._read_so_far + key_states.shape[2]
        for pool, new in zip(self.pools, states, strict=True):
            pool[:, :, start:stop] = new
        self._read_so_far = stop
        return self.pools[0][:, :, :stop], self.pools[1][:, :, :stop]

    def _append(self, states: Sequence[Tensor], lookup: SlotLookup) -> None:
        rows = [new[:, :, 0].to(self.pools[0].dtype) for new in states]
        tensors = [*self.pools, *rows, lookup.pools, lookup.slots[:, -1]]
        # numpy's indexing takes a fraction of the time of torch's.
        untraced(_store, *([each.numpy() for each in tensors] if takes(*rows) else tensors))
        self._stored_step = self.state.steps

    def _allocate(self, like: Tensor) -> Tensor:
        shape = (self.state.prompts, like.shape[1], self.state.capacity, like.shape[3])
        return host_zeros(shape, like.dtype) if like.is_cpu else like.new_zeros(shape)

    def stand_in(self) -> Tensor:
        """A placeholder for keys and values, through which attention finds this layer.

        It is all NaN, so a model that computes with it directly gives results that are obviously wrong.
        """
        assert self.state.lookup is not None
        (rows, length), (_, heads, _, size) = self.state.lookup.slots.shape, self.pools[0].shape
        stand_in = self._nan.expand(rows, heads, length, size)
        stand_in.layer = self  # type: ignore[attr-defined]
        return stand_in

    def get_seq_length(self) -> int:
        if (lookup := self.state.lookup) is None:
            return self._read_so_far
        return lookup.slots.shape[1] - (self.state.grows and self._stored_step != self.state.steps)

    def _read(self) -> Tensor | None:
        # Cross-attention reads these attributes instead of calling update.
        return self.stand_in() if self.pools else None

    keys = values = property(_read, lambda self, _: None)


def _store(keys: Any, values: Any, new_keys: Any, new_values: Any, pools: Any, slots: Any) -> None:
    keys[pools, :, slots] = new_keys
    values[pools, :, slots] = new_values


def shared_cache(state: CacheState) -> Cache:
    return Cache(layer_class_to_replicate=partial(SharedLayer, state))
