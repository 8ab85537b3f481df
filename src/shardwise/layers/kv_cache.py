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

from shardwise import hf_internals
from shardwise.kernels.library import takes
from shardwise.kernels.slot_lookup import SlotLookup
from shardwise.kernels.step_attention import StepAttention
from shardwise.machine.allocator import host_zeros
from shardwise.replay.cpu_graph import untraced


class CacheState:
    """What all layers of one cache share."""

    def __init__(self, prompts: int, capacity: int, *, grows: bool = True, latent: bool = False) -> None:
        self.prompts, self.capacity, self.grows, self.latent = prompts, capacity, grows, latent
        self.lookup: SlotLookup | None = None
        """None during prefill, when each prompt has one row and fills its slots in order."""
        self.steps = 0
        self.attentions: dict[object, tuple[Tensor | None, StepAttention]] = {}
        """This step's attention objects, by mask and device, each with the position bias that it was made for."""

    def begin_step(self, lookup: SlotLookup) -> None:
        self.lookup, self.attentions = lookup, {}
        self.steps += 1


class SharedLayer(DynamicLayer):  # type: ignore[misc]
    """One block's keys and values, as [prompts, heads, capacity, size].

    Latent attention gives a latent and a rotary key in their place. Those are stored side by side, in `joined`.
    """

    def __init__(self, state: CacheState) -> None:
        DynamicLayer.__init__(self)
        self.state = state
        self._read_so_far = self._stored_step = 0
        self.pools: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states, device = (key_states, value_states), key_states.device
        if not self.pools:
            self._allocate(states)
            self._nan = key_states.new_full((), torch.nan)
        elif self.pools[0].device != device:  # the block was moved while a stream was paused
            old, self._nan = self.pools, self._nan.to(device)
            self._allocate(states)
            for pool, stored in zip(self.pools, old, strict=True):
                pool.copy_(stored)
        if self.state.lookup is not None:
            self._append(states, self.state.lookup.on(device))
            return self.stand_in(), self.stand_in(1)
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

    def _allocate(self, states: Sequence[Tensor]) -> None:
        sizes, self.is_initialized = [like.shape[3] for like in states], True
        if self.state.latent and states[0].shape[1] == 1:
            self.joined = self._zeros(states[0], sum(sizes))
            self.pools = list(self.joined.split(sizes, 3))
        else:
            self.pools = list(map(self._zeros, states, sizes))

    def _zeros(self, like: Tensor, size: int) -> Tensor:
        shape = (self.state.prompts, like.shape[1], self.state.capacity, size)
        return host_zeros(shape, like.dtype) if like.is_cpu else like.new_zeros(shape)

    def stand_in(self, pool: int = 0) -> Tensor:
        """A placeholder for keys (pool 0) or values, through which attention finds this layer.

        It is all NaN, so a model that computes with it directly gives results that are obviously wrong.
        """
        assert self.state.lookup is not None
        (rows, length), (_, heads, _, size) = self.state.lookup.slots.shape, self.pools[pool].shape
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


class _HybridLayer(SharedLayer, hf_internals.StateLayer):  # type: ignore[misc]
    """For a block that has both attention and a recurrent mixer."""

    def __init__(self, state: CacheState, **settings: Any) -> None:
        SharedLayer.__init__(self, state)
        hf_internals.StateLayer.__init__(self, **settings)

    lazy_initialization = hf_internals.StateLayer.lazy_initialization


def shared_cache(state: CacheState) -> Cache:
    return Cache(layer_class_to_replicate=partial(SharedLayer, state))


def hybrid_cache(state: CacheState, config: hf_internals.Config) -> Cache:
    """Keys and values are shared as in any model. Recurrent state stays in transformers' layers, one for each row."""

    def replaced(layer: Any) -> Any:
        if not hf_internals.holds_keys(layer):
            return layer
        if hf_internals.holds_state(layer):
            return _HybridLayer(state, **hf_internals.state_layer_settings(layer))
        return SharedLayer(state)

    return Cache(layers=[replaced(layer) for layer in hf_internals.cache_layers(config)])
