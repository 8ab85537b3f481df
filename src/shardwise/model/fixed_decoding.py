"""Decoding in steps that all look alike to the model, so that one can be recorded and replayed.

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
from shardwise.kernels.lookup import ABSENT, Lookup, unpacked
from shardwise.model.ancestry import Ancestry, Indices
from shardwise.model.decoding import SharedDecoding
from shardwise.model.replay import Repeated

_SPARE_STEPS = 256  # at least; a new frame costs about three plain steps


@dataclass(frozen=True)
class _Frame:
    """The shapes of some steps."""

    rows: range
    members: tuple[int, ...]
    length: int
    used: int

    def suits(self, ancestry: Ancestry) -> bool:
        (rows, length), places = ancestry.slots.shape, zip(ancestry.members.shape, self.members, strict=True)
        fits = length <= self.length and ancestry.used <= self.used and all(some <= most for some, most in places)
        return rows in self.rows and fits

    def around(self, ancestry: Ancestry, *per_row: Indices) -> list[Indices]:
        (rows, length), (count, width) = ancestry.slots.shape, ancestry.members.shape
        members, slots = np.zeros(self.members, np.int64), np.full((rows, self.length), ABSENT)
        members[:count, :width], slots[:, -length:] = ancestry.members, ancestry.slots
        order = [*range(rows), *[0] * (self.rows[-1] - rows)]
        return [members, *(each[order] for each in (ancestry.pools, ancestry.lanes, slots, *per_row))]


class FixedDecoding(SharedDecoding):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._frame: _Frame | None = None
        self._repeated = Repeated()
        self._root.replays.add(self._repeated)

    def _step(self, tokens: Sequence[int]) -> Tensor:
        root, ancestry = self._root, self._ancestry
        if self._frame is None or not self._frame.suits(ancestry):
            self._frame = self._frame_for(ancestry)
            self._repeated.forget()
        sources = [] if self._source is None else [self._source.slots]
        inputs = self._frame.around(ancestry, np.array(tokens)[:, None], self._positions, *sources)
        work = partial(self._work, self._frame, [each.shape for each in inputs])
        given = torch.from_numpy(np.concatenate(inputs, axis=None))
        recorder = root.recorder if self._is_recorded(self._frame.rows[-1]) else None
        return self._on_host(self._repeated(work, given, root.home, recorder)[: len(tokens)])

    def _is_recorded(self, rows: int) -> bool:
        return rows <= FEW_ROWS or self._root.home.type != "cpu"

    def _frame_for(self, ancestry: Ancestry) -> _Frame:
        """Spare rows cost a CPU their arithmetic, and a GPU next to nothing."""
        (rows, length), members, capacity = ancestry.slots.shape, ancestry.members.shape, self._own.capacity
        spare_rows = rows // (4 if self._root.home.type == "cpu" else 2) * self._is_recorded(rows)
        spare = max(_SPARE_STEPS, length // 8)
        used = min(ancestry.used + spare * members[1], capacity)
        return _Frame(range(rows - spare_rows, rows + 1), members, min(length + spare, capacity), used)

    def _work(self, frame: _Frame, shapes: Sequence[Sequence[int]], given: Tensor) -> Tensor:
        members, pools, lanes, slots, ids, positions, *sources = unpacked(given, shapes)
        self._own.begin_step(Lookup(pools, lanes, members, slots, frame.used))
        if self._cross is not None:
            self._cross.begin_step(Lookup(pools, lanes, members, sources[0], self._cross.capacity))
        # Padding is absent from the lookups. Given no mask at all, a model looks at the ids, to warn.
        unpadded = torch.ones([slots, *sources][-1].shape, dtype=torch.long, device=given.device)
        return self._one_token(ids, positions, unpadded)
