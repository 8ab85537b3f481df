"""Attention for one new token in each row, over keys and values that rows share."""

import torch
from torch import Tensor

from shardwise.kernels.fused_attention import fused_attention
from shardwise.kernels.library import launch, takes
from shardwise.kernels.slot_lookup import SlotLookup

_ALIGNMENT = 16  # fused attention copies a mask whose rows are not aligned


class StepAttention:
    """Attention for one decoding step, reused by all the layers that have the same additive bias.

    The bias broadcasts to [rows, heads, length]. A query and its result are [rows, heads, size], and keys and
    values are [pools, key heads, capacity, size].
    """

    def __init__(self, lookup: SlotLookup, bias: Tensor | None) -> None:
        self._lookup, self._bias = lookup, bias
        self._masks: dict[object, Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`sinks` has a score for each head, which takes part in the softmax and has no value."""
        lookup, (rows, heads, size), (pools, key_heads, capacity, key_size) = self._lookup, query.shape, keys.shape
        if key_size != size or heads % key_heads:
            raise ValueError(f"a query of {tuple(query.shape)} does not suit keys of {tuple(keys.shape)}")
        if lookup.slots.shape[0] != rows or lookup.members.shape[0] > pools or lookup.used > capacity:
            raise ValueError("the lookup points outside the stored keys")
        if sinks is not None:
            sinks = sinks.float().reshape(heads).contiguous()
        if not takes(query, keys, values) or keys.shape != values.shape:
            return self._torch_attention(query, keys, values, scale, softcap, sinks)
        length, bias, strides = lookup.slots.shape[1], self._bias, (0, 0)
        if bias is not None:
            bias = bias.float().expand(-1, -1, length).contiguous().expand(rows, heads, length)
            strides = bias.stride(0), bias.stride(1)
        query, out = query if query.stride(2) == 1 else query.contiguous(), query.new_empty(rows, heads, size)
        stored = (each.contiguous() for each in (keys, values, lookup.pools, lookup.slots))
        sizes = rows, heads, key_heads, size, capacity, length, query.stride(0), query.stride(1), *strides
        launch("step_attention", query, *stored, bias, sinks, out, *sizes, torch.get_num_threads(), scale, softcap or 0)
        return out

    def _torch_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
    ) -> Tensor:
        """The fallback in torch. A pool's rows attend together over all its slots, each masked to its own history."""
        lookup, (rows, heads, _), key_heads = self._lookup, query.shape, keys.shape[1]
        if (kind := (heads, key_heads, query.dtype)) not in self._masks:
            self._masks[kind] = self._mask(query, key_heads)
        (count, width), queries, mask = lookup.members.shape, self._folded(query, key_heads), self._masks[kind]
        keys, values = keys[:count, :, : lookup.used], values[:count, :, : lookup.used]
        if softcap is None and sinks is None and keys.shape == values.shape:
            out = fused_attention(queries, keys, values, mask, scale=scale)
        else:
            scores = ((queries * scale) @ keys.mT).float()
            scores = (scores if softcap is None else scores.div_(softcap).tanh_().mul_(softcap)).add_(mask)
            out = scores.softmax(-1).to(values.dtype) @ values
            if sinks is not None:  # the share of the softmax that the sink leaves to the keys
                totals = scores.logsumexp(-1).view(count, heads, width, 1)
                out = out.view(count, heads, width, -1) * (totals - sinks.view(-1, 1, 1)).sigmoid().to(out.dtype)
        out = out.reshape(count, heads, width, -1)
        return out[:, :, 0] if count == width == rows == 1 else out[lookup.pools, :, lookup.lanes]

    def _mask(self, query: Tensor, key_heads: int) -> Tensor:
        slots, used = self._lookup.slots, self._lookup.used
        bias = query.new_zeros(1, 1, 1) if self._bias is None else self._bias.to(query.dtype)
        shape = slots.shape[0], bias.shape[1], slots.shape[1]
        mask = query.new_full((*shape[:2], (used // _ALIGNMENT + 1) * _ALIGNMENT), -torch.inf)
        places = slots.remainder(mask.shape[2])  # ABSENT wraps to the last column, which is cut off below
        mask.scatter_(2, places[:, None].expand(shape), bias.expand(shape))
        if shape[1] == 1:  # the groups of heads can share one mask
            mask, key_heads = mask.expand(-1, query.shape[1] // key_heads, -1), 1
        return self._folded(mask, key_heads)[..., :used]

    def _folded(self, per_row: Tensor, key_heads: int) -> Tensor:
        """From [rows, heads, n] to [pools, key heads, group * lanes, n]."""
        members = self._lookup.members
        spread = per_row[None] if members.numel() == per_row.shape[0] == 1 else per_row[members]
        return spread.transpose(1, 2).reshape(members.shape[0], key_heads, -1, per_row.shape[-1])
