"""Copies tiles between the host and an accelerator on streams of their own, while other tiles are computed on.

Streamed weights are page-locked where they lie on the host, so that the accelerator reads them at the link's rate.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import capabilities
from shardwise.weights.sources import MemoryTensor, TensorSource

_MOST_LOCKED = psutil.virtual_memory().total // 2  # The system can neither swap nor compact what is locked.
_readers: dict[int, set[Any]] = {}
"""Has the address of each locked storage, with the streams that have copied from it."""
_locked_bytes = 0


@contextmanager
def page_locked(tensor: Tensor, device: str) -> Iterator[None]:
    """Locks a tensor's whole storage. It is unlocked once the streams that copied from it have finished."""
    global _locked_bytes
    storage = tensor.untyped_storage()
    with capabilities(device).page_locked(torch.empty(0, dtype=torch.uint8).set_(storage)):
        _readers[storage.data_ptr()] = set()
        _locked_bytes += storage.nbytes()
        try:
            yield
        finally:
            _locked_bytes -= storage.nbytes()
            for stream in _readers.pop(storage.data_ptr()):
                stream.synchronize()


def lock_pages(source: TensorSource, device: str) -> None:
    """Locks a source's host memory until the source is collected. What cannot be locked is staged when it is copied."""
    for each in source.walk() if capabilities(device).streams else ():
        if isinstance(each, MemoryTensor) and each.tensor.is_cpu and 0 < each.nbytes <= _MOST_LOCKED - _locked_bytes:
            lock = ExitStack()
            with suppress(ShardwiseError):
                if each.tensor.untyped_storage().data_ptr() not in _readers:
                    lock.enter_context(page_locked(each.tensor, device))
            weakref.finalize(each, lock.close).atexit = False


class DeviceBuffer:
    """Room for one tile on a device. Each `fill` is followed by the work on that tile, and then by `release`."""

    def __init__(self, memory: Tensor, module: Any, inbound: Any, outbound: Any) -> None:
        self._memory, self._module, self.inbound, self._outbound = memory, module, inbound, outbound
        self._overlaps = module is not torch.cpu
        self.filled, self.released = module.Event(), module.Event()

    def fill(self, tile: Tensor, *, load: bool = True, after: Iterable["DeviceBuffer"] = ()) -> Tensor:
        """Gives the tile on the device, or without `load` only room for it. `after` may still be writing it back."""
        on_device = self._memory[: tile.nbytes].view(tile.dtype).view(tile.shape)
        for buffer in (self, *after):
            self.inbound.wait_event(buffer.released)
        if load:
            with self._module.stream(self.inbound):
                on_device.copy_(tile, non_blocking=self._overlaps)
        self.filled.record(self.inbound)
        self._module.current_stream(self._memory.device).wait_event(self.filled)
        return on_device

    def release(self, back_to: Tensor | None = None) -> None:
        """All work on the tile must be queued by now. Once that is done, the tile is copied to `back_to`."""
        self.released.record(self._module.current_stream(self._memory.device))
        if back_to is not None:
            self._outbound.wait_event(self.released)
            with self._module.stream(self._outbound):
                back_to.copy_(self._memory[: back_to.nbytes].view(back_to.dtype), non_blocking=self._overlaps)
            self.released.record(self._outbound)


def device_buffers(device: str, count: int, size: int) -> list[DeviceBuffer]:
    """Each has `size` bytes. A device without streams gets the CPU's, which do nothing, and its copies block."""
    module: Any = torch.get_device_module(device) if capabilities(device).streams else torch.cpu
    memory = [torch.empty(size, dtype=torch.uint8, device=device) for _ in range(count)]
    inbound, outbound = (module.Stream(memory[0].device) for _ in range(2))
    # The allocator may have given the buffers memory that queued work still uses.
    inbound.wait_stream(module.current_stream(memory[0].device))
    return [DeviceBuffer(each, module, inbound, outbound) for each in memory]


class TilePrefetcher:
    """Double buffering: the host waits only when it is two tiles ahead of the link."""

    def __init__(self, device: str, tile_bytes: int) -> None:
        self._device, self._tile_bytes = torch.device(device), tile_bytes
        self._buffers = device_buffers(device, 2, tile_bytes)
        self._pinned = {buffer: capabilities(device).allocate_pinned(tile_bytes) for buffer in self._buffers}

    def to_device(self, tile: Tensor) -> Tensor:
        """Gives the tile on the device. All work on it must be queued before the next tile is asked for.

        A page-locked tile is copied from where it lies, and the host does not wait.
        """
        if tile.nbytes > self._tile_bytes or not tile.is_cpu:
            return tile.to(self._device)
        previous, buffer = self._buffers
        self._buffers.reverse()
        previous.release()
        if tile.is_contiguous() and (readers := _readers.get(tile.untyped_storage().data_ptr())) is not None:
            readers.add(buffer.inbound)
            return buffer.fill(tile)
        buffer.filled.synchronize()  # the last copy out of the pinned memory
        return buffer.fill(self._pinned[buffer][: tile.nbytes].view(tile.dtype).view(tile.shape).copy_(tile))
