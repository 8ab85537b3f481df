"""Brings a tile of a store to the device that computes, and writes it back while the next tile is computed."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from shardwise.layouts.prefetch import DeviceBuffer, device_buffers
from shardwise.machine.devices import HOST
from shardwise.weights.stores import FileStore, MemoryStore, Store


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

    def wait(self) -> None:
        for buffer in self.buffers:
            buffer.wait_for_device()
            buffer.wait()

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
