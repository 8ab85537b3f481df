"""Decodes with continuous batching over the prefix cache. One pass can also verify a tree of draft tokens."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwise.runtime.context import DeviceContext
from shardwise.runtime.decode.decoding import SharedDecoding
from shardwise.runtime.decode.prefix_cache import Claim, PrefixCache
from shardwise.runtime.decode.static_steps import StaticSteps
from shardwise.runtime.layers.kv_cache import Prefill
from shardwise.runtime.layers.lazy_weight import drafting
from shardwise.runtime.layers.packing import PackedBatch, continuing_span
from shardwise.runtime.layers.slot_table import Indices, SlotTable
from shardwise.runtime.limits import CacheShape
from shardwise.runtime.root import Root


class Node(NamedTuple):
    """Holds one token of a row's draft tree."""

    row: int
    token: int
    path: tuple[int, ...]
    """Lists its ancestors' numbers and then its own. Each number stands for a cache slot."""


class _Piece(NamedTuple):
    """One pass prefills this part of a prompt."""

    claim: Claim
    start: int
    stop: int


class PooledDecoding(SharedDecoding):
    """`start` may be called whenever there are pools for its prompts. Their rows follow those that are running.

    It takes the context's cache, and gives it back in `close`. After an error the cache is simply dropped.
    """

    def __init__(
        self, root: Root, context: DeviceContext, call: Callable[..., Any], shape: CacheShape, chunk: int
    ) -> None:
        super().__init__(root, context, call, 0, chunk)
        self._prefixes = context.take_cache(shape) or PrefixCache(shape, latent=root.latent)
        self._own, self._cache = self._prefixes.state, self._prefixes.layers
        self._slot_table, self._positions = SlotTable.empty(), np.zeros((0, 1), np.int64)
        self._static = self._prefixes.steps = self._static and (self._prefixes.steps or self._static)
        self._draft_steps: StaticSteps | None = None

    def start(self, prompts: Sequence[Sequence[int]], first_token: int | None = None) -> Tensor:
        claims: dict[int, Claim] = {}
        logits: dict[int, Tensor] = {}
        for wave in self._prefixes.waves(prompts):
            claims |= {index: self._prefixes.claim(prompts[index]) for index in wave}
            logits |= self._read([claims[index] for index in wave])
        ordered = [claims[index] for index in range(len(prompts))]
        self._slot_table = self._slot_table.joined([each.pool for each in ordered], [each.slots for each in ordered])
        self._positions = np.concatenate([self._positions, [[len(prompt)] for prompt in prompts]])
        return torch.stack([logits[claim.pool] for claim in ordered])

    def _read(self, claims: Sequence[Claim]) -> dict[int, Tensor]:
        """Returns each prompt's last logits, by pool."""
        logits = {claim.pool: claim.logits for claim in claims if claim.logits is not None}
        for pieces in self._passes(claims):
            logits |= self._prefill(pieces)
        for claim in claims:
            self._prefixes.was_read(claim, logits[claim.pool])
        return logits

    def _passes(self, claims: Sequence[Claim]) -> Iterator[list[_Piece]]:
        pieces, room = list[_Piece](), self._chunk
        for claim in claims:
            start = claim.reused
            while size := min(len(claim.slots) - start, room):
                pieces.append(_Piece(claim, start, start + size))
                start, room = start + size, room - size
                if not room:
                    yield pieces
                    pieces, room = [], self._chunk
        yield from filter(None, [pieces])

    def _prefill(self, pieces: Sequence[_Piece]) -> dict[int, Tensor]:
        """Runs a packed pass, and returns logits for prompts that end in it."""
        written = _places([(claim.pool, claim.slots[start:stop]) for claim, start, stop in pieces])
        seen = None
        if any(piece.start for piece in pieces):
            seen = torch.from_numpy(_places([(claim.pool, claim.slots[:stop]) for claim, _, stop in pieces]))
        spans = [continuing_span(start, stop) for _, start, stop in pieces]
        ids = torch.from_numpy(self._prefixes.tokens[written[0], written[1]]).long()
        packed = PackedBatch(ids, torch.cat([span.positions for span in spans]), (), spans)
        ends = np.cumsum([span.size for span in spans]).tolist()
        last = {
            claim.pool: end - 1 for (claim, _, stop), end in zip(pieces, ends, strict=True) if stop == len(claim.slots)
        }
        self._own.begin_prefill(Prefill(torch.from_numpy(written), seen))
        outputs = self._advance(**packed.inputs(), logits_to_keep=torch.tensor([*last.values()] or [0]))
        if outputs.logits.shape[1] != max(len(last), 1):
            raise NotImplementedError("it does not take the places of logits_to_keep")
        return dict(zip(last, self._checked(outputs.logits[0]), strict=False))

    def select(self, rows: Sequence[int]) -> None:
        table = self._slot_table
        if len(rows) == len(table.pools) and list(rows) == list(range(len(rows))):
            return
        one_row = {pool: row for row, pool in reversed(list(enumerate(table.pools.tolist())))}
        for pool in sorted(one_row.keys() - set(table.pools[list(rows)].tolist())):
            self._prefixes.release(pool, table.of_row(one_row[pool]))
        super().select(list(rows))
        self._slot_table = self._slot_table.trimmed()

    def _step(self, table: SlotTable, tokens: Sequence[int], positions: Indices, static: StaticSteps | None) -> Tensor:
        self._prefixes.tokens[table.pools, table.slots[:, -1]] = tokens
        return super()._step(table, tokens, positions, static)

    def check(self, nodes: Sequence[Node]) -> Tensor:
        """Returns the logits after each node, whose ancestors must be in this call or an earlier one."""
        return self._step_nodes(nodes, None)

    def draft(self, nodes: Sequence[Node], width: int) -> Tensor:
        """Runs `check` with the weights' 4-bit drafts, if any. A row has at most `width` nodes in a call."""
        if self._static is not None and self._draft_steps is None:
            self._draft_steps = StaticSteps(self._context, lanes=width)
        with drafting():
            return self._step_nodes(nodes, self._draft_steps)

    def _step_nodes(self, nodes: Sequence[Node], static: StaticSteps | None) -> Tensor:
        table, lengths = self._branches(nodes)
        return self._step(table, [node.token for node in nodes], lengths - 1, static)

    def accept(self, nodes: Sequence[Node]) -> None:
        """Continues each row from its accepted node, and frees the other nodes' slots."""
        self._slot_table, self._positions = self._branches(nodes)

    def _branches(self, nodes: Sequence[Node]) -> tuple[SlotTable, Indices]:
        """Returns a row and a length per node."""
        rows, paths = [node.row for node in nodes], [node.path for node in nodes]
        table = self._slot_table.branched(rows, paths, self._own.capacity)
        return table, self._positions[rows] + np.array([[len(path)] for path in paths])

    def close(self) -> None:
        self.select([])
        self._context.cache = self._prefixes


def _places(runs: Sequence[tuple[int, Indices]]) -> Indices:
    """Returns each token's pool and slot, as [2, tokens]."""
    pools = np.repeat([pool for pool, _ in runs], [len(slots) for _, slots in runs])
    return np.stack([pools, np.concatenate([slots for _, slots in runs])])
