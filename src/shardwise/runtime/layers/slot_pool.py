"""A pool of counted slots, each of which holds one token's keys and values, or one row's recurrent state."""

import math
import mmap
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.kernels.slot_lookup import EMPTY, SCRATCH, Indices
from shardwise.machine.allocator import host_zeros
from shardwise.machine.capabilities import sent
from shardwise.weights.stores import WorkingFile

RESERVED = SCRATCH + 1
_COPIED_BYTES = 1 << 22  # at a time, when a tensor is resized or moved
_DIRTY_BYTES = 1 << 24  # of each file


class _SlotFile(WorkingFile):
    """It is only read through its mapping. Writing there would turn a full disk into a bus error."""

    def __init__(self, folder: Path, size: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(folder, math.prod(size) * dtype.itemsize, _DIRTY_BYTES)
        with self._reporting("The working file cannot be mapped"):
            self.mapping = mmap.mmap(self.descriptor, 0)
        self.tensor = torch.frombuffer(self.mapping, dtype=dtype).view(*size)

    def store(self, slots: Tensor, rows: Tensor) -> None:
        """Each run of neighbouring slots takes one write."""
        places, raw = slots.numpy(), rows.contiguous().flatten(1).view(torch.uint8).numpy()
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(places) != 1) + 1, len(places)]):
            self.write(int(places[start]) * raw.shape[1], raw[start:stop].data.cast("B"))


class SlotPool:
    """Freed slots are taken again first, and then the lowest, so that the host maps only as much as was ever needed."""

    def __init__(self, capacity: int, spilled: Mapping[str, Path | None], window: int = 0) -> None:
        """The `spilled` tensors are in files in these folders, or else on the host, wherever their blocks compute."""
        self.capacity = self.free = capacity
        self.spilled, self.window, self.files = spilled, window, dict[str, _SlotFile]()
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
        device = torch.device("cpu") if name in self.spilled else device
        if (old := self.tensors.get(name)) is None or old.device != device:
            size = (RESERVED + self.capacity, *shape)
            if folder := self.spilled.get(name):
                self.files[name] = _SlotFile(folder, size, dtype)
                self.tensors[name] = self.files[name].tensor
            elif device.type == "cpu":
                self.tensors[name] = host_zeros(size, dtype)
            else:
                self.tensors[name] = torch.zeros(size, dtype=dtype, device=device)
            if old is not None:
                self._copy(name, old, used := np.flatnonzero(self._counts), used)
        return self.tensors[name]

    def write(self, name: str, slots: Tensor, rows: Tensor) -> None:
        stored = self.tensors[name]
        write = self.files[name].store if name in self.files else stored.__setitem__
        untraced(write, sent(slots, stored.device), rows.to(stored.device))

    def read(self, name: str, slots: Tensor) -> Tensor:
        rows = self.tensors[name].index_select(0, sent(slots, self.tensors[name].device))
        self.drop_pages(name)
        return rows

    def drop_pages(self, name: str) -> None:
        """Mapped pages count as the process's memory, so after each use a file's are left to the page cache."""
        if name in self.files:
            untraced(self.files[name].mapping.madvise, mmap.MADV_DONTNEED)

    def move_to(self, pool: "SlotPool") -> Indices:
        """Moves the slots in use to a new pool, a layer at a time. Returns each old slot's new number."""
        used, numbers = np.flatnonzero(self._counts), np.zeros(len(self._counts), np.int64)
        numbers[used] = pool.take(len(used))
        pool._counts[numbers[used]] = self._counts[used]
        for name in list(self.tensors):
            old, _ = self.tensors.pop(name), self.files.pop(name, None)
            pool.tensor(name, old.shape[1:], old.dtype, old.device)
            pool._copy(name, old, used, numbers[used])
        return numbers

    def _copy(self, name: str, source: Tensor, slots: Indices, places: Indices) -> None:
        count = max(_COPIED_BYTES // source[0].nbytes, 1)
        for some in (slice(start, start + count) for start in range(0, len(slots), count)):
            self.write(name, torch.from_numpy(places[some]), source[torch.from_numpy(slots[some])])
