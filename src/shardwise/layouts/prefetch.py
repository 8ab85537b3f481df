"""Copies streamed weights to an accelerator on a stream of its own, while the tile before is being multiplied."""

import torch
from torch import Tensor

from shardwise.layouts.locking import lock_of
from shardwise.machine.capabilities import capabilities


class _Buffer:
    """Room for one tile in pinned memory and on the device."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.pinned = capabilities(device).allocate_pinned(size)
        self.on_device = torch.empty(size, dtype=torch.uint8, device=device)
        self.copied, self.consumed = (torch.get_device_module(device).Event() for _ in range(2))


class TilePrefetcher:
    """Double buffering: the host waits only when it is two tiles ahead of the link."""

    def __init__(self, device: str, tile_bytes: int) -> None:
        self._device, self._tile_bytes = torch.device(device), tile_bytes
        self._module = torch.get_device_module(self._device)
        self._buffers = [_Buffer(self._device, tile_bytes) for _ in range(2)]
        self._copying = self._module.Stream(self._device)
        # The allocator may have given the buffers memory that queued work still uses.
        self._copying.wait_stream(self._module.current_stream(self._device))

    def to_device(self, tile: Tensor, *, page_locked: bool = False) -> Tensor:
        """The tile on the device. All work on it must be queued before the next tile is asked for.

        A `page_locked` tile is copied from where it lies, and the host does not wait.
        """
        if tile.nbytes > self._tile_bytes or not tile.is_cpu:
            return tile.to(self._device)
        if tile.is_contiguous() and (lock := lock_of(tile)):
            lock.readers.add(self._copying)
            page_locked = True
        computing = self._module.current_stream(self._device)
        previous, buffer = self._buffers
        self._buffers.reverse()
        previous.consumed.record(computing)
        pinned, on_device = (
            each[: tile.nbytes].view(tile.dtype).view(tile.shape) for each in (buffer.pinned, buffer.on_device)
        )
        if not page_locked:
            buffer.copied.synchronize()  # the last copy out of the pinned buffer
            pinned.copy_(tile)
        self._copying.wait_event(buffer.consumed)
        with self._module.stream(self._copying):
            on_device.copy_(tile if page_locked else pinned, non_blocking=True)
        buffer.copied.record(self._copying)
        computing.wait_event(buffer.copied)
        return on_device
