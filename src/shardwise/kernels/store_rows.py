"""Writes a decoding step's keys and values into the cache."""

import torch
from torch import Tensor

from shardwise.kernels.library import launch, variant
from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.kernels.slot_lookup import SlotLookup


def store_rows(stored: Tensor, keys: Tensor, values: Tensor, lookup: SlotLookup) -> None:
    """Puts keys and values of [rows, heads, size] side by side into [slots, heads, width], at each row's new slot."""
    (rows, heads, key_size), value_size = keys.shape, values.shape[2]
    if lookup.capacity > len(stored):
        raise ValueError("the lookup points outside the stored keys")
    if (heads, key_size + value_size) != stored.shape[1:] or lookup.rows != rows or values.shape[:2] != (rows, heads):
        raise ValueError(f"{tuple(keys.shape)} does not suit a cache of {tuple(stored.shape)}")
    keys, values = keys.to(stored.dtype), values.to(stored.dtype)
    if variant() and stored.is_cpu and stored.stride(2) == keys.stride(2) == values.stride(2) == 1:
        sizes = key_size, value_size, *stored.stride()[:2], *keys.stride()[:2], *values.stride()[:2]
        launch("store_rows", stored, keys, values, lookup.written, rows, heads, *(n * stored.itemsize for n in sizes))
    else:
        untraced(stored.__setitem__, lookup.written, torch.cat([keys, values], 2))
