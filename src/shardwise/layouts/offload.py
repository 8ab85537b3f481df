"""Holds the state of a training run that is written, as well as read, on a device, the host or disk.

A `Workspace` allocates the stores, a `Link` brings their tiles to where they are used, and a `Gradient` sums into one.
"""

import copy
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.layouts.prefetch import DeviceBuffer, device_buffers, page_locked
from shardwise.machine.allocator import host_zeros
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.machine.host import free_host_memory, resident_memory
from shardwise.planning.costs import FLOAT
from shardwise.planning.plan import DISK, Plan
from shardwise.planning.workloads.training_costs import STAGING_BUFFERS, on_whole_pages
from shardwise.runtime.layers.linear import add_outer_product
from shardwise.sizes import MIB
from shardwise.weights.sources import TensorSource
from shardwise.weights.stores import FileStore, MemoryStore, Store, WorkingFile

_THREADS = 4  # for reading and writing; an update reads four stores at once
_LEAST_DIRTY_BYTES = 64 * MIB
_SMALLEST_SHARE = 64  # of a staging buffer, that is worth a tile of its own


class StagingBuffer:
    """Room for a tile on the host. Its `twin` is the same on the device that computes, unless that is the host."""

    def __init__(self, numbers: Tensor, twin: DeviceBuffer | None, threads: Executor) -> None:
        self.numbers, self.twin, self._threads = numbers, twin, threads
        self.last_tile: tuple[Store, int] | None = None
        """The store and the place of what it last held, which may still be on its way back."""
        self._jobs: list[Future[None]] = []

    def start(self, job: Callable[..., None], *arguments: Any) -> None:
        """Reads into this buffer, or writes out of it, in another thread."""
        self._jobs.append(self._threads.submit(job, *arguments))

    def wait(self) -> None:
        """Raises the error of a job that failed."""
        while self._jobs:
            self._jobs.pop().result()

    def wait_for_device(self) -> None:
        if self.twin:
            self.twin.released.synchronize()


class Link:
    """Its buffers are used in turn, so that threads can read and write some while another is computed on.

    With a page-locked store, the host never waits.
    """

    def __init__(self, device: str, memory: Tensor, threads: Executor) -> None:
        """`memory` is [buffers, numbers]."""
        twins = [None] * len(memory) if device == HOST else device_buffers(device, len(memory), memory[0].nbytes)
        self.buffers = [StagingBuffer(row, twin, threads) for row, twin in zip(memory, twins, strict=True)]
        self.device, self.size = torch.device(device), memory.shape[1]
        self._turns = cycle(self.buffers)

    def next_buffer(self) -> StagingBuffer:
        """Returns the buffer that has rested longest, once its jobs have finished."""
        (buffer := next(self._turns)).wait()
        return buffer

    def is_local(self, store: Store) -> bool:
        return isinstance(store, MemoryStore) and store.tensor.device == self.device

    @contextmanager
    def tile(self, store: Store, first: int, count: int, *, load: bool, save: bool) -> Iterator[Tensor]:
        """`count` numbers of the flattened store, on the device. Without `load`, their values are arbitrary.

        Two tiles of one store must be the same, or not overlap.
        """
        if isinstance(store, MemoryStore) and self.is_local(store):
            yield store.numbers(first, count)
            return
        buffer = self.next_buffer()
        earlier = [other for other in self.buffers if other.last_tile == (store, first)]
        buffer.last_tile = store, first
        if isinstance(store, FileStore):
            for other in earlier:
                other.wait()
            buffer.wait_for_device()
            on_host = buffer.numbers[:count]
            if load:
                store.load(first, on_host)
        else:
            on_host = store.numbers(first, count)
        if twin := buffer.twin:
            back_to = None
            try:
                yield twin.fill(on_host, load=load, after=[other.twin for other in earlier if other.twin])
                back_to = on_host if save else None
            finally:  # a pass that ran out of memory is tried again, with the same buffers
                twin.release(back_to)
        else:
            yield on_host
        if save and isinstance(store, FileStore):
            buffer.start(_write, buffer, store, first, on_host)


def _write(buffer: StagingBuffer, store: FileStore, first: int, values: Tensor) -> None:
    buffer.wait_for_device()
    store.save(first, values)


class Workspace(ExitStack):
    """Closing it frees the working file and unlocks the host's pages."""

    def __init__(self, plan: Plan, folder: Path, tile_bytes: int) -> None:
        super().__init__()
        self._plan, self._tile_numbers = plan, tile_bytes // FLOAT
        self._links: dict[str, Link] = {}
        self._buffers: list[StagingBuffer] = []
        self._file: WorkingFile | None = None
        self._end = 0
        self._threads = ThreadPoolExecutor(_THREADS)
        if size := plan.disk.working_bytes:
            # Unwritten pages get a quarter of the memory that is free once the run has taken its own.
            spare = free_host_memory() + resident_memory() - plan.peak_bytes[HOST]
            self._file = WorkingFile(folder, size, max(spare // 4, _LEAST_DIRTY_BYTES))
            self.callback(self._file.close)

    def __exit__(self, *details: object) -> None:
        """Every copy ends before its memory is unlocked or its file is closed."""
        self._threads.shutdown(cancel_futures=True)
        for buffer in self._buffers:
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
            self._buffers += self._links[device].buffers
        return self._links[device]

    def wait(self) -> None:
        """Until the stores hold all that was written to them."""
        for buffer in self._buffers:
            buffer.wait_for_device()
            buffer.wait()


class Gradient:
    """Sums a weight's gradient in a store, a tile at a time. A tile that nothing was added to is zero, and is not read.

    Its rows run through all dimensions but the last.
    """

    def __init__(self, store: Store, link: Link) -> None:
        self.store, self._link = store, link
        self.columns = store.shape[-1]
        self.tiles = _tiles(store.shape, link.size)
        self._norms: dict[range, Tensor | None] = {}
        """Of the tiles that were added to. That of a tile in the device's own memory is taken only when needed."""
        self.upcoming: list[tuple[TensorSource, Gradient]] = []
        """The weights that backward comes to next, with their gradients."""
        self._first = 0
        """The row at which additions begin."""

    def add_outer_product(self, left: Tensor, right: Tensor, factor: float) -> None:
        if not len(left):
            return
        for weight, gradient in self.upcoming:
            weight.read_ahead()
            if gradient._norms:
                gradient.store.read_ahead()
        for rows, total in self._parts(left.shape[1]):
            add_outer_product(total, left[:, rows], right, factor)

    def add(self, whole: Tensor) -> None:
        whole = whole.reshape(-1, self.columns)
        for rows, total in self._parts(len(whole)):
            total.add_(whole[rows])

    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        assert not self._first, "an expert is not an embedding"
        for tile in self.tiles:
            inside = ((ids >= tile.start) & (ids < tile.stop)).nonzero()[:, 0]
            if len(inside):
                chosen, at = torch.stack([inside, ids[inside] - tile.start]).to(rows.device)
                with self._adding(tile) as total:
                    total.index_add_(0, at, rows.index_select(0, chosen).float())

    def expert(self, index: int) -> "Gradient":
        """Shares the store, the norms and `upcoming` with this gradient, and adds to one matrix of the stack."""
        part = copy.copy(self)
        part._first = index * self.store.shape[-2]
        return part

    def is_zero(self, tile: range) -> bool:
        return tile not in self._norms

    def norm(self) -> Tensor:
        """On the device that computes, so that asking for it does not wait for that device."""
        norms = [torch.zeros((), device=self._link.device)]
        for tile, norm in self._norms.items():
            if norm is None:
                with self._link.tile(self.store, *self.span(tile), load=True, save=False) as numbers:
                    norm = torch.linalg.vector_norm(numbers)
            norms.append(norm)
        total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return total

    def discard(self) -> None:
        self._norms.clear()

    def span(self, tile: range) -> tuple[int, int]:
        """The index of its first number in the flattened store, and how many it has."""
        return tile.start * self.columns, len(tile) * self.columns

    def _parts(self, count: int) -> Iterator[tuple[slice, Tensor]]:
        """Yields `count` rows to add to, a tile at a time. The slices count from the first of them."""
        first = self._first
        for tile in self.tiles:
            start, stop = max(tile.start, first), min(tile.stop, first + count)
            if start < stop:
                with self._adding(tile) as total:
                    yield slice(start - first, stop - first), total[start - tile.start : stop - tile.start]

    @contextmanager
    def _adding(self, tile: range) -> Iterator[Tensor]:
        zero = self.is_zero(tile)
        with self._link.tile(self.store, *self.span(tile), load=not zero, save=True) as numbers:
            yield (numbers.zero_() if zero else numbers).view(len(tile), self.columns)
            self._norms[tile] = None if self._link.is_local(self.store) else torch.linalg.vector_norm(numbers)


def _tiles(shape: Sequence[int], most: int) -> list[range]:
    """Ranges of rows with at most `most` numbers each. One does not span two experts, unless they are very small."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    matrix = shape[-2] if shape[-2] * columns * _SMALLEST_SHARE >= most else rows
    step = math.ceil(matrix / math.ceil(matrix / (most // columns)))
    return [
        range(start, min(start + step, first + matrix))
        for first in range(0, rows, matrix)
        for start in range(first, first + matrix, step)
    ]
