"""The slot table as tensors: where each row's keys and values are in the shared KV cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwise.machine.capabilities import sent

ABSENT = -1


@dataclass(frozen=True, eq=False)
class SlotLookup:
    """Each prompt has a pool of cache slots, which its rows (beams or samples) share.

    All tensors are int64. Using them never makes the host synchronise with a device.
    """

    pools: Tensor
    """[rows]: the pool of each row."""
    lanes: Tensor
    """[rows]: each row's index among the rows of its pool."""
    members: Tensor
    """[pools, lanes]: the row at each such index. An unused entry holds an arbitrary row."""
    slots: Tensor
    """[rows, length]: the slot for each position, or ABSENT."""
    used: int
    """All slots are below this."""
    _copies: dict[torch.device, "SlotLookup"] = field(default_factory=dict, init=False)

    def on(self, device: torch.device) -> "SlotLookup":
        """This lookup on a device. It is copied there once, and all the layers there share the copy."""
        if device == self.pools.device:
            return self
        if device not in self._copies:
            tensors = self.pools, self.lanes, self.members, self.slots
            flat = sent(torch.cat([each.flatten() for each in tensors]), device)
            pools, lanes, members, slots = unpacked(flat, [each.shape for each in tensors])
            self._copies[device] = SlotLookup(pools, lanes, members, slots, self.used)
        return self._copies[device]


def unpacked(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(*shape) for part, shape in zip(parts, shapes, strict=True)]
