"""Gives the simulated streams a time, from the operations, copies and waits that really occur.

The host pays for each launch and goes on. An operation starts once it has been launched and its stream is free, and
lasts as long as its arithmetic or its bytes take, whichever is longer. The streams say who waits for whom, by CUDA's
rules. The depth of a stream's queue has no limit here, and links do not share a bus.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

from shardwise.machine.rates import Rates

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
"""Says which argument is the left matrix."""
_GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_put_", "_index_put_impl_", "scatter_add_", "index_add_", "index_fill_"}


class Speeds(NamedTuple):
    arithmetic: float = 1e14
    memory: float = 1e12
    link: float = 1e10


@dataclass
class Clock:
    speeds: list = field(default_factory=lambda: [Speeds()] * 4)
    launch: float = 1e-5
    """The host takes this long to queue one operation, copy or graph."""
    now: float = 0
    """This is the host's time."""
    end: float = 0
    """The last work that is queued ends then."""
    busy: Counter = field(default_factory=Counter)
    """Sums the seconds in which each device computed."""
    waits: Counter | None = None
    """If set, it sums the seconds that the host waited, by the line of shardwise that made it wait."""

    def queue(self, stream, seconds, *, computes=True):
        self.now += self.launch
        stream.free_at = max(stream.free_at, self.now) + seconds
        self.end = max(self.end, stream.free_at)
        self.busy[stream.index] += seconds * computes

    def wait_until(self, time):
        if self.waits is not None and time > self.now:
            ours = [frame for frame in traceback.extract_stack() if "/shardwise/" in frame.filename]
            where = f"{ours[-1].filename.rpartition('shardwise/')[2]}:{ours[-1].lineno}" if ours else "elsewhere"
            self.waits[where] += time - self.now
        self.now = max(self.now, time)

    def seconds(self, index, operations, size):
        return max(operations / self.speeds[index].arithmetic, size / self.speeds[index].memory)


CLOCK = Clock()


@dataclass
class Timed:
    seconds: float = 0
    busy: dict = field(default_factory=dict)
    """Gives the share of that time in which each device computed."""
    waits: Counter = field(default_factory=Counter)


@contextmanager
def timing(speeds, launch):
    """Times a block, from idle devices until all its work has ended. `speeds` has an entry for each device."""
    started = max(CLOCK.now, CLOCK.end)
    CLOCK.__init__(speeds, launch, started, started, Counter(), Counter())
    try:
        yield (found := Timed())
        found.seconds, found.waits = max(CLOCK.now, CLOCK.end) - started, CLOCK.waits
        found.busy = {f"sim:{index}": time / found.seconds for index, time in sorted(CLOCK.busy.items())}
    finally:
        CLOCK.__init__(now=CLOCK.now, end=CLOCK.end)


@contextmanager
def planned_for(speeds):
    """Has the planner take the devices to be this fast."""

    def of(rates, resource, real=Rates.of):
        if resource.device == "cpu" or resource.kind not in Speeds._fields:
            return real(rates, resource)
        return getattr(speeds[int(resource.device.partition(":")[2])], resource.kind)

    with mock.patch.object(Rates, "of", of):
        yield


def work_of(name, inputs, results):
    """Returns the operations and the bytes of one kernel, from its tensors."""
    if name in _GATHERS:
        return 0, 2 * sum(each.nbytes for each in results)
    if name in _SCATTERS:
        return 0, 2 * sum(each.nbytes for each in inputs[1:])
    size = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in (*inputs, *results))
    if name in _PRODUCTS:
        return 2 * results[0].numel() * inputs[_PRODUCTS[name]].shape[-1], size
    if name == "scaled_dot_product_attention":
        return 4 * inputs[0].numel() * inputs[1].shape[-2], size
    return 0, size
