"""The host's one cache of the experts that it streams, for all blocks. Threads read them from disk into its slots."""

import mmap
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.mixture import StoredExpert
from shardwise.machine.allocator import HUGE_PAGE, host_zeros
from shardwise.machine.host import free_host_memory
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.weights.experts import bytes_to_read, for_kernel, relocated
from shardwise.weights.open_file import OpenFile
from shardwise.weights.sources import TILE_BYTES, FileTensor, TensorSource

_READERS = 2  # Each read is about a megabyte, so a few keep a disk busy.
_DECAY = 0.5 ** (1 / 32)  # A token's choices count half after this many more.
# Keeping an expert costs more than mapping it, so the newcomer must be clearly ahead.
_LEAD_FACTOR, _LEAD_USES = 1.25, 2 * (1 - _DECAY)
# An early read gains a block one credit if it is used, and otherwise loses one. A block in debt slowly recovers.
_MOST_CREDIT, _RECOVERY = 8, 0.05


class _Expert:
    """One matrix from each of a module's stacks."""

    def __init__(self, weights: Sequence[LazyWeight], inputs_first: bool) -> None:
        self.weights, self.inputs_first = weights, inputs_first
        sizes = [bytes_to_read(each.source) for each in weights]
        self.is_plain = all(sizes)
        """Whether its bytes can be used as the files have them."""
        self.nbytes = sum(sizes if self.is_plain else (each.held_bytes for each in weights))

    def mapped(self) -> StoredExpert | None:
        sources = [relocated(each.source, lambda file: file.rows(0, file.length)) for each in self.weights]
        return for_kernel(sources, self.inputs_first)


class _Slot:
    """A copy of an expert, which may still be arriving. Only one that is plain is read into `memory`."""

    def __init__(self, expert: _Expert, memory: Tensor | None, read: Callable[..., Future[None]]) -> None:
        self.memory, self.reads, self._inputs_first = memory, list[Future[None]](), expert.inputs_first
        if memory is None:
            self._sources = [each.held("cpu", inputs_first=expert.inputs_first) for each in expert.weights]
        else:
            self._free = memory.numpy().data[-memory.data_ptr() % mmap.PAGESIZE :]
            self._sources = [relocated(each.source, partial(self._start_read, read)) for each in expert.weights]

    def _start_read(self, read: Callable[..., Future[None]], stored: FileTensor) -> Tensor:
        """Gives the tensor the slot's next pages, at the same offset within a page as it has in its file."""
        lead = stored.offset % mmap.PAGESIZE
        size = lead + stored.nbytes
        span = size + -size % mmap.PAGESIZE
        pages, self._free = self._free[:span], self._free[span:]
        self.reads.append(read(stored.file, pages, stored.offset - lead, size))
        return torch.frombuffer(pages[lead:size], dtype=stored.dtype).view(stored.shape)

    def source(self, at: int) -> TensorSource:
        """Waits for the reads, and raises their error if they have one."""
        while self.reads:
            self.reads[-1].result()
            self.reads.pop()
        return self._sources[at]

    @cached_property
    def for_kernel(self) -> StoredExpert | None:
        return for_kernel([self.source(0), self.source(-1)], self._inputs_first)


class ExpertCache:
    """Keeps the experts that recent tokens chose most. Experts are numbered through all blocks."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        """The experts that passes `used`, those that were `kept` already, and how many were `guessed` and `right`."""
        self.slots: dict[int, _Slot] = {}
        self.room, self.is_direct, self.serves_kernel = 0, False, False
        """The number of slots, whether reads go past the page cache, and whether `arrivals` can give every expert."""
        self.credit = defaultdict[range, float](float)
        """Guessing pays for the blocks whose credit is not negative."""
        self._experts: list[_Expert] = []
        self._uses, self._is_held = np.zeros(0), np.zeros(0, bool)
        self._free: list[Tensor] = []
        self._slot_bytes = self._stored_bytes = self._most_mapped = 0
        self._guessed: Collection[int] = ()
        self._read_early = set[int]()
        self._readers = ThreadPoolExecutor(_READERS)

    def add(self, stacks: Sequence[LazyWeight], inputs_first: bool) -> range:
        """Takes in a module's experts, and returns their numbers."""
        added = [_Expert(weights, inputs_first) for weights in zip(*(each.experts for each in stacks), strict=True)]
        self._experts += added
        self._slot_bytes = max(self._slot_bytes, *(each.nbytes for each in added))
        self._most_mapped = TILE_BYTES // (self._slot_bytes + 3 * HUGE_PAGE)
        self._stored_bytes += sum(each.nbytes for each in added)
        self._uses, self._is_held = np.zeros(len(self._experts)), np.zeros(len(self._experts), bool)
        return range(len(self._experts) - len(added), len(self._experts))

    def resize(self, size: int) -> None:
        """Each plan calls this. It also drops the experts whose reads failed, so that they are read again.

        The page cache is used only if it has room for all experts. Otherwise it would just hold ours twice.
        """
        self.room = size // self._slot_bytes
        for at, number in enumerate(sorted(self.slots, key=self._uses.__getitem__, reverse=True)):
            if at >= self.room or any(read.exception() for read in self.slots[number].reads):
                self._drop(number)
        self._free.clear()
        self.is_direct = self._stored_bytes + size - len(self.slots) * self._slot_bytes > free_host_memory()
        self.serves_kernel = bool(self.room and (self.is_direct or self._most_mapped))

    def _needs_slot(self, number: int) -> bool:
        return self.is_direct or not self._experts[number].is_plain

    def choose(self, block: range, experts: Sequence[int], rows: Sequence[int], tokens: int) -> list[int]:
        """Counts the rows that a router gave some of a block's experts, and starts reading. Returns their numbers."""
        wanted, kept = [block[each] for each in experts], _DECAY**tokens
        self._uses[block.start : block.stop] *= kept
        self._uses[wanted] += np.multiply(rows, (1 - kept) / max(tokens, 1))
        wanted.sort(key=self._uses.__getitem__, reverse=True)
        hits = sum(each in self.slots and each not in self._read_early for each in wanted)
        right = len(set(self._guessed).intersection(wanted))
        self.counts.update(used=len(wanted), kept=hits, guessed=len(self._guessed), right=right)
        wasted = self._read_early.difference(wanted)
        credit = self.credit[block] + len(self._read_early) - 2 * len(wasted) + _RECOVERY
        self.credit[block] = min(max(credit, -_MOST_CREDIT), _MOST_CREDIT)
        for number in wasted & self.slots.keys():
            if not any(read.running() or read.done() for read in self.slots[number].reads):
                self._drop(number)  # or those that are wanted would wait behind it
        self._guessed, self._read_early = (), set()
        self.fetch(wanted)
        return wanted

    def fetch(self, wanted: Sequence[int], spared: Sequence[int] = ()) -> None:
        """Starts to read these experts, as far as other experts than these and the `spared` can give up slots."""
        if not (missing := [each for each in wanted if each not in self.slots]):
            return
        for expert in (self._experts[each] for each in missing):
            for weight in () if expert.is_plain and self.is_direct else expert.weights:
                weight.source.read_ahead()
        uses = np.where(self._is_held, self._uses, np.inf)
        uses[[*wanted, *spared]] = np.inf
        for number in missing:
            if len(self.slots) >= self.room:
                least = int(uses.argmin())
                is_ahead = self._uses[number] > _LEAD_FACTOR * uses[least] + _LEAD_USES
                if uses[least] == np.inf or not (is_ahead or self._needs_slot(number)):
                    return
                uses[least] = np.inf
                self._drop(least)
            self._load(number)

    def arrivals(self, wanted: list[int], guessed: Sequence[int]) -> Iterator[dict[int, StoredExpert | None]]:
        """Yields the experts that are in hand, until all have been. The `guessed` are read after them.

        Those that did not earn a slot are mapped from the page cache, as many at a time as fit in a tile.
        """
        self._guessed, self._read_early = guessed, {each for each in guessed if each not in self.slots}
        while wanted:
            if any(map(self._needs_slot, wanted)):
                self.fetch(wanted)
                self.fetch(guessed, spared=wanted)
            slots = {each: self.slots[each] for each in wanted if each in self.slots}
            arrived = [each for each, slot in slots.items() if all(read.done() for read in slot.reads)]
            mapped = [each for each in wanted if not (each in slots or self._needs_slot(each))][: self._most_mapped]
            arrived = arrived + mapped or [next(iter(slots))]
            wanted = [each for each in wanted if each not in arrived]
            yield {each: slots[each].for_kernel if each in slots else self._experts[each].mapped() for each in arrived}

    def _load(self, number: int) -> None:
        expert, memory = self._experts[number], self._free.pop() if self._free else None
        if memory is None and expert.is_plain:
            memory = host_zeros((self._slot_bytes,), torch.uint8)
        read = partial(self._readers.submit, partial(OpenFile.read_pages, direct=self.is_direct))
        self.slots[number] = slot = _Slot(expert, memory if expert.is_plain else None, read)
        self._is_held[number] = True
        for at, weight in enumerate(expert.weights):
            weight.cached = partial(slot.source, at)

    def _drop(self, number: int) -> None:
        slot = self.slots.pop(number)
        self._is_held[number] = False
        for weight in self._experts[number].weights:
            weight.cached = None
        wait([read for read in slot.reads if not read.cancel()])  # A reader may still be writing to the slot.
        if slot.memory is not None:
            self._free.append(slot.memory)
