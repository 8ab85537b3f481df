"""One new token's attention in torch's own operations, for accelerators and for what the C kernel does not take.

The rows of one pool become the queries of one attention over all its slots, under a mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

ABSENT = -1
_ALIGNMENT = 16  # fused attention copies a mask whose rows are not aligned


@dataclass(frozen=True, eq=False)
class Lookup:
    """Where each row's history is stored. Using it never makes the host wait."""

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
    _copies: dict[torch.device, "Lookup"] = field(default_factory=dict, init=False)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.pools, self.lanes, self.members, self.slots]

    def on(self, device: torch.device) -> "Lookup":
        """It is copied once, for all the layers there."""
        if device == self.pools.device:
            return self
        if device not in self._copies:
            pools, lanes, members, slots = unpacked(packed(self.tensors).to(device), self.tensors)
            self._copies[device] = Lookup(pools, lanes, members, slots, self.used)
        return self._copies[device]

    def mask(self, bias: Tensor | None, query: Tensor, key_heads: int) -> Tensor:
        """What `pooled_attention` adds to its scores, from a bias that broadcasts to [rows, heads, length]."""
        rows, length = self.slots.shape
        bias = query.new_zeros(1, 1, 1) if bias is None else bias.to(query.dtype)
        shape = rows, bias.shape[1], length
        mask = query.new_full((*shape[:2], (self.used // _ALIGNMENT + 1) * _ALIGNMENT), -torch.inf)
        places = self.slots.remainder(mask.shape[2])  # what is absent lands in the spare end
        mask = mask.scatter_(2, places[:, None].expand(shape), bias.expand(shape))
        if shape[1] == 1:  # the groups of heads can share one mask
            mask, key_heads = mask.expand(-1, query.shape[1] // key_heads, -1), 1
        return self.folded(mask, key_heads)[..., : self.used]

    def folded(self, per_row: Tensor, key_heads: int) -> Tensor:
        """From [rows, heads, n] to [pools, key heads, group * lanes, n]."""
        spread = per_row[None] if self.members.numel() == len(per_row) == 1 else per_row[self.members]
        return spread.transpose(1, 2).reshape(len(self.members), key_heads, -1, per_row.shape[-1])


def packed(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])


def unpacked(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in like])
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]


def pooled_attention(
    query: Tensor, keys: Tensor, values: Tensor, lookup: Lookup, mask: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """query and the result are [rows, heads, size]; keys and values are [pools, key heads, capacity, size]."""
    count, width = lookup.members.shape
    queries, keys, values = (
        lookup.folded(query, keys.shape[1]),
        keys[:count, :, : lookup.used],
        values[:count, :, : lookup.used],
    )
    if softcap is None:
        out = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    else:
        scores = softcap * torch.tanh(queries @ keys.mT * (scale / softcap)) + mask
        out = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    out = out.reshape(count, query.shape[1], width, -1)
    return out[:, :, 0] if count == width == len(query) == 1 else out[lookup.pools, :, lookup.lanes]
