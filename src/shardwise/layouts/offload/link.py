"""Brings a tile of a store to the device that computes, and writes it back while the next tile is computed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise.layouts.device_buffers import device_buffers
from shardwise.layouts.offload.staging import Staging, StagingBuffer
from shardwise.machine.devices import HOST
from shardwise.weights.stores import FileStore, MemoryStore, Store


class Link:
    """Each staging buffer has a twin on the device. With a page-locked store, the host never waits."""

    def __init__(self, device: str, staging: Staging) -> None:
        self.device, self.staging = torch.device(device), staging
        count, size = len(staging.buffers), staging.buffers[0].numbers.nbytes
        twins = () if device == HOST else device_buffers(device, count, size)
        self._twins = dict(zip(staging.buffers, twins, strict=False))
        self._last_tile: dict[StagingBuffer, tuple[Store, int]] = {}
        """What each buffer last held, which may still be on its way back to its store."""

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
        earlier = [other for other, tile in self._last_tile.items() if tile == (store, first)]
        self._last_tile[buffer] = store, first
        if isinstance(store, FileStore):
            for other in earlier:
                other.wait()
            self._wait_for_copies(buffer)
            on_host = buffer.numbers[:count]
            if load:
                store.load(first, on_host)
        else:
            on_host = store.numbers(first, count)
        if twin := self._twins.get(buffer):
            back_to = None
            try:
                yield twin.fill(on_host, load=load, after=[self._twins[other] for other in earlier])
                back_to = on_host if save else None
            finally:  # a pass that ran out of memory is tried again, with the same buffers
                twin.release(back_to)
        else:
            yield on_host
        if save and isinstance(store, FileStore):
            buffer.start(self._write, buffer, store, first, on_host)

    def _write(self, buffer: StagingBuffer, store: FileStore, first: int, values: Tensor) -> None:
        self._wait_for_copies(buffer)
        store.save(first, values)

    def _wait_for_copies(self, buffer: StagingBuffer) -> None:
        """Waits until the device has finished with the tile that this buffer last stood for."""
        if twin := self._twins.get(buffer):
            twin.released.synchronize()

    def synchronize(self) -> None:
        for buffer in self.staging.buffers:
            self._wait_for_copies(buffer)
