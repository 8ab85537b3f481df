"""What a job asks of a machine, in operations, bytes and launches, and how long that takes at given rates."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardwise.machine.devices import HOST
from shardwise.machine.rates import Kind, Rates, Resource

Stage = Mapping[Resource, float]
"""The amount of each resource that one part of a job uses, such as a pass. Stages run one after another."""

# A byte that the page cache has room for costs this many bytes of the host's memory, and nothing of the disk.
_CACHED_BYTES = 4
_LANES: Mapping[Kind, str] = {
    "weight files": "the disk",
    "working file": "the disk",
    "link": "the link",
    "exchange": "the link",
    "unpacking": "arithmetic",  # It goes on while the next weights arrive from memory.
}
_CAUSES: Mapping[Kind, str] = {**_LANES, "memory": "memory", "pages": "memory"}


def total(*stages: Stage, times: float = 1) -> Stage:
    summed = defaultdict[Resource, float](float)
    for stage in stages:
        for resource, amount in stage.items():
            summed[resource] += times * amount
    return summed


def overlapped(stage: Stage, count: float) -> Stage:
    """Marks the accelerators' work as done in this many micro-batches that are in flight together."""
    return {each if each.device == HOST else each._replace(in_flight=count): amount for each, amount in stage.items()}


def seconds(rates: Rates, *stages: Stage) -> float:
    return sum(_by_cause(rates, stages).values())


def _by_cause(rates: Rates, stages: Iterable[Stage]) -> dict[str, float]:
    """Within a stage the host, the accelerators, the link and the disk work side by side.

    So a stage takes less than their sum, and a little more than the slowest of them. With micro-batches in flight the
    busiest accelerator sets the pace, and each of the others adds the time of one micro-batch.
    """
    causes = defaultdict[str, float](float)
    for stage in stages:
        lanes, busy, parts = defaultdict[str, float](float), defaultdict[str, float](float), []
        for resource, amount in stage.items():
            if amount and _LANES.get(resource.kind) == "the disk" and rates.is_cached(resource.size):
                resource, amount = Resource("memory"), amount * _CACHED_BYTES
            if amount:
                parts.append((resource, time := amount / rates.of(resource)))
                busy[resource.device] += time if resource.in_flight > 1 else 0
        busiest = max(busy, key=busy.__getitem__, default=None)
        parts = [(each, time if each.device == busiest else time / each.in_flight) for each, time in parts]
        for resource, time in parts:
            lanes[_LANES.get(resource.kind, HOST if resource.device == HOST else "accelerators")] += time
        for resource, time in parts:
            causes[_CAUSES.get(resource.kind, "arithmetic")] += time * math.hypot(*lanes.values()) / sum(lanes.values())
    return causes


@dataclass(frozen=True)
class Demand:
    """A whole job. It is the same on every machine."""

    once: tuple[Stage, ...] = ()
    tokens: float = 0
    """The tokens of all steps and processes. For generation, only the new ones count."""
    each_step: tuple[Stage, ...] = ()
    steps: int = 0
    may_stop_early: bool = False

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.once, *(total(stage, times=self.steps) for stage in self.each_step))

    def seconds(self, rates: Rates) -> float:
        return seconds(rates, *self.stages)

    def bound(self, rates: Rates) -> str:
        """What takes most of the time: arithmetic, memory, the link or the disk."""
        causes = _by_cause(rates, self.stages)
        return max(causes, key=causes.__getitem__, default="arithmetic")
