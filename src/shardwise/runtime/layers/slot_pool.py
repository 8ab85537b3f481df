"""A pool of counted slots, each of which holds one token's keys and values, or one row's recurrent state."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.slot_lookup import EMPTY, SCRATCH, Indices
from shardwise.machine.allocator import host_zeros

RESERVED = SCRATCH + 1
_COPIED_BYTES = 1 << 22  # at a time, when a tensor is resized or moved


class SlotPool:
    """Freed slots are taken again first, and then the lowest, so that the host maps only as much as was ever needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self.tensors: dict[str, Tensor] = {}
        """Each layer's storage is indexed by slot, and made when the layer first needs it."""
        self._counts = np.zeros(RESERVED + capacity, np.int32)
        self._stack = np.arange(RESERVED, RESERVED + capacity)[::-1].copy()

    def take(self, count: int) -> Indices:
        assert count <= self.free, "the cache is full"
        self.free -= count
        slots = self._stack[self.free : self.free + count][::-1].copy()
        self._counts[slots] = 1
        return slots

    def share(self, slots: Indices) -> None:
        self._counts[slots[slots != EMPTY]] += 1

    def release(self, slots: Indices) -> None:
        slots = slots[slots != EMPTY]
        self._counts[slots] -= 1
        freed = slots[self._counts[slots] == 0]
        self._stack[self.free : self.free + len(freed)] = freed[::-1]
        self.free += len(freed)

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns a layer's storage, whose slots have this shape. It follows a block that has moved."""
        if (old := self.tensors.get(name)) is None or old.device != device:
            size = (RESERVED + self.capacity, *shape)
            new = host_zeros(size, dtype) if device.type == "cpu" else torch.zeros(size, dtype=dtype, device=device)
            if old is not None:
                _copy(old, used := np.flatnonzero(self._counts), new, used)
            self.tensors[name] = new
        return self.tensors[name]

    def resized(self, capacity: int) -> tuple["SlotPool", Indices]:
        """Moves the slots in use to a new pool, a layer at a time. Returns it, and each old slot's new number."""
        pool, used, numbers = SlotPool(capacity), np.flatnonzero(self._counts), np.zeros(len(self._counts), np.int64)
        numbers[used] = pool.take(len(used))
        pool._counts[numbers[used]] = self._counts[used]
        for name in list(self.tensors):
            old = self.tensors.pop(name)
            _copy(old, used, pool.tensor(name, old.shape[1:], old.dtype, old.device), numbers[used])
        return pool, numbers


def _copy(source: Tensor, slots: Indices, target: Tensor, places: Indices) -> None:
    count = max(_COPIED_BYTES // source[0].nbytes, 1)
    for some, to in zip(torch.from_numpy(slots).split(count), torch.from_numpy(places).split(count), strict=True):
        target[to] = source[some].to(target.device)
