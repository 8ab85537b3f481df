"""A key-value cache that stores each prompt once for all its beams, and is never copied to reorder them.

Each prompt has a pool of slots. The slot table says, for each row and position, which slot holds it.
The model sees ordinary rows of the logical length; only attention looks at the table.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from shardwise import compat
from shardwise.kernels.slot_lookup import SlotLookup
from shardwise.kernels.step_attention import StepAttention
from shardwise.kernels.store_rows import store_rows
from shardwise.machine.allocator import host_zeros
from shardwise.machine.capabilities import sent
from shardwise.runtime.layers.slot_table import Indices


@dataclass(frozen=True, eq=False)
class Prefill:
    """A packed pass over parts of prompts. Each tensor is [2, tokens]: a pool and a slot for each token."""

    written: Tensor
    seen: Tensor | None
    """For each part, its earlier tokens and then its own. None if no part has earlier ones."""
    _copies: dict[torch.device, "Prefill"] = field(default_factory=dict, init=False)

    def on(self, device: torch.device) -> "Prefill":
        if device not in self._copies:
            self._copies[device] = Prefill(
                sent(self.written, device), None if self.seen is None else sent(self.seen, device)
            )
        return self._copies[device]


class CacheState:
    """What all layers of one cache share."""

    def __init__(self, prompts: int, capacity: int, *, grows: bool = True, latent: bool = False) -> None:
        self.prompts, self.capacity, self.grows, self.latent = prompts, capacity, grows, latent
        self.lookup: SlotLookup | None = None
        """None during prefill."""
        self.prefill: Prefill | None = None
        """None if each prompt has one row, and fills its slots in order."""
        self.steps = 0
        self.attentions: dict[object, tuple[Tensor | None, StepAttention]] = {}
        """This step's attention objects, by mask and device, each with the position bias that it was made for."""

    def begin_prefill(self, prefill: Prefill) -> None:
        self.lookup, self.prefill = None, prefill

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
        if self.state.prefill is not None:
            keys, values = map(partial(_through_pool, self.state.prefill.on(device)), self.pools, states)
            return keys, values
        start, stop = self._read_so_far, self._read_so_far + key_states.shape[2]
        for pool, new in zip(self.pools, states, strict=True):
            pool[:, :, start:stop] = new
        self._read_so_far = stop
        return self.pools[0][:, :, :stop], self.pools[1][:, :, :stop]

    def _append(self, states: Sequence[Tensor], lookup: SlotLookup) -> None:
        for pool, new in zip(self.pools, states, strict=True):
            store_rows(pool, new[:, :, 0].to(pool.dtype), lookup)
        self._stored_step = self.state.steps

    def copy_prefix(self, old: Sequence[Tensor], source: int, slots: Indices, target: int) -> None:
        """From these slots of a pool in `old` to the first slots of a pool of this layer."""
        in_order = (slots == np.arange(len(slots))).all()
        index = slice(len(slots)) if in_order else torch.from_numpy(slots).to(old[0].device)
        for pool, stored in zip(self.pools, old, strict=True):
            pool[target, :, : len(slots)] = stored[source][:, index]

    def reallocate(self, kept: Sequence[tuple[int, Indices]]) -> None:
        """In the state's new shape. The first pools get these slots of the old ones."""
        old = self.pools
        self._allocate(old)
        for target, (source, slots) in enumerate(kept):
            self.copy_prefix(old, source, slots, target)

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


def _through_pool(prefill: Prefill, pool: Tensor, new: Tensor) -> Tensor:
    """Stores a packed row's keys or values, and returns all that it attends to, as [1, heads, tokens, size]."""
    pool[prefill.written[0], :, prefill.written[1]] = new[0].transpose(0, 1).to(pool.dtype)
    return new if prefill.seen is None else pool[prefill.seen[0], :, prefill.seen[1]].transpose(0, 1)[None]


class _HybridLayer(SharedLayer, compat.StateLayer):  # type: ignore[misc]
    """For a block that has both attention and a recurrent mixer."""

    def __init__(self, state: CacheState, **settings: Any) -> None:
        SharedLayer.__init__(self, state)
        compat.StateLayer.__init__(self, **settings)

    lazy_initialization = compat.StateLayer.lazy_initialization


def shared_cache(state: CacheState) -> Cache:
    return Cache(layer_class_to_replicate=partial(SharedLayer, state))


def hybrid_cache(state: CacheState, config: compat.Config) -> Cache:
    """Keys and values are shared as in any model. Recurrent state stays in transformers' layers, one for each row."""

    def replaced(layer: Any) -> Any:
        if not compat.holds_keys(layer):
            return layer
        if compat.holds_state(layer):
            return _HybridLayer(state, **compat.state_layer_settings(layer))
        return SharedLayer(state)

    return Cache(layers=[replaced(layer) for layer in compat.cache_layers(config)])
