"""Sequences packed end to end in one row, without padding. A prefix that several of them share can be stored once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.machine.capabilities import sent
from shardwise.runtime.examples import shared_length

_QUERIES = 128  # the most tokens in one span, where sequences share a prefix


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of the packed row, whose attention is computed in one call."""

    size: int
    positions: Tensor
    keys: Tensor | None = None
    """The indices of the tokens that any of them attends to. None if the span is one whole, unshared sequence."""
    key_positions: Tensor | None = None
    sees: Tensor | None = None
    """[size, keys]: true where a token attends to a key."""
    history: int = 0
    """Keys from a KV cache that come before its own in the row of keys."""
    ends_sequence: bool = True
    """Whether its keys are those of one sequence, and its tokens are the last of them."""


class Varlen(NamedTuple):
    """A packed row, as `varlen_attention` takes it."""

    keys: Tensor | None
    """The indices that put each sequence's keys together, if they are not already."""
    query_ends: Tensor
    key_ends: Tensor
    most_queries: int
    most_keys: int


@dataclass(frozen=True, eq=False)
class PackedBatch:
    tokens: Tensor
    positions: Tensor
    paths: Sequence[Tensor]
    """For each sequence, the index in the packed row of each of its tokens."""
    spans: Sequence[Span]

    def inputs(self) -> dict[str, Any]:
        """The model's arguments. Without a mask, transformers would look for packing itself."""
        ids, positions = self.tokens[None], self.positions[None]
        return {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": torch.ones_like(ids),
            "packed_batch": self,
        }

    def varlen(self, device: torch.device) -> Varlen | None:
        if not all(span.ends_sequence for span in self.spans):
            return None
        own = torch.arange(sum(span.history + span.size for span in self.spans)).split(
            [span.history + span.size for span in self.spans]
        )
        keys = [mine if span.keys is None else span.keys for span, mine in zip(self.spans, own, strict=True)]
        sizes = [[0, *(span.size for span in self.spans)], [0, *map(len, keys)]]
        if (total := sum(sizes[1])) > 2 * (unshared := sum(map(len, own))):
            return None
        query_ends, key_ends = sent(torch.tensor(sizes).cumsum(1, dtype=torch.int32), device)
        order = sent(torch.cat(keys), device) if total > unshared else None
        return Varlen(order, query_ends, key_ends, max(sizes[0]), max(sizes[1]))


def continuing_span(start: int, stop: int) -> Span:
    """Part of a sequence whose earlier tokens are in a KV cache."""
    positions = torch.arange(stop)
    if not start:
        return Span(stop, positions)
    return Span(stop - start, positions[start:], None, positions, positions <= positions[start:, None], start)


def pack(sequences: Sequence[Sequence[int]], *, share: bool, by_sequence: bool = False) -> PackedBatch:
    """Pack sequences into one row. With `share`, common prefixes are stored once.

    Sorting the sequences lays their prefix tree out depth first, so the tokens that attend to a token follow it
    without a gap. Spans `by_sequence` are fewer, which matters when each keeps its keys and values for backward.
    """
    order = sorted(range(len(sequences)), key=lambda i: list(sequences[i])) if share else range(len(sequences))
    tokens: list[int] = []
    positions: list[int] = []
    paths, spans = {}, []
    ends = np.zeros(sum(map(len, sequences)), np.int64)  # token i attends to token j if j <= i < ends[j]
    last: Sequence[int] = ()
    path = np.zeros(0, np.int64)
    for index in order:
        sequence = sequences[index]
        kept = shared_length(last, sequence) if share else 0
        path = np.concatenate([path[:kept], np.arange(len(sequence) - kept) + len(tokens)])
        tokens.extend(sequence[kept:])
        positions.extend(range(kept, len(sequence)))
        ends[path] = len(tokens)
        paths[index], last = torch.from_numpy(path), sequence
        if by_sequence and kept < len(sequence):
            spans.append(replace(continuing_span(kept, len(sequence)), keys=paths[index] if kept else None, history=0))
    depths = torch.tensor(positions)
    spans = spans or _spans(depths, torch.from_numpy(ends[: len(tokens)]))
    return PackedBatch(torch.tensor(tokens), depths, [paths[index] for index in range(len(sequences))], spans)


def _spans(positions: Tensor, ends: Tensor) -> list[Span]:
    spans = []
    for root in (positions == 0).nonzero()[:, 0].tolist():
        end = int(ends[root])
        if positions[end - 1] == end - 1 - root:
            spans.append(Span(end - root, positions[root:end]))
            continue
        for start in range(root, end, _QUERIES):
            stop = min(start + _QUERIES, end)
            keys = root + (ends[root:stop] > start).nonzero()[:, 0]
            queries = torch.arange(start, stop)[:, None]
            sees = (keys <= queries) & (queries < ends[keys])
            spans.append(Span(stop - start, positions[start:stop], keys, positions[keys], sees, ends_sequence=False))
    return spans
