"""Allocates the stores of a training run in each tier: a device, the host or the working file."""

import math
import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch

from shardwise.layouts.offload.link import Link
from shardwise.layouts.prefetch import page_locked
from shardwise.machine.allocator import host_zeros
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.machine.host import free_host_memory, resident_memory
from shardwise.planning.costs import FLOAT
from shardwise.planning.plan import DISK, Plan
from shardwise.planning.workloads.offloading import STAGING_BUFFERS, on_whole_pages
from shardwise.sizes import MIB
from shardwise.weights.stores import FileStore, MemoryStore, Store, WorkingFile

_THREADS = 4  # for reading and writing; an update reads four stores at once
_LEAST_DIRTY_BYTES = 64 * MIB


class Workspace(ExitStack):
    """Closing it frees the working file and unlocks the host's pages."""

    def __init__(self, plan: Plan, folder: Path, tile_bytes: int) -> None:
        super().__init__()
        self._plan, self._folder, self._tile_numbers = plan, folder, tile_bytes // FLOAT
        self._links: dict[str, Link] = {}
        self._file: WorkingFile | None = None
        self._end = 0
        self._threads = ThreadPoolExecutor(_THREADS)

    def __enter__(self) -> Self:
        if size := self._plan.disk.working_bytes:
            self._file = WorkingFile(self._folder, size, dirty_limit(self._plan))
            self.callback(self._file.close)
        return self

    def __exit__(self, *details: object) -> None:
        """Every copy ends before its memory is unlocked or its file is closed."""
        self._threads.shutdown(cancel_futures=True)
        for link in self._links.values():
            for buffer in link.buffers:
                self.callback(buffer.wait_for_device)
        super().__exit__(None, None, None)

    def store(self, shape: Sequence[int], tier: str, *, copied_to: str = HOST) -> Store:
        """Zeros. On the host, they are page-locked if that lets copies to the device `copied_to` overlap its work."""
        if tier == DISK:
            assert self._file is not None
            offset, self._end = self._end, self._end + on_whole_pages(FLOAT * math.prod(shape))
            assert self._end <= self._plan.disk.working_bytes
            return FileStore(self._file, offset, shape)
        if tier != HOST:
            return MemoryStore(torch.zeros(shape, dtype=torch.float32, device=tier))
        if not capabilities(copied_to).streams:
            return MemoryStore(host_zeros(shape, torch.float32))
        # A mapping of its own, as two locked ranges may not share a page. torch's pinned allocator would round the
        # size up to a power of two.
        memory = mmap.mmap(-1, FLOAT * math.prod(shape), flags=mmap.MAP_PRIVATE)
        tensor = torch.frombuffer(memory, dtype=torch.float32).view(*shape)
        self.enter_context(page_locked(tensor, copied_to))
        return MemoryStore(tensor)

    def link(self, device: str) -> Link:
        if device not in self._links:
            buffers = self.store((STAGING_BUFFERS, self._tile_numbers), HOST, copied_to=device)
            assert isinstance(buffers, MemoryStore)
            self._links[device] = Link(device, buffers.tensor, self._threads)
        return self._links[device]

    def wait(self) -> None:
        """Until the stores hold all that was written to them."""
        for link in self._links.values():
            link.wait()


def dirty_limit(plan: Plan) -> int:
    """A quarter of the memory that the machine, or its container, will have free once the run has taken its own."""
    spare = free_host_memory() + resident_memory() - plan.peak_bytes[HOST]
    return max(spare // 4, _LEAST_DIRTY_BYTES)
