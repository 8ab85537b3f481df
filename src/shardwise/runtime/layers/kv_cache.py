"""Shows a model the pooled keys and values of one pass's rows, as a layer of transformers' cache.

The model sees ordinary rows of one length. Only attention looks at the slots.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from shardwise.kernels.slot_lookup import SlotLookup, store_rows
from shardwise.kernels.step_attention import StepAttention
from shardwise.machine.capabilities import sent
from shardwise.runtime.layers.slot_pool import SlotPool


@dataclass(frozen=True, eq=False)
class Prefill:
    """Holds the slots of a pass over parts of prompts, as [rows, tokens]. A packed pass has one row."""

    written: Tensor
    seen: Tensor | None = None
    """Lists each part's earlier tokens and then its own. It is None if no part has earlier ones."""
    _copies: dict[torch.device, "Prefill"] = field(default_factory=dict, init=False)

    def on(self, device: torch.device) -> "Prefill":
        if device not in self._copies:
            seen = None if self.seen is None else sent(self.seen, device)
            self._copies[device] = Prefill(sent(self.written, device), seen)
        return self._copies[device]


@dataclass(frozen=True, eq=False)
class PoolView:
    """All the layers of one pool share this during one pass."""

    pool: SlotPool
    slots: Prefill | SlotLookup
    past: int
    """The model takes this many tokens to precede those of the pass."""
    is_source: bool = False
    """These are an encoder's keys. In a step a row sees all of its own, and no bias depends on their positions."""
    attentions: dict[object, tuple[Tensor | None, StepAttention]] = field(default_factory=dict)
    """Keeps a step's attention objects by mask and device, each with the position bias that it was made for."""


class PagedLayer(DynamicLayer):  # type: ignore[misc]
    """Stores a block's keys and values side by side, as [slots, heads, width]. A latent and its rotary key do too."""

    def __init__(self, view: PoolView, index: int) -> None:
        DynamicLayer.__init__(self)
        self.view, self._name, self._added, self.is_initialized = view, f"keys.{index}", 0, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        sizes, device = [key_states.shape[3], value_states.shape[3]], key_states.device
        stored = self.view.pool.tensor(self._name, (key_states.shape[1], sum(sizes)), value_states.dtype, device)
        slots, self._added = self.view.slots.on(device), key_states.shape[2]
        if isinstance(slots, SlotLookup):
            store_rows(stored, key_states[:, :, 0], value_states[:, :, 0], slots)
            return self._stand_in(sizes[0]), self._stand_in(sizes[1])
        for part, new in zip(stored.split(sizes, 2), (key_states, value_states), strict=True):
            part[slots.written] = new.transpose(1, 2).to(stored.dtype)
        if slots.seen is None:
            return key_states, value_states
        seen = stored.index_select(0, slots.seen.flatten()).unflatten(0, slots.seen.shape).transpose(1, 2)
        return seen[..., : sizes[0]], seen[..., sizes[0] :]

    @property
    def stored(self) -> Tensor:
        return self.view.pool.tensors[self._name]

    def _stand_in(self, size: int) -> Tensor:
        """Returns a placeholder for keys or values, through which attention finds this layer.

        It holds one number, so a model that computes with it directly gives wrong results, which the probe sees.
        """
        lookup, stored = self.view.slots, self.stored
        assert isinstance(lookup, SlotLookup)
        stand_in = stored.as_strided((lookup.rows, stored.shape[1], lookup.length, size), (0, 0, 0, 0))
        stand_in.layer = self  # type: ignore[attr-defined]
        return stand_in

    def get_seq_length(self) -> int:
        return self.view.past + self._added

    def _read(self) -> Tensor | None:
        # In a step, cross-attention reads these attributes instead of calling update.
        is_stored = isinstance(self.view.slots, SlotLookup) and self._name in self.view.pool.tensors
        return self._stand_in(self.stored.shape[2] // 2) if is_stored else None

    keys = values = property(_read, lambda self, _: None)
