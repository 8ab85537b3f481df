"""Which slot of the shared KV cache holds each position of each row. The table always stays on the host."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from shardwise.kernels.slot_lookup import ABSENT, SlotLookup

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class SlotTable:
    pools: Indices
    """[rows]: the pool that holds this row's keys and values."""
    slots: Indices
    """[rows, length]: the slot in that pool for each position, or ABSENT for padding."""

    @classmethod
    def of_prompts(cls, mask: Indices) -> "SlotTable":
        return cls(np.arange(len(mask)), np.where(mask, np.arange(mask.shape[1]), ABSENT))

    @classmethod
    def empty(cls) -> "SlotTable":
        return cls(np.zeros(0, np.int64), np.zeros((0, 0), np.int64))

    def of_row(self, row: int) -> Indices:
        slots: Indices = self.slots[row]
        present: Indices = slots[slots != ABSENT]
        return present

    def joined(self, pools: Sequence[int], rows: Sequence[Indices]) -> "SlotTable":
        """With more rows. All are padded on the left."""
        count, length = self.slots.shape
        slots = np.full((count + len(rows), longest := max(length, *map(len, rows))), ABSENT)
        slots[:count, longest - length :] = self.slots
        for padded, row in zip(slots[count:], rows, strict=True):
            padded[longest - len(row) :] = row
        return SlotTable(np.concatenate([self.pools, pools]), slots)

    def trimmed(self) -> "SlotTable":
        """Without the padding that all rows have."""
        padding = int((self.slots == ABSENT).all(0).sum())
        return SlotTable(self.pools, self.slots[:, padding:]) if padding else self

    def branched(self, rows: Sequence[int], paths: Sequence[Sequence[int]], capacity: int) -> "SlotTable":
        """Each of these rows, extended by a path through the free slots of its pool, which are numbered from 0."""
        free = {row: np.delete(np.arange(capacity), self.of_row(row)) for row in set(rows)}
        extended = [
            np.concatenate([self.of_row(row), free[row][list(path)]]) for row, path in zip(rows, paths, strict=True)
        ]
        return SlotTable.empty().joined(self.pools[list(rows)].tolist(), extended)

    def selected(self, rows: Sequence[int]) -> "SlotTable":
        return self if list(rows) == list(range(len(self.pools))) else SlotTable(self.pools[rows], self.slots[rows])

    def extended(self, capacity: int) -> "SlotTable":
        """Give each row one more slot: the lowest that no current row uses, so dropped beams' slots are reused."""
        taken = np.zeros((self.pools.max() + 1, capacity + 1), bool)  # ABSENT indexes the extra last column
        taken[self.pools[:, None], self.slots] = True
        new = np.argsort(taken[:, :-1], axis=1, kind="stable")[self.pools, self.lanes]
        assert not taken[self.pools, new].any(), "the cache is full"
        return SlotTable(self.pools, np.column_stack([self.slots, new]))

    @cached_property
    def lanes(self) -> Indices:
        """Each row's index among the rows of its pool."""
        seen, ranks = Counter[int](), []
        for pool in self.pools.tolist():
            ranks.append(seen[pool])
            seen[pool] += 1
        return np.array(ranks)

    @cached_property
    def members(self) -> Indices:
        members = np.zeros((self.pools.max() + 1, self.lanes.max() + 1), np.int64)
        members[self.pools, self.lanes] = np.arange(len(self.pools))
        return members

    @cached_property
    def used(self) -> int:
        return int(self.slots.max()) + 1

    @cached_property
    def lookup(self) -> SlotLookup:
        pools, lanes, members, slots = map(torch.from_numpy, (self.pools, self.lanes, self.members, self.slots))
        return SlotLookup(pools, lanes, members, slots, self.used)
