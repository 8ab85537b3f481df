"""Shows a model the pooled keys and values of one pass's rows, as a layer of transformers' cache.

The model sees ordinary rows of one length. Only attention looks at the slots.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from shardwise.kernels.int8_cache import quantised, restored, width_of
from shardwise.kernels.slot_lookup import SlotLookup, store_rows
from shardwise.kernels.step_attention import StepAttention
from shardwise.machine.capabilities import sent
from shardwise.runtime.layers.slot_pool import SlotPool
from shardwise.runtime.limits import CacheShape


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
    shape: CacheShape
    is_source: bool = False
    """These are an encoder's keys. In a step a row sees all of its own, and no bias depends on their positions."""
    attentions: dict[object, tuple[Tensor | None, StepAttention]] = field(default_factory=dict)
    """Keeps a step's attention objects by mask and device, each with the position bias that it was made for."""


def tensor_name(layer: int) -> str:
    return f"keys.{layer}"


class PagedLayer(DynamicLayer):  # type: ignore[misc]
    """Stores a block's keys and values side by side, as [slots, heads, width]. A latent and its rotary key do too."""

    def __init__(self, view: PoolView, index: int) -> None:
        DynamicLayer.__init__(self)
        self.view, self.name, self._added, self.is_initialized = view, tensor_name(index), 0, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        view, self._added = self.view, key_states.shape[2]
        pool, slots, newest = view.pool, view.slots, (key_states[:, :, 0], value_states[:, :, 0])
        is_in_memory = self.name in pool.tensors and self.name not in pool.spilled
        if not (isinstance(slots, SlotLookup) and is_in_memory and store_rows(self.stored, *newest, slots)):
            new = torch.cat([key_states.to(value_states.dtype), value_states], 3).transpose(1, 2)
            new = quantised(new) if view.shape.quantised else new
            stored = pool.tensor(self.name, new.shape[2:], new.dtype, new.device)
            pool.write(self.name, slots.on(stored.device).written.flatten(), new.flatten(0, 1))
        if isinstance(slots, SlotLookup) or (view.past and self.get_seq_length() > view.shape.seen):
            return self._stand_in(key_states, key_states.shape[3]), self._stand_in(value_states, value_states.shape[3])
        if (seen := slots.on(stored.device).seen) is not None:
            return self.read(seen, value_states)
        return _split(new, value_states) if view.shape.quantised else (key_states, value_states)

    @property
    def stored(self) -> Tensor:
        return self.view.pool.tensors[self.name]

    def read(self, slots: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Copies out the keys and values in [rows, tokens] of slots, for a block that makes values `like` these."""
        rows = sent(self.view.pool.read(self.name, slots.flatten()), like.device)
        return _split(rows.unflatten(0, slots.shape), like)

    def _stand_in(self, like: Tensor, size: int) -> Tensor:
        """Returns a placeholder for keys or values, through which attention finds this layer.

        It holds one number, so a model that computes with it directly gives wrong results, which the probe sees.
        """
        shape = len(self.view.slots.written), self.stored.shape[1], self.get_seq_length(), size
        stand_in = like.as_strided(shape, (0, 0, 0, 0))
        stand_in.layer = self  # type: ignore[attr-defined]
        return stand_in

    def get_seq_length(self) -> int:
        return self.view.past + self._added

    def _read(self) -> Tensor | None:
        # In a step, cross-attention reads these attributes instead of calling update.
        if isinstance(lookup := self.view.slots, SlotLookup) and self.name in self.view.pool.tensors:
            return self._stand_in(lookup.table, width_of(self.stored) // 2)
        return None

    keys = values = property(_read, lambda self, _: None)


def _split(rows: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    both = restored(rows, like.dtype).transpose(1, 2)
    return both[..., : -like.shape[3]], both[..., -like.shape[3] :]
