"""Attention for one new token in each row, over keys and values that rows share."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from shardwise.kernels import gpu
from shardwise.kernels.library import launch, variant
from shardwise.kernels.matrix import PLAIN_DTYPES
from shardwise.kernels.slot_lookup import EMPTY, TILE, SlotLookup
from shardwise.machine.capabilities import capabilities

GATHERED_TILES = 128
"""Where torch computes it, this many tiles' keys or values are copied out of the cache at a time."""


class StepAttention:
    """Attention for one decoding step, reused by all the layers that have the same additive bias.

    The bias broadcasts to [tiles, heads, TILE]. A query and its result are [rows, heads, size]. The cache is
    [slots, key heads, width], where a key begins each row and a value ends it.
    """

    def __init__(self, lookup: SlotLookup, bias: Tensor | None) -> None:
        self._lookup, self._parts = lookup, torch.empty(0)
        self._bias = None if bias is None else bias.float().expand(len(lookup.slots), -1, TILE).contiguous()
        self._bias_heads = 1 if self._bias is None else self._bias.shape[1]

    def __call__(
        self, query: Tensor, stored: Tensor, value_size: int, scale: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """`sinks` has a score for each head, which takes part in the softmax and has no value."""
        lookup, (rows, heads, size), (capacity, key_heads, width) = self._lookup, query.shape, stored.shape
        if max(size, value_size) > width or heads % key_heads:
            raise ValueError(f"a query of {tuple(query.shape)} does not suit keys of {tuple(stored.shape)}")
        if lookup.rows != rows or lookup.capacity > capacity:
            raise ValueError("the lookup points outside the stored keys")
        sinks = None if sinks is None else sinks.float().reshape(heads).contiguous()
        is_readable = stored.is_contiguous() and stored.dtype in PLAIN_DTYPES
        if is_readable and capabilities(stored.device).step_attention:
            return self._in_triton(query.contiguous(), stored, value_size, scale, softcap, sinks)
        query = query.float()
        if not (is_readable and variant() and stored.is_cpu):
            return self._in_torch(query * scale, stored, value_size, softcap, sinks).to(stored.dtype)
        tiles = lookup.slots.shape[0]
        if self._parts.numel() < (needed := tiles * heads * (value_size + 2)):
            self._parts = query.new_empty(needed)
        query, out = query if query.stride(2) == 1 else query.contiguous(), query.new_empty(rows, heads, value_size)
        tensors = query, stored, lookup.bounds, lookup.slots, self._bias, sinks, self._parts, out
        sizes = rows, heads, key_heads, width, size, value_size, PLAIN_DTYPES.index(stored.dtype), *query.stride()[:2]
        launch("step_attention", *tensors, *sizes, self._bias_heads, torch.get_num_threads(), scale, softcap or 0)
        return out.to(stored.dtype)

    def _in_triton(
        self, query: Tensor, stored: Tensor, value_size: int, scale: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """Each tile is a program of its own, so a long history fills the card. Without `maxnreg` some would spill."""
        lookup, (rows, heads, size), (_, key_heads, width) = self._lookup, query.shape, stored.shape
        tiles, y = len(lookup.slots), stored.new_empty(rows, heads, value_size)
        parts = [stored.new_empty(tiles, heads, each, dtype=torch.float32) for each in (value_size, 1)]
        tensors = query, stored, lookup.slots, lookup.owners, self._bias
        grid = tiles, key_heads, heads / key_heads / 16
        numbers = float(scale), softcap or 0, heads, key_heads, self._bias_heads, width, size, value_size, TILE
        gpu.launch("attend_tiles", grid, *parts, *tensors, *numbers, maxnreg=168)
        gpu.launch("join_tiles", (rows, heads, value_size / 32), y, *parts, lookup.bounds, sinks, heads, value_size, 32)
        return y

    def _in_torch(
        self, query: Tensor, stored: Tensor, value_size: int, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """Scores are float32, as in a fused kernel. No sum takes in another row's tile, even with a weight of 0."""
        owners, (rows, heads, size), key_heads = self._lookup.owners, query.shape, stored.shape[1]
        queries = query.reshape(rows, key_heads, -1, size)[owners]
        scores = torch.cat([queries[at] @ keys.float().mT for at, keys in self._gathered(stored[..., :size])])
        scores = scores.view(-1, heads, TILE)
        scores = (scores if softcap is None else (scores / softcap).tanh() * softcap) + self._mask
        highest = self._by_row(scores.amax(2), "max")
        weights = (scores - highest[owners, :, None]).exp()
        totals = self._by_row(weights.sum(2), "sum")
        totals = totals if sinks is None else totals + (sinks - highest).exp()
        weights = (weights / totals[owners, :, None]).to(stored.dtype).view(len(owners), key_heads, -1, TILE)
        parts = torch.cat([weights[at] @ values for at, values in self._gathered(stored[..., -value_size:])])
        return self._by_row(parts.float(), "sum").view(rows, heads, value_size)

    @cached_property
    def _mask(self) -> Tensor:
        return torch.where(self._lookup.slots[:, None] == EMPTY, -torch.inf, 0 if self._bias is None else self._bias)

    def _gathered(self, stored: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields some tiles at a time, as [tiles, key heads, TILE, size]."""
        slots, heads = self._lookup.slots[:, None], torch.arange(stored.shape[1], device=stored.device)[:, None]
        for start in range(0, len(slots), GATHERED_TILES):
            at = slice(start, start + GATHERED_TILES)
            yield at, stored[slots[at], heads]

    def _by_row(self, of_tiles: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(of_tiles, reduction, offsets=self._lookup.bounds, unsafe=True)
