"""How fast a machine multiplies, and reads its memory, its link and its disk."""

import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from timeit import timeit
from typing import Any, Literal, NamedTuple

import psutil
import torch
from torch import Tensor
from torch.nn import functional

from shardwise.machine.capabilities import capabilities
from shardwise.machine.cards import NETWORK, Card
from shardwise.machine.devices import HOST, model_of
from shardwise.machine.disks import nearest_existing
from shardwise.machine.host import free_host_memory, resident_memory
from shardwise.sizes import GIB, MIB

_SECONDS = 0.25  # for each measurement
_BUFFER = 32 * MIB  # which every plan has room for before its first pass
_ROWS = 256
# An H200 gave these shares of its published figures in a trial.
_OF_THROUGHPUT, _OF_BANDWIDTH, _OF_LINK = 0.71, 0.81, 0.72
_LARGEST_MEASURED: dict[tuple[str, int], int] = {}

Linear = Callable[[Tensor, Any], Tensor]
_Computing = Literal["arithmetic", "packed products", "unpacking", "launches"]
Kind = Literal[_Computing, "memory", "pages", "link", "exchange", "weight files", "working file"]
# Round figures for the host and for an accelerator. Arithmetic is in operations a second, and most are in bytes.
_TYPICAL: Mapping[Kind, tuple[float, float]] = {
    "arithmetic": (2e11, 5e13),
    "packed products": (2.5e11, 5e13),  # operations in a product of many rows with quantised weights
    "unpacking": (6e10, 5e11),  # quantised numbers that one row is multiplied by
    "memory": (2.5e10, 1e12),
    "launches": (6e5, 6e5),  # torch's operations on tiny tensors, which stand for all that Python does
    "pages": (4e9, 4e9),  # writing to host memory that the system must first supply
    "link": (1e10, 1e10),  # from the host to the device
    "exchange": (1e9, 2e10),  # from one process's device to another's
    "weight files": (5e9, 5e9),
    "working file": (2e9, 2e9),
}


class Resource(NamedTuple):
    kind: Kind
    device: str = HOST
    dtype: torch.dtype = torch.float32
    size: float = 0
    """For files, the host memory in which the job and the page cache could hold them together."""
    folder: Path | None = None
    """Where a working file is."""
    in_flight: float = 1
    """The work is done in this many micro-batches, which pass from one device to the next without waiting."""


@dataclass(frozen=True)
class PackedSample:
    """A quantised matrix that stands for a model's."""

    format: str
    shape: tuple[int, int]
    matrix: Any = field(compare=False)

    def __reduce__(self) -> tuple[object, ...]:
        """It is pickled as None, as a plan that is sent to another process should carry no tensor."""
        return type(None), ()


@dataclass(frozen=True)
class Rates:
    """The rates of typical hardware. They are the same everywhere, so they make the choices that affect results."""

    def of(self, resource: Resource) -> float:
        on_host, on_accelerator = _TYPICAL[resource.kind]
        return on_host if resource.device == HOST else on_accelerator

    def is_cached(self, size: float) -> bool:
        """Whether the host has this much room for a job and its files, so that no pass waits for the disk."""
        return False


TYPICAL = Rates()


@dataclass(frozen=True)
class CardRates(Rates):
    """The rates of another machine, from its cards' published figures."""

    cards: tuple[Card, ...]
    in_step: tuple[str, ...] = ()
    """Holds the devices of several processes. They keep in step, so the slowest sets the pace of all."""
    nodes: int = 1

    def of(self, resource: Resource) -> float:
        kind, device, dtype, *_ = resource
        if device == HOST:  # A server has faster memory than most hosts, and its files are not in the page cache.
            return {"memory": 1e11, "weight files": 1.4e9}.get(kind) or super().of(resource)
        cards = [self.cards[int(each.partition(":")[2])] for each in self.in_step or [device]]
        card = min(cards, key=lambda each: each.half_precision)
        is_fast = dtype == torch.float16 or (dtype == torch.bfloat16 and card.bfloat16)
        between = NETWORK / 8 if self.nodes > 1 else min(each.nvlink or each.link for each in cards)
        published = {
            "arithmetic": 1e12 * _OF_THROUGHPUT * (card.half_precision if is_fast else card.float32),
            "memory": 1e9 * _OF_BANDWIDTH * card.bandwidth,
            "link": 1e9 * _OF_LINK * card.link,
            "exchange": 1e9 * _OF_LINK * between,
        }
        return published.get(kind) or super().of(resource)


@dataclass(frozen=True)
class MeasuredRates(Rates):
    """This machine's rates. Each is measured when a process first asks for it."""

    budgets: Mapping[str, int]
    weight_bytes: int = 0
    descriptor: Callable[[], int | None] | None = None
    """Gives an open file of the weights, if they are in one."""
    linear: Linear = functional.linear
    processes: int = 1
    """How many processes will share the host that is measured alone."""
    packed: PackedSample | None = field(default=None, compare=False)
    missed_cache: bool = False
    """Whether the latest job's passes read from the disk, whatever memory is free."""

    def of(self, resource: Resource) -> float:
        kind, device, dtype, _, folder, _ = resource
        if device != HOST and min(self.budgets.get(device, 0), self.weight_bytes) < 8 * _BUFFER:
            return super().of(resource)  # Measuring would take more memory than this tiny job's plan has.
        if device != HOST and self.processes > 1:  # They keep in step, so the slowest card sets the pace.
            alone = replace(self, processes=1)
            return min(alone.of(resource._replace(device=each)) for each in self.budgets if each != HOST)
        # Equal cards must not differ by the noise of a measurement, so the first stands for all.
        device = next((each for each in self.budgets if model_of(each) == model_of(device)), device)
        threads, sharing = torch.get_num_threads(), self.processes if device == HOST else 1
        match kind:
            case "arithmetic":
                return _arithmetic(self.linear, device, dtype, threads) / sharing
            case "packed products" if self.packed:
                return 2 * _packed(self.linear, self.packed, _ROWS // 2, threads) / sharing
            case "unpacking" if self.packed:
                return _packed(self.linear, self.packed, 1, threads) / sharing
            case "memory":
                return _memory(device, self._buffer_bytes(device, threads), threads) / sharing
            case "launches" if device == HOST:
                return _calls()
            case "pages":
                return _fresh_pages(threads) / sharing
            case "link":
                return _link(device)
            case "weight files" if self.descriptor and (file := self.descriptor()) is not None:
                return _reading(file, os.fstat(file).st_ino) / sharing
            case "working file":
                return _writing(nearest_existing(folder or Path())) or super().of(resource)
        return super().of(resource)

    def is_cached(self, size: float) -> bool:
        return not self.missed_cache and size < free_host_memory() + resident_memory()

    def _buffer_bytes(self, device: str, threads: int) -> int:
        """A buffer that fits in the processor's cache would flatter it, so the largest that has had room is used."""
        budget = self.budgets.get(device, 0)
        room = min(budget - resident_memory() - _BUFFER if device == HOST else budget // 8, self.weight_bytes)
        size = next((size for size in (6 * _BUFFER, 4 * _BUFFER, 2 * _BUFFER) if size <= room), _BUFFER)
        _LARGEST_MEASURED[device, threads] = max(size, _LARGEST_MEASURED.get((device, threads), 0))
        return _LARGEST_MEASURED[device, threads]


def bytes_from_disk() -> int:
    """What this process has read so far that was not in the page cache, or 0 if the system does not say."""
    with suppress(AttributeError, OSError, ValueError, psutil.Error):
        return int(psutil.Process().io_counters().read_bytes)
    return 0


def _wait_for_cores() -> None:
    """A shared machine can lose a core for half a second, in which every parallel operation takes milliseconds."""
    numbers, deadline = torch.zeros(1 << 18), time.perf_counter() + 4 * _SECONDS
    while timeit(numbers.sum, number=8) > 0.004 and time.perf_counter() < deadline:
        pass


def _per_second(amount: int, work: Callable[[], Tensor], duration: float = _SECONDS) -> float:
    """The median of several runs. Reading one number of a result waits for its device."""
    work().view(-1)[0].item()  # the first run starts the libraries
    _wait_for_cores()
    rates, repeats, deadline = list[float](), 1, time.perf_counter() + duration
    while (started := time.perf_counter()) < deadline or not rates:
        for _ in range(repeats - 1):
            work()
        work().view(-1)[0].item()
        seconds = time.perf_counter() - started
        rates += [repeats * amount / seconds] * repeats
        if seconds < duration / 20:
            repeats *= 2
    return statistics.median(rates)


@cache
def _arithmetic(linear: Linear, device: str, dtype: torch.dtype, threads: int) -> float:
    # On the host the result is small, or its page faults would be timed too.
    rows, depth, outputs = (_ROWS, 6144, 512) if device == HOST else (2048, 2048, 2048)
    inputs, weight = (torch.ones(each, depth, dtype=dtype, device=device) for each in (rows, outputs))
    return _per_second(2 * rows * depth * outputs, lambda: linear(inputs, weight))


@cache
def _packed(linear: Linear, sample: PackedSample, rows: int, threads: int) -> float:
    inputs = torch.ones(rows, sample.shape[1])
    return _per_second(inputs.numel() * sample.shape[0], lambda: linear(inputs, sample.matrix), _SECONDS / 2)


@cache
def _memory(device: str, size: int, threads: int) -> float:
    return _per_second(size, torch.ones(size // 4, device=device).sum)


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


@cache
def _reading(descriptor: int, inode: int) -> float:
    """Streams part of the file from outside the page cache: a thread reads ahead, and torch reads mapped tiles.

    That can be half as fast as one long read, as the reader shares the cores and the file with the arithmetic.
    """
    tile, size, done = _BUFFER // 4, os.fstat(descriptor).st_size, 0
    starts = range(size // 2 // tile * tile if size > 2 * GIB else 0, size, tile)[: GIB // tile]
    with suppress(OSError, AttributeError), Path(os.devnull).open("wb") as sink, ThreadPoolExecutor(1) as reader:
        os.posix_fadvise(descriptor, starts[0], GIB, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        for start in starts[::8]:
            reader.submit(os.sendfile, sink.fileno(), descriptor, start, 8 * tile)
        for start in takewhile(lambda _: time.perf_counter() < started + 3 * _SECONDS, starts):
            window = mmap.mmap(descriptor, min(tile, size - start), access=mmap.ACCESS_COPY, offset=start)
            torch.frombuffer(window, dtype=torch.uint8).max()
            done += len(window)
        rate = done / (time.perf_counter() - started)
        reader.shutdown(cancel_futures=True)
        return rate
    return 5e8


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
