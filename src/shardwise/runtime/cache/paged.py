"""One cache for all rows and prefixes, in pages of one token, called slots. Rows share slots and never copy them.

A row that has ended is kept as a prefix, until its slots are needed. A running row serves as a prefix too.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from shardwise.kernels.slot_lookup import EMPTY, Indices
from shardwise.runtime.cache.layers import CacheLayers
from shardwise.runtime.cache.steps import StaticSteps
from shardwise.runtime.layers.kv_cache import tensor_name
from shardwise.runtime.layers.slot_pool import SlotPool
from shardwise.runtime.limits import WINDOW_MARGIN, CacheShape

FEWEST_REUSED = 16
"""A shorter prefix is read again, as that is no slower than attending to it in the cache."""
_MOST_KEPT = 256  # Each prompt is compared with them all.


def no_slots() -> Indices:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Sequence[int]
    new_tokens: int
    """At most this many tokens will follow `written`."""
    rows: int = 1
    """It will have at most this many beams or samples at once."""
    written: Sequence[int] = ()
    """These tokens of its reply are read too. An encoder-decoder model's begin with the decoder's first token."""
    adapter: int = 0
    key: str = ""
    """Names whatever else changes its keys and values. Only prompts with one adapter and key share a prefix."""
    all_logits: bool = False
    """Reading gives the logits after every token, so no prefix is used."""

    @property
    def length(self) -> int:
        return len(self.ids) + len(self.written)


@dataclass(eq=False)
class Row:
    """Stands for one sequence that is being decoded, or that is kept as a prefix. Its arrays are never changed."""

    prompt: Prompt
    tokens: Indices
    """Holds what the decoder has read, and then what it has still to read."""
    key: Hashable = None
    """Rows share slots only if their keys are equal, and not None."""
    family: object = field(default_factory=object)
    """Forks of one prompt have this in common."""
    length: int = 0
    """This many tokens have been read."""
    cached: int = 0
    """This many of them came from a prefix."""
    slots: list[Indices] = field(default_factory=list)
    """Lists each pool's slot for each position, and then those of a draft tree. A window's oldest may be EMPTY."""
    source: Indices = field(default_factory=no_slots)
    """Lists the slots of the keys that cross-attention reads."""
    state: Indices = field(default_factory=no_slots)
    """Holds the slot of the recurrent state after `length` tokens, if there is any."""
    stops: Sequence[int] = ()
    """Reading pauses at these lengths, to keep a snapshot of the recurrent state."""

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.length


def common_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length


def along(slots: Indices, length: int, path: Sequence[int]) -> Indices:
    return np.concatenate([slots[:length], slots[length:][list(path)]])


class PagedCache:
    def __init__(self, layers: CacheLayers, shape: CacheShape) -> None:
        self.layers, self.shape = layers, shape
        *self.pools, self.states = self._new_pools()
        self.live: dict[Row, None] = {}
        self.kept: dict[Row, None] = {}
        """The prefix that was least recently used comes first."""
        self.steps: dict[int, StaticSteps] = {}
        """A later call can replay each micro-batch's recorded step, which reads this cache."""

    def _new_pools(self) -> list[SlotPool]:
        spilled = {tensor_name(layer): folder for layer, folder in self.shape.spilled.items()}
        states = SlotPool(self.shape.states if self.layers.recurrent else 0, {})
        return [*(SlotPool(self.shape.slots_for(window), spilled, window) for window in self.layers.windows), states]

    def _holdings(self, row: Row) -> Iterator[tuple[SlotPool, Indices]]:
        held = zip((*self.pools, self.pools[0], self.states), (*row.slots, row.source, row.state), strict=True)
        return ((pool, slots) for pool, slots in held if len(slots))

    @property
    def used(self) -> int:
        """Counts the tokens that running rows hold."""
        held = (each for row in self.live for each in (row.slots[0], row.source))
        return len(np.unique(np.concatenate([no_slots(), *held])))

    def has_room(self, tokens: int) -> bool:
        """Says whether these fit beside the running rows and all that they have still to read."""
        wanted = tokens + sum(row.unread for row in self.live)
        return wanted <= self.pools[0].free or wanted + self.used <= self.shape.slots

    def add(self, row: Row) -> Row:
        row.slots, self.live[row] = [no_slots()] * len(self.pools), None
        return row

    def fork(self, row: Row, among: dict[Row, None]) -> Row:
        """Adds a row that shares all that this one has read, to the running rows or to the prefixes."""
        twin = replace(row, tokens=row.tokens[: row.length], slots=[each[: row.length] for each in row.slots])
        for pool, slots in self._holdings(twin):
            pool.share(slots)
        among[twin] = None
        return twin

    def clear(self, row: Row) -> None:
        """Releases all that a row holds, so that it is unread again."""
        for pool, slots in self._holdings(row):
            pool.release(slots)
        row.slots, row.source, row.state, row.length = [no_slots()] * len(self.pools), no_slots(), no_slots(), 0

    def drop(self, row: Row) -> None:
        del (self.live if row in self.live else self.kept)[row]
        self.clear(row)

    def keep(self, row: Row) -> None:
        """Keeps what a row has read as a prefix, in place of the shorter ones that it makes useless."""
        if row.key is None or row.length < FEWEST_REUSED:
            return
        new, is_plain = self.fork(row, self.kept), len(self.pools) == 1 and not self.layers.recurrent
        for old, common in list(self._relatives(new, self.kept)):
            if common == old.length and (is_plain or common == new.length):
                self.drop(old)
        while len(self.kept) > _MOST_KEPT or sum(each.length for each in self.kept) > self.shape.listed:
            self.drop(next(iter(self.kept)))

    def _relatives(self, row: Row, *groups: dict[Row, None]) -> Iterator[tuple[Row, int]]:
        """Yields the other rows that begin like this one, each with the length that they have in common."""
        beginning = row.tokens[:FEWEST_REUSED].tobytes()
        for other in chain(*groups):
            is_like = len(beginning) == 8 * FEWEST_REUSED and other.tokens[:FEWEST_REUSED].tobytes() == beginning
            if (is_like or other.family is row.family) and other is not row and other.key == row.key:
                yield other, common_length(row.tokens, other.tokens)

    def find_prefix(self, row: Row) -> int:
        """Gives a row the longest prefix that it can go on from. Returns the longest that any other row has too."""
        relatives = [] if row.key is None or row.prompt.all_logits else list(self._relatives(row, self.live, self.kept))
        usable = [(self._usable(other, min(common, len(row.tokens) - 1)), other) for other, common in relatives]
        length, source = max(usable, key=lambda each: each[0], default=(0, row))
        if length > row.length:
            self.clear(row)
            row.slots, row.state, row.length = [each[:length] for each in source.slots], source.state, length
            for pool, slots in self._holdings(row):
                pool.share(slots)
            if source in self.kept:
                self.kept[source] = self.kept.pop(source)
        return max((common for _, common in relatives), default=0)

    def _usable(self, source: Row, common: int) -> int:
        """Recurrent state cannot go back to an earlier token, and a window cannot go back to what it has freed."""
        length = min(common, source.length)
        if not length or (self.layers.recurrent and length < source.length):
            return 0
        windows = zip(source.slots[1:], self.pools[1:], strict=True)
        return length if all(slots[max(length - pool.window, 0)] != EMPTY for slots, pool in windows) else 0

    def extend(self, rows: Sequence[Row], counts: Sequence[int]) -> None:
        """Makes each row hold at least this many slots beyond what it has read."""
        for at, pool in enumerate(self.pools):
            missing = [max(row.length + count - len(row.slots[at]), 0) for row, count in zip(rows, counts, strict=True)]
            new, start = self.take(pool, sum(missing)), 0
            for row, count in zip(rows, missing, strict=True):
                row.slots[at], start = np.concatenate([row.slots[at], new[start : start + count]]), start + count

    def skip(self, row: Row, stop: int) -> list[int]:
        """Gives a row new slots as if it had read up to `stop`. Returns each pool's first new position."""
        firsts = [max(stop - window, 0) if window else row.length for window in self.layers.windows]
        for at, (pool, first) in enumerate(zip(self.pools, firsts, strict=True)):
            if at:
                pool.release(row.slots[at])
                row.slots[at] = np.full(first, EMPTY)
            row.slots[at] = np.concatenate([row.slots[at], self.take(pool, stop - first)])
        if self.layers.recurrent:
            self.next_states([row])
        row.length = stop
        return firsts

    def settle(self, row: Row, path: Sequence[int]) -> None:
        """Keeps these of the slots beyond what a row had read, as its next positions, and releases the others."""
        for at, (pool, slots) in enumerate(zip(self.pools, row.slots, strict=True)):
            pool.release(np.delete(slots[row.length :], path))
            row.slots[at] = along(slots, row.length, path)

    def next_states(self, rows: Sequence[Row]) -> tuple[Indices, Indices]:
        """Returns the slots that a pass reads and writes. It writes to a new slot where another row shares the old."""
        read = np.concatenate([row.state for row in rows])
        for row in rows:
            self.states.release(row.state)
            row.state = self.take(self.states, 1)
        return read, np.concatenate([row.state for row in rows])

    def take(self, pool: SlotPool, count: int) -> Indices:
        self._make_room(pool, count)
        return pool.take(count)

    def _make_room(self, pool: SlotPool, count: int) -> None:
        """A window frees what has left it only now, so that until then a prompt can branch off at any token."""
        if pool.free < count and pool.window:
            at = self.pools.index(pool)
            for row in chain(self.live, self.kept):
                old = max(row.length - pool.window - WINDOW_MARGIN, 0)
                pool.release(row.slots[at][:old])
                row.slots[at] = np.concatenate([np.full(old, EMPTY), row.slots[at][old:]])
        while pool.free < count and self.kept:
            self.drop(next(iter(self.kept)))

    def resize(self, shape: CacheShape) -> None:
        """Keeps the latest prefixes that fit. Only one layer is held twice at a time. No row may be running."""
        if shape.rows < self.shape.rows:  # The new plan has no room for a step of so many rows.
            self.steps = {}
        if shape == self.shape:
            return
        pools, self.shape = [*self.pools, self.states], shape
        for at, (old, new) in enumerate(zip(pools, self._new_pools(), strict=True)):
            if (old.capacity, old.spilled) != (new.capacity, new.spilled):
                self._make_room(old, old.capacity - new.capacity)
                self.steps, pools[at], numbers = {}, new, old.move_to(new)
                for row in self.kept:
                    held = [*row.slots, row.state]
                    held[at] = numbers[held[at]]
                    *row.slots, row.state = held
                *self.pools, self.states = pools
