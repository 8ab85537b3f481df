"""Streams and events that keep an order, and counts of what makes a GPU slow.

Work really runs at once. Each stream has a vector clock that says which work is certain to have finished before its
next operation, and a use of memory that is not ordered after the last conflicting one raises MissingWait.
"""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tests.support.simulated.clock import CLOCK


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
    attention_calls: int = 0
    launches: int = 0
    """Operations and copies that were queued, outside graphs."""
    captures: int = 0
    replays: int = 0


counts = Counts()
locked_bytes = 0
"""Of the host memory that is page-locked in place."""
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
        self.capture, self.free_at = None, 0

    def wait_event(self, event):
        _merge(self.clock, event.clock)
        self.free_at = max(self.free_at, event.free_at)

    wait_stream = wait_event

    def synchronize(self):
        if self.capture is not None:
            self.capture.invalidate()
        counts.synchronisations += 1
        CLOCK.wait_until(self.free_at)
        _host_waits_for(self.clock)

    def launch(self, reads, writes, seconds=0, *, computes=True):
        """Queue an operation on these `History` objects."""
        counts.launches += 1
        CLOCK.queue(self, seconds, computes=computes)
        self.clock[self] = tick = self.clock[self] + 1
        for history in reads:
            if history.writer is not self:
                self._require(history.writer, history.written_at, "read before its last write")
            if history.owner not in (None, self):
                raise MissingWait(f"A buffer on sim:{self.index} may be reused by the stream that it was made on.")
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

    __slots__ = ("owner", "readers", "writer", "written_at")

    def __init__(self, stream):
        self.writer, self.written_at, self.readers = stream, stream.clock[stream], {}
        self.owner = None if stream in DEFAULTS or stream.capture else stream
        """Another stream may read what a side stream allocated only once the allocator has been told."""


def record_stream(tensor, _stream):
    tensor.untyped_storage().history.owner = None


class Event:
    def __init__(self):
        self.clock, self.free_at = {}, 0

    def record(self, stream):
        self.clock, self.free_at = dict(stream.clock), stream.free_at

    def synchronize(self):
        counts.event_waits += 1
        CLOCK.wait_until(self.free_at)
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


# The host's reads and writes cannot be watched. So each unfinished copy to a device remembers the pinned bytes that it
# is reading, and each unfinished copy to the host leaves NaNs in its target until the host has waited for it.

_in_flight, _arriving = [], []
_lock = threading.RLock()  # threads that write files wait for events too


class _Copy(NamedTuple):
    stream: Stream
    tick: int
    host: torch.Tensor
    values: torch.Tensor

    def overlaps(self, raw):
        return self.host.data_ptr() < raw.data_ptr() + len(raw) and raw.data_ptr() < self.host.data_ptr() + len(
            self.host
        )


def allocate_pinned(size):
    buffer = torch.zeros(size, dtype=torch.uint8)
    buffer.untyped_storage().page_locked = "staging"
    return buffer


@contextmanager
def page_locked(tensor):
    global locked_bytes
    tensor.untyped_storage().page_locked = "in place"
    locked_bytes += tensor.nbytes
    yield
    raw = _raw(tensor)
    if any(copy.overlaps(raw) for copy in (*_in_flight, *_arriving)):
        raise MissingWait("Host memory was unlocked while a copy may still be using it.")
    tensor.untyped_storage().page_locked = None
    locked_bytes -= tensor.nbytes


def is_page_locked(tensor):
    return getattr(tensor.untyped_storage(), "page_locked", None)


def _raw(tensor):
    return tensor.detach().view(-1).view(torch.uint8)


def _take_after(copies, stream, raw, fault):
    """Takes out the unfinished copies that share bytes with `raw`. The stream must have waited for them."""
    found = [copy for copy in copies if copy.overlaps(raw)]
    copies[:] = [copy for copy in copies if not copy.overlaps(raw)]
    for copy in found:
        stream._require(copy.stream, copy.tick, fault)
    return found


def _deliver(copies):
    for copy in copies:
        copy.host.copy_(copy.values)


def copy_in_background(stream, source):
    """From pageable memory, the driver takes a copy of its own, and the host may wait for the stream to get to it."""
    if not (kind := is_page_locked(source)):
        CLOCK.wait_until(stream.free_at)
    else:
        with _lock:
            _check_in_flight()
            counts.staged_bytes += source.nbytes * (kind == "staging")
            raw = _raw(source)
            _deliver(_take_after(_arriving, stream, raw, "filled from host memory before that memory's last write"))
            _in_flight.append(_Copy(stream, stream.clock[stream], raw, raw.clone()))


def receive_in_background(stream, target, values):
    """Into page-locked memory."""
    with _lock:
        _check_in_flight()
        raw = _raw(target)
        _take_after(_in_flight, stream, raw, "copied to host memory before that memory's last use")
        _deliver(_take_after(_arriving, stream, raw, "copied to host memory before that memory's last write"))
        _arriving.append(_Copy(stream, stream.clock[stream], raw, _raw(target.copy_(values)).clone()))
        raw.fill_(255)


def _check_in_flight():
    if not all(torch.equal(copy.host, copy.values) for copy in _in_flight):
        _in_flight.clear()
        raise MissingWait("The host wrote to a pinned buffer that a copy may still be reading.")


def _host_waits_for(clock):
    with _lock:
        _check_in_flight()
        _merge(_finished, clock)
        _deliver(copy for copy in _arriving if _finished.get(copy.stream, 0) >= copy.tick)
        for copies in (_in_flight, _arriving):
            copies[:] = [copy for copy in copies if _finished.get(copy.stream, 0) < copy.tick]
