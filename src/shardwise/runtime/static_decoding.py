"""Decoding in steps of fixed shapes, so that one can be recorded and replayed.

Each row's history is padded on the left to a fixed length, and spare rows repeat the first. The model's Python then
sees the same shapes and numbers in every step, and all that changes is in one tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.linear import FEW_ROWS
from shardwise.kernels.slot_lookup import ABSENT, SlotLookup, unpacked
from shardwise.layers.slot_table import Indices, SlotTable
from shardwise.runtime.decoding import SharedDecoding

_SPARE_STEPS = 256  # at least; recording new shapes costs about three ordinary steps


@dataclass(frozen=True)
class _StepShapes:
    """The padded shapes that a run of steps shares."""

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


class StaticDecoding(SharedDecoding):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shapes: _StepShapes | None = None
        self._replayed = self._context.new_step()

    def _step(self, tokens: Sequence[int]) -> Tensor:
        context, slot_table = self._context, self._slot_table
        if self._shapes is None or not self._shapes.suits(slot_table):
            self._shapes = self._shapes_for(slot_table)
            self._replayed.forget()
        sources = [] if self._source is None else [self._source.slots]
        inputs = self._shapes.padded(slot_table, np.array(tokens)[:, None], self._positions, *sources)
        work = partial(self._work, self._shapes, [each.shape for each in inputs])
        given = torch.from_numpy(np.concatenate(inputs, axis=None))
        recorder = context.recorder if self._is_recorded(self._shapes.rows[-1]) else None
        return self._on_host(self._replayed(work, given, context.input_device, recorder)[: len(tokens)])

    def _is_recorded(self, rows: int) -> bool:
        return rows <= FEW_ROWS or self._context.input_device.type != "cpu"

    def _shapes_for(self, slot_table: SlotTable) -> _StepShapes:
        """The shapes also serve fewer rows. The range is narrower on a CPU, where computing spare rows takes time."""
        (rows, length), members, capacity = slot_table.slots.shape, slot_table.members.shape, self._own.capacity
        spare_rows = rows // (4 if self._context.input_device.type == "cpu" else 2) * self._is_recorded(rows)
        spare = max(_SPARE_STEPS, length // 8)
        used = min(slot_table.used + spare * members[1], capacity)
        return _StepShapes(range(rows - spare_rows, rows + 1), members, min(length + spare, capacity), used)

    def _work(self, shapes: _StepShapes, sizes: Sequence[Sequence[int]], given: Tensor) -> Tensor:
        members, pools, lanes, slots, ids, positions, *sources = unpacked(given, sizes)
        self._own.begin_step(SlotLookup(pools, lanes, members, slots, shapes.used))
        if self._cross is not None:
            self._cross.begin_step(SlotLookup(pools, lanes, members, sources[0], self._cross.capacity))
        # The lookups already leave padding out. A mask of ones is passed anyway, because a model that is given
        # none reads the ids in Python to warn about padding, and that cannot be recorded.
        unpadded = torch.ones([slots, *sources][-1].shape, dtype=torch.long, device=given.device)
        return self._one_token(ids, positions, unpadded)
