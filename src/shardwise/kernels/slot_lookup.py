"""How rows that share stored keys and values find their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

ABSENT = -1


@dataclass(frozen=True, eq=False)
class SlotLookup:
    """All are int64. Using it never makes the host wait for a device."""

    pools: Tensor
    """[rows]"""
    lanes: Tensor
    """[rows]: each row's place among those of its pool."""
    members: Tensor
    """[pools, lanes]: the row in each place. An empty place holds any row."""
    slots: Tensor
    """[rows, length]: the slot for each position, or ABSENT."""
    used: int
    """All slots are below this."""
    _copies: dict[torch.device, "SlotLookup"] = field(default_factory=dict, init=False)

    def on(self, device: torch.device) -> "SlotLookup":
        """It is copied once, for all the layers there."""
        if device == self.pools.device:
            return self
        if device not in self._copies:
            tensors = self.pools, self.lanes, self.members, self.slots
            flat = torch.cat([each.flatten() for each in tensors]).to(device)
            pools, lanes, members, slots = unpacked(flat, [each.shape for each in tensors])
            self._copies[device] = SlotLookup(pools, lanes, members, slots, self.used)
        return self._copies[device]


def unpacked(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(*shape) for part, shape in zip(parts, shapes, strict=True)]
