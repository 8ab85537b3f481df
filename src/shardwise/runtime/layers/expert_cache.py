"""The experts of a lazy stack, of which the most used are kept in the memory of the device that computes."""

from collections.abc import Sequence

import torch

from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.weights.experts import experts_of
from shardwise.weights.sources import MemoryTensor, TensorSource

_USES_REMEMBERED = 32  # for each expert, on average
# Replacing an expert costs more than streaming it once, so the newcomer must be clearly ahead.
_LEAD_FACTOR, _LEAD_USES = 1.25, 2


class ExpertCache:
    """Each expert is a `LazyWeight`, whose source is swapped for a copy in memory while the expert is kept.

    Backward holds the weight and not the copy, so an expert that is dropped is freed at once.
    """

    def __init__(self, stack: LazyWeight, held_dtype: torch.dtype) -> None:
        self._stored, self._held_dtype = experts_of(stack.source), held_dtype
        self.weights = [stack.expert(index, source) for index, source in enumerate(self._stored)]
        self.kept = set[int]()
        self._uses, self._room = [0.0] * len(self.weights), 0

    def resize(self, room: int) -> None:
        """Keep at most this many experts."""
        self._room = room
        while len(self.kept) > room:
            self._drop(self._least_used())

    def count(self, experts: Sequence[int], tokens: Sequence[int]) -> None:
        """These experts are about to be used for this many tokens each. Keeps those that have earned it."""
        if not self._room:
            return
        uses = self._uses
        for expert, count in zip(experts, tokens, strict=True):
            uses[expert] += count
        if (total := sum(uses)) > (most := _USES_REMEMBERED * len(uses)):
            uses[:] = [each * most / (2 * total) for each in uses]
        for expert in sorted(set(experts) - self.kept, key=uses.__getitem__, reverse=True):
            if len(self.kept) == self._room:
                if uses[expert] <= _LEAD_FACTOR * uses[least := self._least_used()] + _LEAD_USES:
                    return
                self._drop(least)
            self.weights[expert].source = self._copy(self._stored[expert], str(self.weights[expert].device))
            self.kept.add(expert)

    def _copy(self, source: TensorSource, device: str) -> TensorSource:
        return source.held(device) if source.packed_bytes else MemoryTensor(source.read(self._held_dtype, device))

    def _least_used(self) -> int:
        return min(self.kept, key=self._uses.__getitem__)

    def _drop(self, expert: int) -> None:
        self.kept.remove(expert)
        self.weights[expert].source = self._stored[expert]
