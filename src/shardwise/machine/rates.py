"""How fast a machine multiplies, and reads its memory, its link and its disk."""

import mmap
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor

from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.machine.host import free_host_memory
from shardwise.sizes import GIB, MIB

_SECONDS = 0.15  # for each measurement
_BUFFER = 32 * MIB  # which every plan has room for before its first pass
_ROWS = 64


class Rates:
    """Round figures for typical hardware, in operations or bytes a second."""

    def arithmetic(self, device: str, dtype: torch.dtype) -> float:
        return 2e11 if device == HOST else 5e13

    def memory(self, device: str) -> float:
        return 2.5e10 if device == HOST else 1e12

    def link(self, device: str) -> float:
        """From the host."""
        return 1e10

    def storage(self, streamed: int) -> float:
        """Of the weights' files, if each pass reads this many bytes of them."""
        return 5e9

    def is_cold(self, streamed: int) -> bool:
        """Whether those bytes come from the disk itself in every pass, and not from the page cache."""
        return False


TYPICAL = Rates()


class MeasuredRates(Rates):
    """This machine's. Each is measured when it is first asked for."""

    def __init__(self, descriptor: Callable[[], int | None]) -> None:
        """`descriptor` gives an open file of the weights, if they are in one."""
        self._descriptor = descriptor
        self._disk: float | None = None
        self.unloaded = 0
        """What the job will hold on the host beyond what the process holds now. The page cache cannot use that."""
        self.missed_cache = False
        """Whether the latest job's passes read from the disk, whatever memory is free."""

    def arithmetic(self, device: str, dtype: torch.dtype) -> float:
        return _arithmetic(device, dtype, torch.get_num_threads())

    def memory(self, device: str) -> float:
        return _memory(device, torch.get_num_threads())

    def link(self, device: str) -> float:
        return _link(device)

    def is_cold(self, streamed: int) -> bool:
        return streamed > 0 and (self.missed_cache or streamed > free_host_memory() - self.unloaded)

    def storage(self, streamed: int) -> float:
        if not self.is_cold(streamed) or (descriptor := self._descriptor()) is None:
            return self.memory(HOST) / 2  # mapping cached pages takes about as long as reading them
        self._disk = self._disk or _disk(descriptor)
        return self._disk


def bytes_from_disk() -> int:
    """What this process has read so far that was not in the page cache, or 0 if the system does not say."""
    with suppress(AttributeError, OSError, ValueError, psutil.Error):
        return int(psutil.Process().io_counters().read_bytes)
    return 0


def _per_second(amount: int, work: Callable[[], Tensor]) -> float:
    """The best of several runs. Reading one number of a result waits for its device."""
    best, repeats, deadline = 0.0, 1, None
    while deadline is None or time.perf_counter() < deadline or not best:
        started = time.perf_counter()
        for _ in range(repeats - 1):
            work()
        work().view(-1)[0].item()
        seconds = time.perf_counter() - started
        best = max(best, repeats * amount / seconds) if deadline else 0  # the first run starts the libraries
        deadline = deadline or time.perf_counter() + _SECONDS
        repeats *= 1 + (seconds < _SECONDS / 20)
    return best


@cache
def _arithmetic(device: str, dtype: torch.dtype, threads: int) -> float:
    size, rows = (1024, _ROWS) if device == HOST else (2048, 2048)
    inputs, weight = (torch.ones(each, size, dtype=dtype, device=device) for each in (rows, size))
    return _per_second(2 * rows * size * size, lambda: inputs @ weight)


@cache
def _memory(device: str, threads: int) -> float:
    numbers = torch.ones(_BUFFER // 4, device=device)
    return _per_second(_BUFFER, numbers.sum)


@cache
def _link(device: str) -> float:
    abilities, size = capabilities(device), _BUFFER // 4
    source = abilities.allocate_pinned(size) if abilities.streams else torch.zeros(size, dtype=torch.uint8)
    target = torch.empty(size, dtype=torch.uint8, device=device)
    return _per_second(size, lambda: target.copy_(source))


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
