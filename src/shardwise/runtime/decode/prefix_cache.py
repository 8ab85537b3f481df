"""Keeps the KV cache of finished prompts, so that a shared prefix is not prefilled again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardwise.runtime.decode.static_steps import StaticSteps
from shardwise.runtime.layers.kv_cache import CacheState, SharedLayer, shared_cache
from shardwise.runtime.layers.slot_table import Indices
from shardwise.runtime.limits import CacheShape

FEWEST_REUSED = 16
"""A shorter prefix is read again, as that is no slower than finding and copying it."""
_WORTH_WAITING = 32  # tokens that a prompt shares with one that is about to be read
_NONE = -1


@dataclass(frozen=True)
class Claim:
    pool: int
    slots: Indices
    """Each prompt token has one slot."""
    reused: int
    """This many tokens are cached already."""
    logits: Tensor | None = None
    """The next token's logits are set if all of it is cached."""


class PrefixCache:
    """Each pool remembers one sequence: its prompt while it is busy, and one of its finished rows afterwards."""

    steps: StaticSteps | None = None
    """A later call can replay this recorded step, which reads this cache."""

    def __init__(self, shape: CacheShape, *, latent: bool) -> None:
        self.state = CacheState(*shape, latent=latent)
        self.layers = shared_cache(self.state)
        self._clock = 0
        self._forget_all(shape)

    def _forget_all(self, shape: CacheShape) -> None:
        self.shape = shape
        self.tokens = np.zeros(shape, np.int32)
        """Holds each slot's token id."""
        self._sequences = np.full(shape, _NONE, np.int32)
        self._slots = [np.zeros(0, np.int64)] * shape.pools
        self._logits: dict[int, tuple[int, Tensor]] = {}
        """Maps a pool to its prompt's length and last logits, so that a repeated prompt needs no pass."""
        self._prompts: dict[int, int] = {}
        """Maps a pool to its prompt's hash."""
        self._last_used = np.zeros(shape.pools)
        """It is infinite for a busy pool, and 0 for one not worth keeping."""

    @property
    def kept(self) -> int:
        return int(np.count_nonzero(self._last_used))

    def _longest_match(self, prompt: Sequence[int]) -> tuple[int, int]:
        """Returns the pool with the longest common prefix, and that length."""
        if len(prompt) < FEWEST_REUSED:
            return 0, 0
        ids = np.asarray(prompt, np.int32)
        pools = np.flatnonzero((self._sequences[:, :FEWEST_REUSED] == ids[:FEWEST_REUSED]).all(1))
        if not len(pools):
            return 0, 0
        lengths = np.logical_and.accumulate(self._sequences[pools, : len(ids)] == ids, 1).sum(1)
        return int(pools[lengths.argmax()]), int(lengths.max())

    def waves(self, prompts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """Splits the prompts' indices into those to prefill first, and those that can then reuse a prefix."""
        first, second, beginnings = list[int](), list[int](), set()
        for index, prompt in enumerate(prompts):
            beginning = tuple(prompt[: self._longest_match(prompt)[1] + _WORTH_WAITING])
            (second if beginning in beginnings and len(beginning) >= _WORTH_WAITING else first).append(index)
            beginnings.add(beginning)
        return first, second

    def claim(self, prompt: Sequence[int]) -> Claim:
        source, reused = self._longest_match(prompt)
        length, logits = self._logits.get(source, (0, None))
        if not reused == length == len(prompt):
            reused, logits = min(reused, len(prompt) - 1), None
        pool, slots = int(self._last_used.argmin()), self._slots[source][:reused]
        assert self._last_used[pool] < np.inf, "every pool is busy"
        if self._last_used[source] < np.inf and 0 < len(self._slots[source]) <= 2 * reused:
            pool = source  # most of what it holds is wanted again
        idle = (
            at for at, last in self._prompts.items() if last == hash(tuple(prompt)) and self._last_used[at] < np.inf
        )
        pool = next(idle, pool)  # a repeated call takes the same pools, so that its recorded step still suits
        self._prompts[pool] = hash(tuple(prompt))
        if pool != source and reused:
            for layer in self._filled_layers():
                layer.copy_prefix(layer.pools, source, slots, pool)
            slots = np.arange(reused)
        free = np.delete(np.arange(len(prompt) + reused), slots[slots < len(prompt) + reused]) if reused else None
        slots = np.arange(len(prompt)) if free is None else np.concatenate([slots, free[: len(prompt) - reused]])
        self.tokens[pool, slots], self._last_used[pool] = prompt, np.inf
        self._logits.pop(pool, None)
        self._remember(pool, slots[:reused])
        return Claim(pool, slots, reused, logits)

    def was_read(self, claim: Claim, logits: Tensor) -> None:
        if len(claim.slots) >= FEWEST_REUSED:
            self._remember(claim.pool, claim.slots)
            self._logits[claim.pool] = len(claim.slots), logits.clone()

    def release(self, pool: int, slots: Indices) -> None:
        """`slots` are those of a row that has ended."""
        self._clock += 1
        self._last_used[pool] = 0
        if len(slots) >= FEWEST_REUSED:
            self._remember(pool, slots)
            self._last_used[pool] = self._clock

    def _remember(self, pool: int, slots: Indices) -> None:
        if len(slots) or len(self._slots[pool]):
            self._slots[pool] = slots
            self._sequences[pool] = _NONE
            self._sequences[pool, : len(slots)] = self.tokens[pool, slots]

    def resize(self, shape: CacheShape) -> None:
        """Keeps what fits of the latest sequences. Only one layer is held twice at a time. No pool may be busy."""
        if shape == self.shape:
            return
        self.steps = None
        latest = np.argsort(-self._last_used)[: min(self.kept, shape.pools)].tolist()
        kept = [(pool, self._slots[pool][: shape.slots]) for pool in latest]
        tokens, logits, last_used = self.tokens, self._logits, self._last_used
        self.state.prompts, self.state.capacity = shape
        for layer in self._filled_layers():
            layer.reallocate(kept)
        self._forget_all(shape)
        for pool, (old, slots) in enumerate(kept):
            self.tokens[pool, : len(slots)], self._last_used[pool] = tokens[old, slots], last_used[old]
            self._remember(pool, np.arange(len(slots)))
            self._logits |= {pool: logits[old]} if old in logits else {}

    def _filled_layers(self) -> list[SharedLayer]:
        return [layer for layer in self.layers.layers if layer.pools]
