"""Turns parts of prompts into the inputs of one pass: packed in one row, or padded where a model cannot pack."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.slot_lookup import EMPTY, SCRATCH, Indices
from shardwise.runtime.cache.paged import Row
from shardwise.runtime.layers.kv_cache import Prefill
from shardwise.runtime.layers.packing import PackedBatch, continuing_span


class Piece(NamedTuple):
    """One pass reads this part of a row."""

    row: Row
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, whole: Indices) -> Indices:
        return whole[self.start : self.stop]


def micro_batches(pieces: Sequence[Piece], size: int, *, cut: bool) -> Iterable[list[Piece]]:
    """Divides a pass into parts of about this many tokens. With `cut`, a piece may go on in the next part."""
    parts, before = defaultdict[int, list[Piece]](list), 0
    for row, start, stop in pieces:
        ends = range(start + size - before % size, stop, size) if cut and not row.prompt.all_logits else ()
        for first, last in pairwise([start, *ends, stop]):
            parts[(before + first - start) // size].append(Piece(row, first, last))
        before += len(row.source) or stop - start
    return parts.values()


class Reading(NamedTuple):
    inputs: dict[str, Any]
    adapters: Tensor
    prefills: list[Prefill]
    """Has one for each pool."""
    past: int = 0
    source: Prefill | None = None


def packed_reading(pieces: Sequence[Piece]) -> Reading:
    spans = [continuing_span(start, stop) for _, start, stop in pieces]
    ids = _joined([each.of(each.row.tokens) for each in pieces])[0]
    packed = PackedBatch(ids, torch.cat([span.positions for span in spans]), (), spans)
    adapters = np.repeat([each.row.prompt.adapter for each in pieces], [each.size for each in pieces])
    return Reading(packed.inputs(), torch.from_numpy(adapters), _prefills(pieces, _joined))


def padded_reading(pieces: Sequence[Piece], *, has_encoder: bool, attends: bool) -> Reading:
    """Padding is on the left, so either no piece has earlier tokens or all have one size."""
    ids, prefills = _padded([each.of(each.row.tokens) for each in pieces]), _prefills(pieces, _padded)
    adapters = torch.tensor([each.row.prompt.adapter for each in pieces])
    if has_encoder:
        sources = _padded([np.array(each.row.prompt.ids) for each in pieces], -1, left=False)
        inputs = {"input_ids": sources.clamp(min=0), "attention_mask": _mask(sources >= 0), "decoder_input_ids": ids}
        written = _padded([each.row.source for each in pieces], SCRATCH, left=False)
        return Reading(inputs, adapters, prefills, source=Prefill(written))
    positions, size = _padded([np.arange(each.stop) for each in pieces], -1), ids.shape[1]
    mask = _mask((positions if attends else positions[:, -size:]) >= 0)  # Without attention it covers only new tokens.
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions[:, -size:].clamp(min=0)}
    return Reading(inputs, adapters, prefills, positions.shape[1] - size)


def _prefills(pieces: Sequence[Piece], arrange: Callable[[Sequence[Indices], int], Tensor]) -> list[Prefill]:
    continues = any(each.start for each in pieces)
    return [
        Prefill(
            arrange([each.of(each.row.slots[pool]) for each in pieces], SCRATCH),
            arrange([each.row.slots[pool][: each.stop] for each in pieces], EMPTY) if continues else None,
        )
        for pool in range(len(pieces[0].row.slots))
    ]


def _joined(parts: Sequence[Indices], _padding: int = 0) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))[None]


def _padded(parts: Sequence[Indices], padding: int = 0, *, left: bool = True) -> Tensor:
    rows = list(map(torch.from_numpy, parts))
    return torch.nn.utils.rnn.pad_sequence(rows, True, padding, "left" if left else "right")


def _mask(present: Tensor) -> Tensor | None:
    return None if present.all() else present.long()
