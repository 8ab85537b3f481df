"""Puts all that changes between decoding steps in one tensor, padded to fixed shapes if they are replayed."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.linear import FEW_ROWS
from shardwise.kernels.replay.step import Recorder, ReplayedStep
from shardwise.kernels.slot_lookup import SCRATCH, Indices, SlotLookup, lookup_table, tiles_for

_SPARE_STEPS = 256  # at least; recording new shapes costs about three ordinary steps


class Histories(NamedTuple):
    """Lists each row's slots in one pool."""

    slots: Sequence[Indices]
    window: int
    capacity: int
    longest: int
    """No history will grow past this."""

    def size(self, spare: int = 0) -> tuple[int, int]:
        """Returns the tiles that they take and the longest one's length, after this many more tokens."""
        lengths = [max(min(len(each) + spare, self.longest), len(each)) for each in self.slots]
        return sum(tiles_for(min(length, self.window or length)) for length in lengths), max(lengths)


class StepInputs(NamedTuple):
    per_row: Indices
    """Has a column for each row: its token, position and adapter, and the slots of state that it reads and writes."""
    histories: Sequence[Histories]


OneToken = Callable[[Tensor, Sequence[SlotLookup]], Tensor]
"""Maps `per_row` and a lookup for each of the histories to logits."""
_SPARE_ROW = np.array([[0], [0], [0], [0], [SCRATCH]])


@dataclass(frozen=True)
class _StepShapes:
    rows: range
    sizes: Sequence[tuple[int, int]]
    """Gives the tiles and the length of each lookup."""

    def suits(self, inputs: StepInputs) -> bool:
        """Shapes for much longer rows do not, so that short rows stop paying once a long one has ended."""
        rows, sizes = inputs.per_row.shape[1], zip((each.size() for each in inputs.histories), self.sizes, strict=True)
        return rows in self.rows and all(
            tiles + self.rows[-1] - rows <= most and length <= longest <= 4 * (length + _SPARE_STEPS)
            for (tiles, length), (most, longest) in sizes
        )

    def given(self, inputs: StepInputs) -> Tensor:
        rows = self.rows[-1]
        per_row = np.concatenate([inputs.per_row, _SPARE_ROW.repeat(rows - inputs.per_row.shape[1], 1)], 1)
        tables = (
            lookup_table(each.slots, each.window or sys.maxsize, rows, tiles)
            for each, (tiles, _) in zip(inputs.histories, self.sizes, strict=True)
        )
        return torch.from_numpy(np.concatenate([per_row, *tables], axis=None))

    def work(self, one_token: OneToken, histories: Sequence[Histories], given: Tensor) -> Tensor:
        rows = self.rows[-1]
        per_row, *tables = given.split([len(_SPARE_ROW) * rows, *(SlotLookup.size(rows, n) for n, _ in self.sizes)])
        described = zip(tables, self.sizes, histories, strict=True)
        lookups = [SlotLookup(table, rows, length, each.capacity) for table, (_, length), each in described]
        return one_token(per_row.view(-1, rows), lookups)


def plain_step(one_token: OneToken, inputs: StepInputs, send: Callable[[Tensor], Tensor]) -> Tensor:
    shapes = _StepShapes(range(inputs.per_row.shape[1] + 1), [each.size() for each in inputs.histories])
    return shapes.work(one_token, inputs.histories, send(shapes.given(inputs)))


class StaticSteps:
    """Replays a step, and records it again when its shapes no longer fit."""

    def __init__(self, replayed: ReplayedStep, *, stateful: bool = False) -> None:
        self.replayed, self._stateful = replayed, stateful
        self._shapes: _StepShapes | None = None

    def __call__(
        self, one_token: OneToken, inputs: StepInputs, device: torch.device, recorder: Recorder | None, most_rows: int
    ) -> Tensor:
        """With `most_rows`, new shapes serve from one row to that many."""
        if self._shapes is None or not self._shapes.suits(inputs):
            self._shapes = _shapes_for(inputs, device, most_rows)
            self.replayed.forget(warm=device.type == "cpu" and self.replayed.was_replayed)
        shapes, on_host = self._shapes, device.type == "cpu"
        work, given = partial(shapes.work, one_token, inputs.histories), shapes.given(inputs)
        recorder = None if on_host and shapes.rows[-1] > FEW_ROWS else recorder
        if self._stateful and not on_host and recorder and self.replayed.records_next:
            # Capturing a graph may run the step twice, which would advance recurrent state twice.
            harmless = inputs._replace(per_row=np.where(_SPARE_ROW, _SPARE_ROW, inputs.per_row))
            self.replayed(work, shapes.given(harmless), device, recorder)
        return self.replayed(work, given, device, recorder)[: inputs.per_row.shape[1]]


def _shapes_for(inputs: StepInputs, device: torch.device, most_rows: int) -> _StepShapes:
    """The shapes also serve fewer rows. The range is narrower on a CPU, where computing spare rows takes time."""
    rows, histories = inputs.per_row.shape[1], inputs.histories
    spare = max(_SPARE_STEPS, sum(map(len, histories[0].slots)) // rows // 8)
    if most_rows:
        histories = [each._replace(slots=[max(each.slots, key=len)] * most_rows) for each in histories]
    fewer = rows // 2 if device.type != "cpu" else rows // 4 if rows <= FEW_ROWS else 0
    served = range(1, most_rows + 1) if most_rows else range(rows - fewer, rows + 1)
    return _StepShapes(served, [each.size(spare) for each in histories])
