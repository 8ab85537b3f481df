"""Attention for one new token in each row, over keys and values that rows share."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import function, takes


@dataclass(frozen=True)
class Ancestry:
    """Where each row's history is stored. Both tensors are on the host."""

    pools: Tensor
    """[rows]: the pool that holds this row's keys and values."""
    slots: Tensor
    """[rows, length]: the slot in that pool for each position."""
    _copies: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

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

    def newest(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each row's pool and last slot."""
        pools, _, slots = self.on(device)
        return pools, slots[:, -1]

    @cached_property
    def newest_arrays(self) -> tuple[Any, Any]:
        return self.pools.numpy(), self.slots.numpy()[:, -1]

    @cached_property
    def for_kernel(self) -> tuple[int, int, int, int]:
        """Both tensors' addresses, and the rows and length."""
        tensors = self.pools, self.slots
        if len(self.pools) != len(self.slots) or not all(t.dtype is torch.long and t.is_contiguous() for t in tensors):
            raise ValueError("an ancestry needs contiguous int64 tensors with a row for each row")
        return self.pools.data_ptr(), self.slots.data_ptr(), len(self.slots), self.slots.shape[1]


class StepAttention:
    """Checked and bound to its tensors once, so that a replayed step costs little Python.

    query is [rows, heads, size], and keys and values are [pools, key heads, capacity, size].
    """

    def __init__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float | None) -> None:
        rows, heads, size = query.shape
        self._pools, key_heads, self._capacity, key_size = keys.shape
        if key_size != size or heads % key_heads:
            raise ValueError(f"a query of {tuple(query.shape)} does not suit keys of {tuple(keys.shape)}")
        self._tensors, self._scale, self._softcap = (
            (query.contiguous(), keys.contiguous(), values.contiguous()),
            scale,
            softcap,
        )
        self.out = query.new_empty(rows, heads, values.shape[3])
        self._sizes = rows, heads, key_heads, size, self._capacity
        self._kernel = None
        if softcap is None and takes(query, keys, values) and keys.shape == values.shape:
            self._kernel = partial(function("step_attention"), *(each.data_ptr() for each in self._tensors))
            self._out, self._threads = self.out.data_ptr(), torch.get_num_threads()

    def run(self, ancestry: Ancestry, bias: Tensor | None) -> None:
        """Fills `out`. The bias is added to the scores, and broadcasts to [rows, heads, length]."""
        pools, slots, rows, length = ancestry.for_kernel
        if rows != self._sizes[0] or ancestry.extent[0] > self._pools or ancestry.extent[1] > self._capacity:
            raise ValueError("the ancestry points outside the stored keys")
        if self._kernel is None:
            self.out.copy_(plain_step_attention(*self._tensors, ancestry, bias, self._scale, self._softcap))
            return
        address, strides = None, (0, 0)
        if bias is not None:
            bias = bias.float().expand(-1, -1, length).contiguous().expand(rows, self._sizes[1], length)
            address, strides = bias.data_ptr(), (bias.stride(0), bias.stride(1))
        self._kernel(pools, slots, address, self._out, *self._sizes, length, *strides, self._threads, self._scale)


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
