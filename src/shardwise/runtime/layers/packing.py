"""Sequences packed end to end in one row, without padding. A prefix that several of them share can be stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.machine.capabilities import sent
from shardwise.runtime.examples import shared_length

LONG_SPAN = 1024
"""A span of more tokens than this never has a whole mask."""
_QUERIES = 128  # the most tokens in one span, where sequences share a prefix


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of the packed row, whose attention is computed in one call."""

    positions: Tensor
    key_positions: Tensor
    keys: Tensor | None = None
    """The indices of the tokens that any of them attends to. None if those are its `own_keys`."""
    sees: Tensor | None = None
    """[size, keys]: true where a token attends to a key. None if its tokens are the last keys of one sequence."""

    @property
    def own_keys(self) -> int:
        """Counts its stretch of the row of keys: any that come from a KV cache, and then those of its tokens."""
        return len(self.key_positions if self.keys is None else self.positions)


@dataclass(frozen=True, eq=False)
class PackedBatch:
    tokens: Tensor
    positions: Tensor
    paths: Sequence[Tensor]
    """For each sequence, the index in the packed row of each of its tokens."""
    spans: Sequence[Span]
    tile: int | None = None
    """The blocks run on this many tokens at a time. See `tiles.py`."""

    def inputs(self) -> dict[str, Any]:
        """The model's arguments. Without a mask, transformers would look for packing itself."""
        ids, positions = self.tokens[None], self.positions[None]
        mask = torch.ones_like(ids)
        return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "packed_batch": self}

    def varlen(self, device: torch.device) -> tuple[Any, ...] | None:
        """Gives the indices that gather each sequence's keys, if they are apart, and `varlen_attention`'s lengths."""
        if any(span.sees is not None for span in self.spans):
            return None
        lengths = [span.own_keys for span in self.spans]
        own = torch.arange(sum(lengths)).split(lengths)
        keys = [mine if span.keys is None else span.keys for span, mine in zip(self.spans, own, strict=True)]
        sizes = [[0, *(len(span.positions) for span in self.spans)], [0, *map(len, keys)]]
        if (total := sum(sizes[1])) > 2 * sum(lengths):
            return None
        query_ends, key_ends = sent(torch.tensor(sizes).cumsum(1, dtype=torch.int32), device)
        order = sent(torch.cat(keys), device) if total > sum(lengths) else None
        return order, query_ends, key_ends, max(sizes[0]), max(sizes[1])


def continuing_span(start: int, stop: int, keys: Tensor | None = None) -> Span:
    """Part of a sequence. Its earlier tokens are among these `keys`, or else in a KV cache."""
    return Span(torch.arange(start, stop), torch.arange(stop), keys)


def pack(
    sequences: Sequence[Sequence[int]], *, share: bool, by_sequence: bool = False, tile: int | None = None
) -> PackedBatch:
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
            spans.append(continuing_span(kept, len(sequence), paths[index] if kept else None))
    depths = torch.tensor(positions)
    spans = spans or _spans(depths, torch.from_numpy(ends[: len(tokens)]))
    return PackedBatch(torch.tensor(tokens), depths, [paths[index] for index in range(len(sequences))], spans, tile)


def _spans(positions: Tensor, ends: Tensor) -> list[Span]:
    spans = []
    for root in (positions == 0).nonzero()[:, 0].tolist():
        end = int(ends[root])
        if positions[end - 1] == end - 1 - root:
            spans.append(continuing_span(0, end - root))
            continue
        for start in range(root, end, _QUERIES):
            stop = min(start + _QUERIES, end)
            keys = root + (ends[root:stop] > start).nonzero()[:, 0]
            queries = torch.arange(start, stop)[:, None]
            sees = (keys <= queries) & (queries < ends[keys])
            spans.append(Span(positions[start:stop], positions[keys], keys, sees))
    return spans
