"""How fast a machine multiplies, and reads its memory, its link and its disk."""

import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor
from torch.nn import functional

from shardwise.machine.allocator import HUGE_PAGE
from shardwise.machine.capabilities import capabilities
from shardwise.machine.cards import Card
from shardwise.machine.devices import HOST
from shardwise.machine.host import free_host_memory, resident_memory
from shardwise.sizes import GIB, MIB

_SECONDS = 0.25  # for each measurement
_BUFFER = 32 * MIB  # which every plan has room for before its first pass
_ROWS = 256
Linear = Callable[[Tensor, Tensor], Tensor]
_MEMORY: dict[tuple[str, int], dict[int, float]] = {}
# The shares of an H200's published figures that it gave in a trial.
_OF_THROUGHPUT, _OF_BANDWIDTH, _OF_LINK = 0.71, 0.81, 0.72


class Rates:
    """Round figures for typical hardware, in operations or bytes a second."""

    def arithmetic(self, device: str, dtype: torch.dtype) -> float:
        return 2e11 if device == HOST else 5e13

    def memory(self, device: str) -> float:
        return 2.5e10 if device == HOST else 1e12

    def calls(self) -> float:
        """Of torch's operations on tiny tensors, which stand for all that Python does."""
        return 6e5

    def fresh_pages(self) -> float:
        """Of writing to host memory that the system must first supply, and of giving it back."""
        return 4e9

    def link(self, device: str) -> float:
        """From the host."""
        return 1e10

    def between(self, device: str) -> float:
        """From one process's device to another's."""
        return 1e9 if device == HOST else 4e10

    def storage(self, streamed: int) -> float:
        """Of the weights' files, if each pass reads this many bytes of them."""
        return 5e9

    def mapping(self) -> float:
        """Of mapping those files from the page cache and unmapping them, which depends on the size of its pages."""
        return 2e10

    def is_cold(self, streamed: int) -> bool:
        """Whether those bytes come from the disk itself in every pass, and not from the page cache."""
        return False

    def disk(self, folder: Path | None) -> float:
        """Of writing to a working file in this folder, and reading it back, past the page cache."""
        return 2e9

    def is_cached(self, size: int) -> bool:
        """Whether the page cache has room for a working file of this size."""
        return False


TYPICAL = Rates()


class CardRates(Rates):
    """Of another machine. Its host and disk are taken to be typical."""

    def __init__(self, cards: Sequence[Card]) -> None:
        self._cards = cards

    def _card(self, device: str) -> Card:
        return self._cards[int(device.partition(":")[2])]

    def arithmetic(self, device: str, dtype: torch.dtype) -> float:
        if device == HOST:
            return super().arithmetic(device, dtype)
        card = self._card(device)
        is_fast = dtype == torch.float16 or (dtype == torch.bfloat16 and card.bfloat16)
        return 1e12 * _OF_THROUGHPUT * (card.half_precision if is_fast else card.float32)

    def memory(self, device: str) -> float:
        return 1e11 if device == HOST else 1e9 * _OF_BANDWIDTH * self._card(device).bandwidth

    def link(self, device: str) -> float:
        return 1e9 * _OF_LINK * self._card(device).link

    def between(self, device: str) -> float:
        if device == HOST:
            return super().between(device)
        return 1e9 * _OF_LINK * min(card.nvlink or card.link for card in self._cards)

    def storage(self, streamed: int) -> float:
        return self.disk(None)

    def is_cold(self, streamed: int) -> bool:
        return streamed > 0


class MeasuredRates(Rates):
    """This machine's. Each is measured when it is first asked for."""

    def __init__(
        self,
        descriptor: Callable[[], int | None],
        budgets: Mapping[str, int] | None = None,
        weights: int = 0,
        linear: Linear = functional.linear,
    ) -> None:
        """`descriptor` gives an open file of the weights, if they are in one. `weights` is about their size."""
        self._descriptor, self._budgets, self._weights = descriptor, budgets or {}, weights
        self._linear = linear
        self._disk: float | None = None
        self._mapping: float | None = None
        self.unloaded = 0
        """What the job will hold on the host beyond what the process holds now. The page cache cannot use that."""
        self.missed_cache = False
        """Whether the latest job's passes read from the disk, whatever memory is free."""

    def arithmetic(self, device: str, dtype: torch.dtype) -> float:
        if not self._has_room(device):
            return super().arithmetic(device, dtype)
        return _arithmetic(self._linear, device, dtype, torch.get_num_threads())

    def memory(self, device: str) -> float:
        """A buffer that fits in the processor's cache would flatter it, unless the weights fit there too."""
        if not self._has_room(device):
            return super().memory(device)
        budget = self._budgets.get(device, 0)
        room = min(budget - resident_memory() - _BUFFER if device == HOST else budget // 8, self._weights)
        measured = _MEMORY.setdefault((device, torch.get_num_threads()), {})
        size = next((size for size in (6 * _BUFFER, 4 * _BUFFER, 2 * _BUFFER) if size <= room), _BUFFER)
        if size > max(measured, default=0):
            measured[size] = _per_second(size, torch.ones(size // 4, device=device).sum)
        return measured[max(measured)]

    def calls(self) -> float:
        return _calls()

    def fresh_pages(self) -> float:
        return _fresh_pages(torch.get_num_threads())

    def link(self, device: str) -> float:
        return _link(device) if self._has_room(device) else super().link(device)

    def _has_room(self, device: str) -> bool:
        """For a tiny job on an accelerator, measuring would take more memory than the plan has."""
        return device == HOST or min(self._budgets.get(device, 0), self._weights) >= 8 * _BUFFER

    def is_cold(self, streamed: int) -> bool:
        return streamed > 0 and (self.missed_cache or streamed > free_host_memory() - self.unloaded)

    def storage(self, streamed: int) -> float:
        if not self.is_cold(streamed) or (descriptor := self._descriptor()) is None:
            return self.memory(HOST) / 2  # mapping cached pages takes about as long as reading them
        self._disk = self._disk or _disk(descriptor)
        return self._disk

    def mapping(self) -> float:
        if (descriptor := self._descriptor()) is None or os.fstat(descriptor).st_size < 2 * _BUFFER:
            return super().mapping()
        self._mapping = self._mapping or _mapping(descriptor)
        return self._mapping

    def disk(self, folder: Path | None) -> float:
        folder = (folder or Path()).absolute()
        return _writing(next(each for each in (folder, *folder.parents) if each.is_dir())) or super().disk(folder)

    def is_cached(self, size: int) -> bool:
        return size < free_host_memory() - self.unloaded


def bytes_from_disk() -> int:
    """What this process has read so far that was not in the page cache, or 0 if the system does not say."""
    with suppress(AttributeError, OSError, ValueError, psutil.Error):
        return int(psutil.Process().io_counters().read_bytes)
    return 0


def _per_second(amount: int, work: Callable[[], Tensor], duration: float = _SECONDS) -> float:
    """The median of several runs. Reading one number of a result waits for its device."""
    work().view(-1)[0].item()  # the first run starts the libraries
    rates, repeats, deadline = list[float](), 1, time.perf_counter() + duration
    while (started := time.perf_counter()) < deadline or not rates:
        for _ in range(repeats - 1):
            work()
        work().view(-1)[0].item()
        seconds = time.perf_counter() - started
        rates += [repeats * amount / seconds] * repeats
        repeats *= 1 + (seconds < duration / 20)
    return statistics.median(rates)


@cache
def _arithmetic(linear: Linear, device: str, dtype: torch.dtype, threads: int) -> float:
    # On the host the result is small, or its page faults would be timed too.
    rows, depth, outputs = (_ROWS, 6144, 512) if device == HOST else (2048, 2048, 2048)
    inputs, weight = (torch.ones(each, depth, dtype=dtype, device=device) for each in (rows, outputs))
    return _per_second(2 * rows * depth * outputs, lambda: linear(inputs, weight))


@cache
def _calls() -> float:
    tiny = torch.ones(8)
    return _per_second(3, lambda: tiny.add(tiny).view(2, 4).relu(), _SECONDS / 4)


@cache
def _fresh_pages(threads: int) -> float:
    def touch() -> Tensor:
        pages = mmap.mmap(-1, _BUFFER // 8, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=torch.float32).fill_(1)

    return _per_second(_BUFFER // 8, touch, _SECONDS / 2)


@cache
def _link(device: str) -> float:
    abilities, size = capabilities(device), _BUFFER // 4
    source = abilities.allocate_pinned(size) if abilities.streams else torch.zeros(size, dtype=torch.uint8)
    target = torch.empty(size, dtype=torch.uint8, device=device)
    return _per_second(size, lambda: target.copy_(source))


def _mapping(descriptor: int) -> float:
    """Touches each page of a few windows, spread over the file."""
    size, windows = _BUFFER // 4, 6
    gap = (os.fstat(descriptor).st_size - size) // windows // HUGE_PAGE * HUGE_PAGE

    def touch() -> Tensor:
        for window in range(windows):
            pages = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY, offset=(window + 1) * gap)
            total = torch.frombuffer(pages, dtype=torch.uint8)[:: mmap.PAGESIZE].sum()
        return total

    return _per_second(windows * size, touch, _SECONDS / 4)


def _disk(descriptor: int) -> float:
    """Reads part of the file as streaming does, after dropping that part from the page cache."""
    size, done, seconds = min(os.fstat(descriptor).st_size, GIB), 0, 0.0
    with suppress(OSError, AttributeError), Path(os.devnull).open("wb") as sink:
        while done < size and seconds < 3 * _SECONDS:
            os.posix_fadvise(descriptor, done, _BUFFER + mmap.PAGESIZE, os.POSIX_FADV_DONTNEED)
            started = time.perf_counter()
            done += os.sendfile(sink.fileno(), descriptor, done, _BUFFER) or size
            seconds += time.perf_counter() - started
    return done / seconds if seconds else 5e8


@cache
def _writing(folder: Path) -> float | None:
    """None if nothing can be written there. The file has no name."""
    block, done, started = os.urandom(MIB), 0, time.perf_counter()
    with suppress(OSError), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        while done < 8 * _BUFFER and time.perf_counter() - started < 2 * _SECONDS:
            done += sum(file.write(block) for _ in range(_BUFFER // MIB))
            os.fsync(file.fileno())
        return done / (time.perf_counter() - started)
    return None
