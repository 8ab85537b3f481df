"""Each simulated device counts its bytes, and fails past its capacity or the share that the process has allowed itself.

Inside `caching` it allocates as torch's CUDA allocator does. Outside, a tensor reserves only its own bytes, so that a
tiny model can be held to each item of its forecast.
"""

import gc
import weakref
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from unittest import mock

from torch import OutOfMemoryError

from shardwise.machine.capabilities import GPU, TABLE
from shardwise.sizes import MIB
from tests.support.simulated import streams

TOTAL = 1 << 34
_BLAS_WORKSPACE = 32 * MIB


class Sizes(NamedTuple):
    """These are the constants of torch's allocator."""

    block: int = 512
    small: int = MIB
    """A request of up to this size is served by the pool of small segments."""
    small_segment: int = 2 * MIB
    large_segment: int = 20 * MIB
    alone: int = 10 * MIB
    """From this size on, a new segment is only as large as the request, rounded up to a small segment's size."""

    def segment_for(self, size):
        if size >= self.alone:
            return size + -size % self.small_segment
        return self.small_segment if size <= self.small else self.large_segment


@dataclass(eq=False)
class Block:
    size: int
    pool: list
    """Lists the free blocks of one stream, one graphs' pool or none, and one kind of segment."""
    before: "Block | None" = None
    after: "Block | None" = None

    def join_next(self):
        self.size, self.after = self.size + self.after.size, self.after.after
        if self.after:
            self.after.before = self


@dataclass
class Memory:
    live: int = 0
    reserved: int = 0
    peak: int = 0
    """This is the most that was reserved."""
    capacity: float = float("inf")
    fraction: float = 1.0
    sizes: Sizes | None = None
    pools: dict = field(default_factory=lambda: defaultdict(list))

    def reserve(self, size, *, capturing=False):
        limit = min(self.capacity, self.fraction * TOTAL)
        if self.reserved + size > limit and not capturing:
            self.empty_cache()
        if self.reserved + size > limit:
            raise OutOfMemoryError(f"{size} bytes asked for, with {self.reserved} of {limit} reserved")
        self.reserved += size
        self.peak = max(self.peak, self.reserved)

    def take(self, size, stream):
        """Gives the smallest free block that is large enough, or else a new segment, less any rest worth keeping."""
        size += -size % self.sizes.block
        is_small, graphs = size <= self.sizes.small, stream.capture and weakref.ref(stream.capture.pool())
        pool = self.pools[stream, graphs, is_small]
        if block := min((each for each in pool if each.size >= size), key=lambda each: each.size, default=None):
            pool.remove(block)
        else:
            self.reserve(self.sizes.segment_for(size), capturing=graphs is not None)
            block = Block(self.sizes.segment_for(size), pool)
        if block.size - size > (0 if is_small else self.sizes.small):
            pool.append(rest := Block(block.size - size, pool, block, block.after))
            if rest.after:
                rest.after.before = rest
            block.size, block.after = size, rest
        return block

    def give_back(self, block):
        if block.after in block.pool:
            block.pool.remove(block.after)
            block.join_next()
        if block.before in block.pool:
            block.before.join_next()
        else:
            block.pool.append(block)

    def empty_cache(self):
        """Only a whole segment can go back to the driver, and none of a pool that a graph still uses."""
        for (_, graphs, _), pool in self.pools.items():
            for block in [each for each in pool if not (each.before or each.after or (graphs and graphs()))]:
                pool.remove(block)
                self.reserved -= block.size


MEMORIES = [Memory() for _ in range(4)]
_freed = []
"""The garbage collector may free a block at any time, so it joins its pool only before the next request."""


def settle():
    while _freed:
        memory, block = _freed.pop()
        memory.give_back(block)


class Allocation:
    """It holds its bytes for as long as it lives."""

    size, block = 0, None

    def __init__(self, index, size):
        self.memory = memory = MEMORIES[index]
        settle()
        if memory.sizes and size:
            self.block = memory.take(size, streams.current[index])
        else:
            memory.reserve(size)
        self.size = self.block.size if self.block else size
        memory.live += self.size

    def __del__(self):
        self.memory.live -= self.size
        if self.block:
            _freed.append((self.memory, self.block))
        else:
            self.memory.reserved -= self.size


def empty_caches():
    settle()
    for memory in MEMORIES:
        memory.empty_cache()


@contextmanager
def caching(shrink=1):
    """Allocates as torch does. Its sizes and a GPU's allowances `shrink`, to suit a tiny model."""
    gpu, sizes = TABLE[GPU], Sizes(*(max(each // shrink, 1) for each in Sizes()))
    allowances = {"workspace_bytes": (gpu.workspace_bytes - _BLAS_WORKSPACE) // shrink}
    with mock.patch.dict(TABLE, sim=replace(TABLE["sim"], **allowances, graph_bytes=gpu.graph_bytes // shrink)):
        try:
            for memory in MEMORIES:
                memory.sizes = sizes
            yield
        finally:
            for memory in MEMORIES:
                memory.sizes = None
            gc.collect()
            empty_caches()


@contextmanager
def limited(capacities):
    """Limits what is reserved from here on, by device name. Gives a function that returns those peaks."""
    gc.collect()
    empty_caches()
    before = {f"sim:{index}": (memory, memory.reserved) for index, memory in enumerate(MEMORIES)}
    for name, (memory, held) in before.items():
        memory.peak, memory.capacity = held, held + capacities.get(name, float("inf"))
    try:
        yield lambda: {name: memory.peak - held for name, (memory, held) in before.items() if memory.peak > held}
    finally:
        for memory in MEMORIES:
            memory.capacity = float("inf")
