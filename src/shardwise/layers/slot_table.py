"""Where each row's history is stored in the shared cache. It is kept on the host, whatever computes."""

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

    def selected(self, rows: Sequence[int]) -> "SlotTable":
        return self if list(rows) == list(range(len(self.pools))) else SlotTable(self.pools[rows], self.slots[rows])

    def extended(self, capacity: int) -> "SlotTable":
        """With one more slot for each row: the lowest that no living row reads, so dead branches are reused."""
        taken = np.zeros((self.pools.max() + 1, capacity + 1), bool)  # what is absent lands in the spare end
        taken[self.pools[:, None], self.slots] = True
        new = np.argsort(taken[:, :-1], axis=1, kind="stable")[self.pools, self.lanes]
        assert not taken[self.pools, new].any(), "the cache is full"
        return SlotTable(self.pools, np.column_stack([self.slots, new]))

    @cached_property
    def lanes(self) -> Indices:
        """Each row's rank among the rows of its pool."""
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
