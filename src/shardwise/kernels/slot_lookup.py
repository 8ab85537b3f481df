"""Says, as tensors, which slots of the KV cache hold the history of each row of a decoding step, and writes there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwise.kernels.library import launch, variant
from shardwise.machine.capabilities import sent

Indices = NDArray[np.int64]

EMPTY, SCRATCH = 0, 1
"""Padding reads the first of these slots, which always holds zeros, and writes to the second, which nothing reads."""
TILE = 64
"""Each row's slots are padded to a multiple of this many, and not to the longest row's."""


def tiles_for(length: int) -> int:
    return -(-length // TILE)


def lookup_table(histories: Sequence[Indices], window: int, rows: int, tiles: int) -> Indices:
    """Lists the last `window` slots of each history for a `SlotLookup`. Spare rows see only an empty slot."""
    spare, lengths = rows - len(histories), list(map(len, histories))
    firsts = [max(length - window, 0) for length in lengths]
    sizes = [tiles_for(length - first) for length, first in zip(lengths, firsts, strict=True)]
    bounds = [0, *accumulate(sizes + [1] * spare)]
    slots = np.zeros(tiles * TILE, np.int64)
    for history, first, tile in zip(histories, firsts, bounds, strict=False):
        slots[tile * TILE : tile * TILE + len(history) - first] = history[first:]
    written = [history[-1] for history in histories] + [SCRATCH] * spare
    return np.concatenate([written + firsts + [0] * spare + lengths + [1] * spare + bounds, slots])


@dataclass(frozen=True, eq=False)
class SlotLookup:
    """Reads a `lookup_table`. Using it never makes the host synchronise with a device."""

    table: Tensor
    rows: int
    length: int
    """The model takes every row to have this many keys. No row has more."""
    capacity: int
    """All slots are below this."""
    _copies: dict[torch.device, "SlotLookup"] = field(default_factory=dict, init=False)

    @staticmethod
    def size(rows: int, tiles: int) -> int:
        return 4 * rows + 1 + tiles * TILE

    def on(self, device: torch.device) -> "SlotLookup":
        """Returns this lookup on a device. It is copied there once, and all the layers there share the copy."""
        if device == self.table.device:
            return self
        if device not in self._copies:
            self._copies[device] = SlotLookup(sent(self.table, device), self.rows, self.length, self.capacity)
        return self._copies[device]

    @cached_property
    def written(self) -> Tensor:
        """[rows]: the slot of each row's new token."""
        return self.table[: self.rows]

    @cached_property
    def bounds(self) -> Tensor:
        """[rows + 1]: where each row's tiles begin. Spare tiles follow the last row's."""
        return self.table[3 * self.rows : 4 * self.rows + 1]

    @cached_property
    def slots(self) -> Tensor:
        return self.table[4 * self.rows + 1 :].view(-1, TILE)

    @cached_property
    def owners(self) -> Tensor:
        """[tiles]: the row of each tile."""
        tiles = torch.arange(len(self.slots), device=self.table.device)
        return torch.searchsorted(self.bounds[1:-1], tiles, right=True)

    @cached_property
    def positions(self) -> tuple[Tensor, Tensor]:
        """Gives the positions of each tile's query, as [tiles, 1], and of its keys. Padding has the query's."""
        firsts, lengths = self.table[self.rows : 3 * self.rows].view(2, -1, 1)
        places = torch.arange(self.slots.numel(), device=self.table.device).view(-1, TILE)
        queries = (lengths - 1)[self.owners]
        return queries, torch.minimum(places + (firsts - TILE * self.bounds[:-1, None])[self.owners], queries)


def store_rows(stored: Tensor, keys: Tensor, values: Tensor, lookup: SlotLookup) -> bool:
    """Puts keys and values of [rows, heads, size] side by side at each row's new slot, if the C kernel can."""
    (rows, heads, key_size), value_size = keys.shape, values.shape[2]
    if not (variant() and stored.is_cpu and keys.is_cpu and stored.dtype == keys.dtype == values.dtype):
        return False
    if lookup.capacity > len(stored):
        raise ValueError("the lookup points outside the stored keys")
    if (heads, key_size + value_size) != stored.shape[1:] or lookup.rows != rows or values.shape[:2] != (rows, heads):
        raise ValueError(f"{tuple(keys.shape)} does not suit a cache of {tuple(stored.shape)}")
    if is_dense := stored.stride(2) == keys.stride(2) == values.stride(2) == 1:
        sizes = key_size, value_size, *stored.stride()[:2], *keys.stride()[:2], *values.stride()[:2]
        launch("store_rows", stored, keys, values, lookup.written, rows, heads, *(n * stored.itemsize for n in sizes))
    return is_dense
