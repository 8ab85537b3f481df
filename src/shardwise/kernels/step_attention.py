"""Attention for one new token in each row, over keys and values that rows share."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import launch, takes


@dataclass(frozen=True)
class Ancestry:
    """Where each row's history is stored. Both tensors are on the host."""

    pools: Tensor
    """[rows]: the pool that holds this row's keys and values."""
    slots: Tensor
    """[rows, length]: the slot in that pool for each position."""
    _copies: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)
    _newest: dict[tuple[torch.device, int, int], Tensor] = field(default_factory=dict)

    @cached_property
    def extent(self) -> tuple[int, int]:
        """How many pools and slots are needed to hold every index."""
        if min(int(self.pools.min()), int(self.slots.min())) < 0:
            raise ValueError("negative index")
        return int(self.pools.max()) + 1, int(self.slots.max()) + 1

    @cached_property
    def lanes(self) -> list[int]:
        """Each row's rank among the rows of its pool."""
        seen = [-1] * self.extent[0]
        ranks = []
        for pool in self.pools.tolist():
            seen[pool] += 1
            ranks.append(seen[pool])
        return ranks

    def on(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Pools, lanes and slots on a device. They are copied once, for all the layers there."""
        if device not in self._copies:
            lanes = torch.tensor(self.lanes)
            self._copies[device] = self.pools.to(device), lanes.to(device), self.slots.to(device)
        return self._copies[device]

    def newest(self, device: torch.device, heads: int, capacity: int) -> Tensor:
        """[rows * heads]: where each row's last position is, in a pool flattened to [pools * heads * capacity]."""
        if (key := (device, heads, capacity)) not in self._newest:
            places = (self.pools[:, None] * heads + torch.arange(heads)) * capacity + self.slots[:, -1:]
            self._newest[key] = places.flatten().to(device)
        return self._newest[key]


def step_attention(
    query: Tensor, keys: Tensor, values: Tensor, ancestry: Ancestry, bias: Tensor | None, scale: float
) -> Tensor:
    """Attention's output, [rows, heads, size].

    query is [rows, heads, size], and keys and values are [pools, key heads, capacity, size].
    bias is added to the scores, and broadcasts to [rows, heads, length].
    """
    rows, heads, size = query.shape
    pools, key_heads, capacity, key_size = keys.shape
    if key_size != size or heads % key_heads or not len(ancestry.pools) == len(ancestry.slots) == rows:
        raise ValueError(f"a query of {tuple(query.shape)} does not suit keys of {tuple(keys.shape)}")
    if ancestry.extent[0] > pools or ancestry.extent[1] > capacity:
        raise ValueError("the ancestry points outside the stored keys")
    if not takes(query, keys, values) or keys.shape != values.shape:
        return plain_step_attention(query, keys, values, ancestry, bias, scale)
    length = ancestry.slots.shape[1]
    if bias is not None:
        bias = bias.float().expand(-1, -1, length).contiguous().expand(rows, heads, length)
    inputs = [t.contiguous() for t in (query, keys, values, ancestry.pools.long(), ancestry.slots.long())]
    out = query.new_empty(rows, heads, size)
    launch(
        "step_attention",
        *(*inputs, bias, out),
        *(rows, heads, key_heads, size, capacity, length),
        *((0, 0) if bias is None else bias.stride()[:2]),
        torch.get_num_threads(),
        scale,
    )
    return out


def plain_step_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    ancestry: Ancestry,
    bias: Tensor | None,
    scale: float,
    softcap: float | None = None,
) -> Tensor:
    """The rows of one pool become the queries of one attention over all its slots, under a mask."""
    rows, heads, _ = query.shape
    pools, lanes, slots = ancestry.on(query.device)
    (count, used), width, key_heads = ancestry.extent, max(ancestry.lanes) + 1, keys.shape[1]

    def fold(per_row: Tensor) -> Tensor:  # [rows, heads, n] -> [pools, key heads, group * width, n]
        spread = per_row.new_zeros(count, width, *per_row.shape[1:]).index_put_((pools, lanes), per_row)
        return spread.transpose(1, 2).reshape(count, key_heads, -1, per_row.shape[-1])

    shape = (rows, heads, slots.shape[1])
    seen = query.new_zeros(()) if bias is None else bias.to(query.dtype)
    mask = query.new_full((rows, heads, used), -torch.inf)
    mask.scatter_(2, slots[:, None].expand(shape), seen.expand(shape))
    keys, values = keys[:count, :, :used], values[:count, :, :used]
    if softcap is None:
        out = functional.scaled_dot_product_attention(fold(query), keys, values, fold(mask), scale=scale)
    else:
        scores = softcap * torch.tanh(fold(query) @ keys.mT * (scale / softcap)) + fold(mask)
        out = scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    return out.reshape(count, heads, width, -1).transpose(1, 2)[pools, lanes]
