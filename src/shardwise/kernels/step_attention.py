"""Attention for one new token in each row, over keys and values that rows share."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from shardwise.kernels import gpu
from shardwise.kernels.int8_cache import restored, width_of
from shardwise.kernels.library import launch, variant
from shardwise.kernels.matrix import PLAIN_DTYPES
from shardwise.kernels.slot_lookup import EMPTY, TILE, SlotLookup
from shardwise.machine.capabilities import capabilities

GATHERED_TILES = 128
"""Where torch computes it, this many tiles' keys or values are copied out of the cache at a time."""
_DTYPES = (*PLAIN_DTYPES, torch.int8)  # as in step_attention.c


class StepAttention:
    """Attention for one decoding step, reused by all the layers that have the same additive bias.

    The bias broadcasts to [tiles, heads, TILE]. A query and its result are [rows, heads, size]. The cache is
    [slots, key heads, width], where a key begins each row and a value ends it. It may be quantised.
    """

    def __init__(self, lookup: SlotLookup, bias: Tensor | None) -> None:
        self._lookup, self._parts = lookup, torch.empty(0)
        self._bias = None if bias is None else bias.float().expand(len(lookup.slots), -1, TILE).contiguous()
        self._bias_heads = 1 if self._bias is None else self._bias.shape[1]

    def __call__(
        self, query: Tensor, stored: Tensor, value_size: int, scale: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """`sinks` has a score for each head, which takes part in the softmax and has no value."""
        lookup, (rows, heads, size), (capacity, key_heads, _) = self._lookup, query.shape, stored.shape
        width, dtype = width_of(stored), query.dtype
        if max(size, value_size) > width or heads % key_heads:
            raise ValueError(f"a query of {tuple(query.shape)} does not suit keys of {tuple(stored.shape)}")
        if lookup.rows != rows or lookup.capacity > capacity:
            raise ValueError("the lookup points outside the stored keys")
        sinks = None if sinks is None else sinks.to(stored.device, torch.float32).reshape(heads).contiguous()
        is_readable = stored.is_contiguous() and stored.dtype in _DTYPES
        if is_readable and capabilities(stored.device).step_attention:
            return self._in_triton(query.contiguous(), stored, value_size, scale, softcap, sinks)
        if not (is_readable and variant() and stored.is_cpu):
            return self._in_torch(query, stored, value_size, scale, softcap, sinks).to(dtype)
        query, tiles = query.float(), lookup.slots.shape[0]
        if self._parts.numel() < (needed := tiles * heads * (value_size + 2)):
            self._parts = query.new_empty(needed)
        query, out = query if query.stride(2) == 1 else query.contiguous(), query.new_empty(rows, heads, value_size)
        tensors = query, stored, lookup.bounds, lookup.slots, self._bias, sinks, self._parts, out
        sizes = rows, heads, key_heads, width, size, value_size, _DTYPES.index(stored.dtype), *query.stride()[:2]
        launch("step_attention", *tensors, *sizes, self._bias_heads, torch.get_num_threads(), scale, softcap or 0)
        return out.to(dtype)

    def _in_triton(
        self, query: Tensor, stored: Tensor, value_size: int, scale: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """Each tile is a program of its own, so a long history fills the card. Without `maxnreg` some would spill."""
        lookup, (rows, heads, size), (_, key_heads, stride) = self._lookup, query.shape, stored.shape
        tiles, y = len(lookup.slots), query.new_empty(rows, heads, value_size)
        parts = [stored.new_empty(tiles, heads, each, dtype=torch.float32) for each in (value_size, 1)]
        tensors = query, stored, lookup.slots, lookup.owners, self._bias
        grid, registers = (tiles, key_heads, heads / key_heads / 16), 255 if stored.dtype == torch.int8 else 168
        sizes = heads, key_heads, self._bias_heads, stride, width_of(stored), size, value_size, TILE
        gpu.launch("attend_tiles", grid, *parts, *tensors, float(scale), softcap or 0, *sizes, maxnreg=registers)
        gpu.launch("join_tiles", (rows, heads, value_size / 32), y, *parts, lookup.bounds, sinks, heads, value_size, 32)
        return y

    def _in_torch(
        self, query: Tensor, stored: Tensor, value_size: int, scale: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """Scores are float32, as in a fused kernel. No sum takes in another row's tile, even with a weight of 0."""
        owners, (rows, heads, size), key_heads = self._lookup.owners, query.shape, stored.shape[1]
        queries = (query.float() * scale).reshape(rows, key_heads, -1, size)[owners]
        keys, values = (self._gathered(stored, part, query.dtype) for part in (slice(size), slice(-value_size, None)))
        scores = torch.cat([queries[at] @ each.float().mT for at, each in keys]).view(-1, heads, TILE)
        scores = (scores if softcap is None else (scores / softcap).tanh() * softcap) + self._mask
        highest = self._by_row(scores.amax(2), "max")
        weights = (scores - highest[owners, :, None]).exp()
        totals = self._by_row(weights.sum(2), "sum")
        totals = totals if sinks is None else totals + (sinks - highest).exp()
        weights = (weights / totals[owners, :, None]).view(len(owners), key_heads, -1, TILE)
        parts = torch.cat([weights[at].to(each.dtype) @ each for at, each in values])
        return self._by_row(parts.float(), "sum").view(rows, heads, value_size)

    @cached_property
    def _mask(self) -> Tensor:
        return torch.where(self._lookup.slots[:, None] == EMPTY, -torch.inf, 0 if self._bias is None else self._bias)

    def _gathered(self, stored: Tensor, part: slice, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yields this part of some tiles' rows at a time, as [tiles, key heads, TILE, size]."""
        slots, heads = self._lookup.slots[:, None], torch.arange(stored.shape[1], device=stored.device)[:, None]
        for start in range(0, len(slots), GATHERED_TILES):
            at = slice(start, start + GATHERED_TILES)
            if stored.dtype == torch.int8:
                yield at, restored(stored[slots[at], heads], dtype)[..., part]
            else:
                yield at, stored[slots[at], heads, part]

    def _by_row(self, of_tiles: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(of_tiles, reduction, offsets=self._lookup.bounds, unsafe=True)
