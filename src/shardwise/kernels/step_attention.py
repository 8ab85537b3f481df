"""Attention on the host for one new token in each row, over keys and values that rows share."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from shardwise.kernels.library import function, takes
from shardwise.kernels.pooled_attention import Lookup, pooled_attention


@dataclass(frozen=True)
class Ancestry:
    """Where each row's history is stored. Both tensors are on the host."""

    pools: Tensor
    """[rows]: the pool that holds this row's keys and values."""
    slots: Tensor
    """[rows, length]: the slot in that pool for each position."""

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

    @cached_property
    def lookup(self) -> Lookup:
        lanes = torch.tensor(self.lanes)
        members = lanes.new_zeros(self.extent[0], max(self.lanes) + 1)
        members[self.pools, lanes] = torch.arange(len(lanes))
        return Lookup(self.pools, lanes, members, self.slots, self.extent[1])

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
            mask = ancestry.lookup.mask(bias, self._tensors[0], self._sizes[2])
            self.out.copy_(pooled_attention(*self._tensors, ancestry.lookup, mask, self._scale, self._softcap))
            return
        address, strides = None, (0, 0)
        if bias is not None:
            bias = bias.float().expand(-1, -1, length).contiguous().expand(rows, self._sizes[1], length)
            address, strides = bias.data_ptr(), (bias.stride(0), bias.stride(1))
        self._kernel(pools, slots, address, self._out, *self._sizes, length, *strides, self._threads, self._scale)
