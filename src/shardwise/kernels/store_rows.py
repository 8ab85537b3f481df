"""Writes a decoding step's keys or values into the cache."""

from torch import Tensor

from shardwise.kernels.library import launch, takes
from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.kernels.slot_lookup import SlotLookup


def store_rows(pool: Tensor, new: Tensor, lookup: SlotLookup) -> None:
    """Puts [rows, heads, size] into [pools, heads, capacity, size], at the slot of each row's last position."""
    (rows, heads, size), pools, slots = new.shape, lookup.pools, lookup.slots[:, -1]
    if lookup.members.shape[0] > pool.shape[0] or lookup.used > pool.shape[2]:
        raise ValueError("the lookup points outside the stored keys")
    if (heads, size) != pool.shape[1::2] or not pools.shape == slots.shape == (rows,):
        raise ValueError(f"{tuple(new.shape)} does not suit a cache of {tuple(pool.shape)}")
    if takes(pool, new) and pool.stride(3) == new.stride(2) == 1:
        strides = *pool.stride()[:3], *new.stride()[:2], pools.stride(0), slots.stride(0)
        launch("store_rows", pool, new, pools, slots, rows, heads, size, *strides)
    else:
        untraced(pool.__setitem__, (pools, slice(None), slots), new)
