"""Copies streamed weights to an accelerator on a stream of its own, while the tile before is being multiplied."""

import torch
from torch import Tensor

from shardwise.layouts.device_buffers import device_buffers
from shardwise.layouts.locking import readers_of
from shardwise.machine.capabilities import capabilities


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
        if tile.is_contiguous() and (readers := readers_of(tile)) is not None:
            readers.add(buffer.inbound)
            return buffer.fill(tile)
        buffer.filled.synchronize()  # the last copy out of the pinned memory
        return buffer.fill(self._pinned[buffer][: tile.nbytes].view(tile.dtype).view(tile.shape).copy_(tile))
