"""Brings a tile of a store to the device that computes, and writes it back while the next tile is computed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise.layouts.offload.staging import Staging, StagingBuffer
from shardwise.machine.devices import HOST
from shardwise.weights.stores import FileStore, MemoryStore, Store


class Link:
    """For the CPU, and for a device whose copies block."""

    def __init__(self, device: str, staging: Staging) -> None:
        self.device, self.staging = torch.device(device), staging
        self._on_device = {
            buffer: torch.empty(staging.size, dtype=torch.float32, device=device)
            for buffer in (staging.buffers if device != HOST else ())
        }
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
        with self._copied(buffer, on_host, earlier, load=load, save=save) as numbers:
            yield numbers
        if save and isinstance(store, FileStore):
            buffer.start(self._write, buffer, store, first, on_host)

    def _write(self, buffer: StagingBuffer, store: FileStore, first: int, values: Tensor) -> None:
        self._wait_for_copies(buffer)
        store.save(first, values)

    @contextmanager
    def _copied(
        self, buffer: StagingBuffer, on_host: Tensor, earlier: list[StagingBuffer], *, load: bool, save: bool
    ) -> Iterator[Tensor]:
        if not self._on_device:
            yield on_host
            return
        on_device = self._on_device[buffer][: len(on_host)]
        yield on_device.copy_(on_host) if load else on_device
        if save:
            on_host.copy_(on_device)

    def _wait_for_copies(self, buffer: StagingBuffer) -> None:
        """Until the device has finished with the tile that this buffer last stood for."""

    def synchronize(self) -> None:
        for buffer in self.staging.buffers:
            self._wait_for_copies(buffer)


class StreamLink(Link):
    """Each direction has a stream of its own. With a page-locked store, the host never waits."""

    def __init__(self, device: str, staging: Staging) -> None:
        super().__init__(device, staging)
        self._module = torch.get_device_module(self.device)
        self._inbound, self._outbound = (self._module.Stream(self.device) for _ in range(2))
        self._released = {buffer: self._module.Event() for buffer in staging.buffers}
        # The allocator may have given the buffers memory that queued work still uses.
        self._inbound.wait_stream(self._module.current_stream(self.device))

    @contextmanager
    def _copied(
        self, buffer: StagingBuffer, on_host: Tensor, earlier: list[StagingBuffer], *, load: bool, save: bool
    ) -> Iterator[Tensor]:
        computing = self._module.current_stream(self.device)
        on_device = self._on_device[buffer][: len(on_host)]
        for each in (buffer, *earlier):
            self._inbound.wait_event(self._released[each])
        if load:
            with self._module.stream(self._inbound):
                on_device.copy_(on_host, non_blocking=True)
        computing.wait_stream(self._inbound)
        try:
            yield on_device
        except BaseException:
            save = False
            raise
        finally:  # a pass that ran out of memory is tried again, with the same buffers
            self._outbound.wait_stream(computing)
            if save:
                with self._module.stream(self._outbound):
                    on_host.copy_(on_device, non_blocking=True)
            self._released[buffer].record(self._outbound)

    def _wait_for_copies(self, buffer: StagingBuffer) -> None:
        self._released[buffer].synchronize()
