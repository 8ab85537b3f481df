"""Pads decoding steps to fixed shapes, so that they can be replayed.

Each row's history is padded on the left to a fixed length, and spare rows repeat the first. The model's Python then
sees the same shapes and numbers in every step, and all that changes is in one tensor.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.linear import FEW_ROWS
from shardwise.kernels.slot_lookup import ABSENT, SlotLookup, unpacked
from shardwise.runtime.layers.kv_cache import CacheState
from shardwise.runtime.layers.slot_table import Indices, SlotTable

if TYPE_CHECKING:
    from shardwise.runtime.context import DeviceContext

_SPARE_STEPS = 256  # at least; recording new shapes costs about three ordinary steps


@dataclass(frozen=True)
class _StepShapes:
    """Consecutive steps are padded to these shapes."""

    rows: range
    members: tuple[int, ...]
    length: int
    used: int

    def suits(self, slot_table: SlotTable) -> bool:
        (rows, length), places = slot_table.slots.shape, zip(slot_table.members.shape, self.members, strict=True)
        fits = length <= self.length and slot_table.used <= self.used and all(some <= most for some, most in places)
        return rows in self.rows and fits

    def padded(self, slot_table: SlotTable, *per_row: Indices) -> list[Indices]:
        (rows, length), (count, width) = slot_table.slots.shape, slot_table.members.shape
        members, slots = np.zeros(self.members, np.int64), np.full((rows, self.length), ABSENT)
        members[:count, :width], slots[:, -length:] = slot_table.members, slot_table.slots
        order = [*range(rows), *[0] * (self.rows[-1] - rows)]
        return [members, *(each[order] for each in (slot_table.pools, slot_table.lanes, slots, *per_row))]


OneToken = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps ids, positions and a padding mask to logits."""


class StaticSteps:
    """Replays a step, and records it again when its shapes no longer fit."""

    def __init__(self, context: "DeviceContext", lanes: int | None = None) -> None:
        """With `lanes`, the shapes serve from one row to that many in each pool."""
        self._context, self._lanes = weakref.proxy(context), lanes  # the context may hold this in its cache
        self._shapes: _StepShapes | None = None
        self.replayed = context.new_step()

    def __call__(
        self,
        one_token: OneToken,
        caches: Sequence[tuple[CacheState, SlotTable]],
        tokens: Sequence[int],
        positions: Indices,
    ) -> Tensor:
        """`caches` has the self-attention cache, then any cross-attention one."""
        context, ((own, slot_table), *cross) = self._context, caches
        if self._shapes is None or not self._shapes.suits(slot_table):
            self._shapes = self._shapes_for(slot_table, own.capacity)
            self.replayed.forget()
        sources = [table.slots for _, table in cross]
        inputs = self._shapes.padded(slot_table, np.array(tokens)[:, None], positions, *sources)
        states = [state for state, _ in caches]
        work = partial(_work, one_token, states, self._shapes.used, [each.shape for each in inputs])
        given = torch.from_numpy(np.concatenate(inputs, axis=None))
        recorder = context.recorder if self._is_recorded(self._shapes.rows[-1]) else None
        return self.replayed(work, given, context.input_device, recorder)[: len(tokens)]

    def _is_recorded(self, rows: int) -> bool:
        return rows <= FEW_ROWS or self._context.input_device.type != "cpu"

    def _shapes_for(self, slot_table: SlotTable, capacity: int) -> _StepShapes:
        """The shapes also serve fewer rows. The range is narrower on a CPU, where computing spare rows takes time."""
        (rows, length), (pools, lanes) = slot_table.slots.shape, slot_table.members.shape
        spare_rows = rows // (4 if self._context.input_device.type == "cpu" else 2) * self._is_recorded(rows)
        served = range(rows - spare_rows, rows + 1)
        if self._lanes is not None:
            served, lanes = range(1, len(set(slot_table.pools.tolist())) * self._lanes + 1), self._lanes
        spare = max(_SPARE_STEPS, length // 8)
        used = min(slot_table.used + spare * lanes, capacity)
        return _StepShapes(served, (pools, lanes), min(length + spare, capacity), used)


def _work(
    one_token: OneToken, states: Sequence[CacheState], used: int, sizes: Sequence[Sequence[int]], given: Tensor
) -> Tensor:
    members, pools, lanes, slots, ids, positions, *sources = unpacked(given, sizes)
    states[0].begin_step(SlotLookup(pools, lanes, members, slots, used))
    for cross, source in zip(states[1:], sources, strict=True):
        cross.begin_step(SlotLookup(pools, lanes, members, source, cross.capacity))
    # The lookups already leave padding out. A mask of ones is passed anyway, because a model that is given
    # none reads the ids in Python to warn about padding, and that cannot be recorded.
    unpadded = torch.ones([slots, *sources][-1].shape, dtype=torch.long, device=given.device)
    return one_token(ids, positions, unpadded)
