"""Decoding in steps that all look alike to the model, so that a GPU can replay one as a graph.

Each row's history is padded on the left to a fixed length, and spare rows repeat the first. The model's Python then
sees the same shapes and numbers in every step, and all that changes is in one tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.graphs import Repeated
from shardwise.kernels.pooled_attention import ABSENT, Lookup, packed, unpacked
from shardwise.model.decoding import SharedDecoding

_SPARE_STEPS = 128  # at least; a new frame costs two plain steps


@dataclass(frozen=True)
class _Frame:
    """The shapes of some steps."""

    rows: int
    members: tuple[int, int]
    length: int
    used: int

    def suits(self, lookup: Lookup) -> bool:
        rows, length = lookup.slots.shape
        places = all(needed <= held for needed, held in zip(lookup.members.shape, self.members, strict=True))
        return self.rows // 2 < rows <= self.rows and places and length <= self.length and lookup.used <= self.used

    def filled(self, per_row: Tensor) -> Tensor:
        return torch.cat([per_row, per_row[:1].expand(self.rows - len(per_row), *per_row.shape[1:])])

    def around(self, lookup: Lookup, slots: Tensor) -> list[Tensor]:
        (count, width), (pools, lanes) = self.members, lookup.members.shape
        members = functional.pad(lookup.members, (0, width - lanes, 0, count - pools))
        return [self.filled(lookup.pools), self.filled(lookup.lanes), members, self.filled(slots)]


class FixedDecoding(SharedDecoding):
    _frame: _Frame | None = None
    _repeated: Repeated | None = None

    def step(self, tokens: Sequence[int]) -> Tensor:
        self._own.extend()
        assert self._own.ancestry is not None
        lookup = self._own.ancestry.lookup
        if self._frame is None or not self._frame.suits(lookup):
            self._frame, self._repeated = self._frame_for(lookup), None
        inputs = self._inputs(self._frame, lookup, tokens)
        self._lengths = self._lengths + 1
        work, graphs = partial(self._work, self._frame, inputs), self._root.graphs
        if graphs is None:
            logits = work(packed(inputs).to(self._root.home))
        else:
            if self._repeated is None or self._repeated.graphs is not graphs:  # the weights have moved
                self._repeated = Repeated(graphs)
            logits = self._repeated(work, packed(inputs))
        return self._on_host(logits[: len(tokens)])

    def _frame_for(self, lookup: Lookup) -> _Frame:
        (rows, length), (count, width), capacity = lookup.slots.shape, lookup.members.shape, self._own.capacity
        spare = max(_SPARE_STEPS, length // 8)
        longest = min(capacity, self._root.anatomy.context or capacity)
        return _Frame(rows, (count, width), min(length + spare, longest), min(lookup.used + spare * width, capacity))

    def _inputs(self, frame: _Frame, own: Lookup, tokens: Sequence[int]) -> list[Tensor]:
        inputs = [frame.filled(torch.tensor(tokens)[:, None]), frame.filled(self._lengths)]
        slots = functional.pad(own.slots, (frame.length - own.slots.shape[1], 0), value=ABSENT)
        if self._cross is None:
            self._hide_padding(slots[:, -own.slots.shape[1] :])
            return [*inputs, *frame.around(own, slots)]
        assert self._cross.ancestry is not None
        return [
            *inputs,
            *frame.around(own, slots),
            frame.filled(self._hide_padding(self._cross.ancestry.slots.clone())),
        ]

    def _hide_padding(self, slots: Tensor) -> Tensor:
        if self._padding is not None:
            slots[:, : self._padding.shape[1]].masked_fill_(self._padding == 0, ABSENT)
        return slots

    def _work(self, frame: _Frame, like: Sequence[Tensor], flat: Tensor) -> Tensor:
        ids, positions, pools, lanes, members, slots, *source = unpacked(flat, like)
        self._own.fix(Lookup(pools, lanes, members, slots, frame.used))
        if self._cross is not None:
            self._cross.fix(Lookup(pools, lanes, members, source[0], self._cross.capacity))
        for layer in self._layers:
            layer.length = frame.length - 1
        unpadded = torch.ones_like(source[0] if source else slots)  # given none, a model looks at the ids to warn
        logits: Tensor = self._one_token(ids, positions, unpadded).logits[:, -1].float()
        return logits
