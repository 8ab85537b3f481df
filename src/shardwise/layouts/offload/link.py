"""Brings a tile of a store to the device that computes, and writes it back while the next tile is computed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise.layouts.offload.staging import Staging, StagingBuffer
from shardwise.weights.stores import FileStore, MemoryStore, Store


class Link:
    """With a page-locked store, the host never waits."""

    def __init__(self, device: str, staging: Staging) -> None:
        self.device, self.staging = torch.device(device), staging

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
        buffer = self.staging.next()
        earlier = [other for other in self.staging.buffers if other.last_tile == (store, first)]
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
