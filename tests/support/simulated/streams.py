"""Streams and events that keep an order, and counts of what makes a GPU slow.

Work really runs at once. Each stream has a vector clock that says which work is certain to have finished before its
next operation, and a use of memory that is not ordered after the last conflicting one raises MissingWait.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import torch


class MissingWait(AssertionError):
    pass


@dataclass
class Counts:
    synchronisations: int = 0
    """Times that the host waited for all of a stream's work."""
    event_waits: int = 0
    staged_bytes: int = 0
    """Copied into a pinned buffer by the host, on their way to a device."""
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    captures: int = 0
    replays: int = 0


counts = Counts()
_finished = {}
"""For each stream, the last operation that the host knows to have finished."""


@contextmanager
def counting():
    counts.__init__()
    yield (result := Counts())
    vars(result).update(vars(counts))


def _merge(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Stream:
    def __init__(self, device):
        self.index, self.clock = torch.device(device).index, {self: 0}
        self.capture = None

    def wait_event(self, event):
        _merge(self.clock, event.clock)

    def wait_stream(self, other):
        _merge(self.clock, other.clock)

    def synchronize(self):
        if self.capture is not None:
            self.capture.invalidate()
        counts.synchronisations += 1
        _host_waits_for(self.clock)

    def launch(self, reads, writes):
        """Queue an operation on these `History` objects."""
        self.clock[self] = tick = self.clock[self] + 1
        for history in reads:
            if history.writer is not self:
                self._require(history.writer, history.written_at, "read before its last write")
            history.readers[self] = tick
        for history in writes:
            for stream, at in [(history.writer, history.written_at), *history.readers.items()]:
                self._require(stream, at, "overwritten before its last use")
            history.writer, history.written_at, history.readers = self, tick, {}

    def _require(self, stream, tick, fault):
        if max(self.clock.get(stream, 0), _finished.get(stream, 0)) < tick:
            raise MissingWait(f"A buffer on sim:{self.index} may be {fault}, on another stream, has finished.")


class History:
    """Of one storage. The allocator may hand out memory that the stream's earlier work still uses."""

    __slots__ = ("readers", "writer", "written_at")

    def __init__(self, stream):
        self.writer, self.written_at, self.readers = stream, stream.clock[stream], {}


class Event:
    def __init__(self):
        self.clock = {}

    def record(self, stream):
        self.clock = dict(stream.clock)

    def synchronize(self):
        counts.event_waits += 1
        _host_waits_for(self.clock)


DEFAULTS = [Stream(f"cpu:{index}") for index in range(4)]
current = list(DEFAULTS)
"""By device index."""


@contextmanager
def using(stream):
    before, current[stream.index] = current[stream.index], stream
    try:
        yield
    finally:
        current[stream.index] = before


# The host's writes cannot be watched, so each unfinished copy remembers the pinned bytes that it is reading.

_in_flight = []


def allocate_pinned(size):
    buffer = torch.zeros(size, dtype=torch.uint8)
    buffer.untyped_storage().page_locked = True
    return buffer


def copy_in_background(stream, source):
    """From pageable memory, the driver takes a copy of its own at once."""
    if getattr(source.untyped_storage(), "page_locked", False):
        _check_in_flight()
        counts.staged_bytes += source.nbytes
        raw = source.view(-1).view(torch.uint8)
        _in_flight.append((stream, stream.clock[stream], raw, raw.clone()))


def _check_in_flight():
    if not all(torch.equal(now, then) for _, _, now, then in _in_flight):
        _in_flight.clear()
        raise MissingWait("The host wrote to a pinned buffer that a copy may still be reading.")


def _host_waits_for(clock):
    _check_in_flight()
    _merge(_finished, clock)
    _in_flight[:] = [copy for copy in _in_flight if _finished.get(copy[0], 0) < copy[1]]
