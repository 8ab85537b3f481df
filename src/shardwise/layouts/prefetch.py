"""Carries streamed weights to a GPU on a stream of its own, while the tile before is being multiplied."""

import torch
from torch import Tensor

from shardwise.weights.sources import TILE_BYTES


class _Slot:
    def __init__(self, device: torch.device) -> None:
        self.pinned = torch.empty(TILE_BYTES, dtype=torch.uint8, pin_memory=True)
        self.there = torch.empty(TILE_BYTES, dtype=torch.uint8, device=device)
        self.arrived, self.used = torch.Event(device), torch.Event(device)


class TilePrefetcher:
    """Two slots take turns. The host waits only when it is two tiles ahead of the link."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._copying = torch.Stream(self._device)
        self._copying.wait_stream(torch.accelerator.current_stream(self._device))
        self._slots = [_Slot(self._device), _Slot(self._device)]

    def to_device(self, tile: Tensor) -> Tensor:
        """The tile on the device. All work on it must be queued before the next is carried."""
        if tile.nbytes > TILE_BYTES or not tile.is_cpu:
            return tile.to(self._device)
        computing = torch.accelerator.current_stream(self._device)
        last, slot = self._slots
        self._slots.reverse()
        last.used.record(computing)
        pinned, there = (each[: tile.nbytes].view(tile.dtype).view(tile.shape) for each in (slot.pinned, slot.there))
        slot.arrived.synchronize()
        pinned.copy_(tile)
        self._copying.wait_event(slot.used)
        with self._copying:
            there.copy_(pinned, non_blocking=True)
        slot.arrived.record(self._copying)
        computing.wait_event(slot.arrived)
        return there
