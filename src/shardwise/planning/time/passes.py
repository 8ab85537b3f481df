"""The time of one pass through a layout, by what takes it: arithmetic, memory, the link or the disk."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardwise.machine.devices import HOST
from shardwise.machine.rates import TYPICAL, Rates
from shardwise.model.structure import Unit, Weight
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import DISK, Plan
from shardwise.planning.time.overheads import ON_ACCELERATOR, ON_HOST, Overheads
from shardwise.planning.timing import streamed_bytes

ARITHMETIC, MEMORY, LINK = "arithmetic", "memory", "link"
Seconds = Mapping[str, float]
"""By what takes them."""


_FEW_ROWS = 64
_BYTES_FOR_AN_OPERATION, _CALLS_A_SECOND = 0.28, TYPICAL.calls()
_QUANTISED_A_SECOND = 2e8


def total(*parts: Seconds, times: float = 1) -> dict[str, float]:
    summed = defaultdict[str, float](float)
    for part in parts:
        for cause, seconds in part.items():
            summed[cause] += times * seconds
    return summed


def overlapped(parts: Seconds) -> dict[str, float]:
    """Work that goes on side by side takes less than its sum, and a little more than its longest part."""
    return total(parts, times=math.hypot(*parts.values()) / (sum(parts.values()) or 1))


@dataclass(frozen=True)
class Passes:
    facts: ModelFacts
    plan: Plan
    rates: Rates
    share: float = 1
    """Of the host's rates, that this process gets."""

    @property
    def overheads(self) -> Overheads:
        return ON_HOST if self.facts.on_host else ON_ACCELERATOR

    def throughput(self, device: str) -> float:
        return self.rates.arithmetic(device, self.facts.dtype) * (self.share if device == HOST else 1)

    def bandwidth(self, device: str) -> float:
        if device not in self._bandwidths:  # asking looks at the memory in use
            self._bandwidths[device] = self.rates.memory(device) * (self.share if device == HOST else 1)
        return self._bandwidths[device]

    @cached_property
    def _bandwidths(self) -> dict[str, float]:
        return {}

    def fresh(self, size: float) -> Seconds:
        """For temporaries of this size, if the host must supply their pages each time."""
        if not (size and self.facts.on_host and self.plan.frugal):
            return {}
        return {MEMORY: size / (self.rates.fresh_pages() * self.share)}

    def elementwise(self, size: float) -> Seconds:
        """On the host, it is partly in the processor's cache, whose speed follows that of its arithmetic."""
        if not self.facts.on_host:
            return {MEMORY: size / self.bandwidth(self.plan.first_device)}
        return {ARITHMETIC: size * self._operation(HOST)}

    def _operation(self, device: str) -> float:
        """The seconds of an operation outside a matrix product."""
        share = self.overheads.uncached
        return (1 - share) / self.throughput(device) + share * _BYTES_FOR_AN_OPERATION / self.bandwidth(device)

    @cached_property
    def python(self) -> float:
        """How many times as long Python takes here as in the overheads."""
        return _CALLS_A_SECOND / self.rates.calls() if self.facts.on_host else 1

    def blocks(
        self, tokens: float, keys: float, *, encoder: bool = False, step: bool = False, products: float = 1
    ) -> Seconds:
        """One stack's, where a token attends to so many `keys`. A decoding `step` reads them from the cache."""
        structure, device, costs = self.facts.structure, self.plan.first_device, self.overheads
        units = [unit for unit in structure.blocks if structure.in_encoder(unit) == encoder]
        count, matrices = (
            sum(len(unit.modules) for unit in units),
            [w for unit in units for w in unit.weights if len(w.shape) > 1],
        )
        numbers = tokens * sum(sum(weight.shape[-2:]) * (weight.active_experts or 1) for weight in matrices)
        attention = costs.attention * 4 * tokens * keys * structure.width * count / self.throughput(device)
        replayed = step and self.facts.fast.replay and (self.facts.on_host or self.plan.strategy == "resident")
        python = count * costs.replayed_block if replayed else count * costs.block + len(matrices) * costs.matrix
        python += costs.expert * sum(
            weight.shape[0] * _chosen(weight, tokens) for weight in matrices if weight.active_experts
        )
        python *= self.python
        cached = sum(cache.per_token for cache in self.facts.caches.values()) * self.facts.dtype.itemsize
        work = total(
            self._products(units, tokens, products),
            {ARITHMETIC: attention * products},
            {MEMORY: step * tokens * keys * cached / self.bandwidth(device)},
            self.elementwise(numbers * costs.activation),
            self.fresh(numbers * costs.fresh_activations * (not step)),
        )
        # An accelerator computes while the host queues its work, but a graph's small kernels take their own time.
        if self.facts.on_host or replayed or not (busy := sum(work.values())):
            return total(work, {MEMORY if step else ARITHMETIC: python})  # a step's small kernels wait for memory
        return total(work, {ARITHMETIC: max(python - busy, 0)})

    def head(self, rows: float, chunks: int = 1, products: float = 1) -> Seconds:
        units = [unit for unit in self.facts.structure.units if unit.stack is None and not unit.lookup_only]
        count, costs = rows * self.facts.structure.vocabulary, self.overheads
        logits = {ARITHMETIC: count * costs.logit * self._operation(self.plan.first_device)}
        multiplying = total(self._products(units, rows / chunks, products), times=chunks)
        return total(multiplying, logits, self.fresh(count * costs.fresh_logits))

    def _products(self, units: list[Unit], tokens: float, products: float) -> Seconds:
        parts, costs, widened, mapping = defaultdict[str, float](float), self.overheads, 0.0, 0.0
        for (place, size, count, packed, active, share), repeats in self._kinds(units).items():
            chosen = 1 - (1 - share) ** tokens
            many = tokens * share > _FEW_ROWS
            narrow = many and size < count * self.facts.dtype.itemsize
            multiplying = 2 * active * tokens * products * (1 if many else costs.few_rows)
            unpacking = chosen * count * costs.unpacking * bool(packed)
            copying = chosen * count * (costs.repacking * many + costs.widening * narrow)
            parts[ARITHMETIC] += repeats * (multiplying + unpacking) / self.throughput(place.computes)
            parts[ARITHMETIC] += repeats * copying * self._operation(place.computes)
            widened += repeats * count * narrow
            missed = 1 - place.kept
            parts[MEMORY] += repeats * chosen * size / self.bandwidth(place.computes)
            for cause, rate in self._stages(place):
                parts[cause] += repeats * chosen * missed * size / rate
            if place.stored == DISK and self.facts.on_host:
                mapping += repeats * (
                    costs.streamed_matrix * self.python + costs.mapping * chosen * missed * size / self._mapping
                )
            if packed == "on reading" and place.stored == DISK:
                parts[ARITHMETIC] += repeats * chosen * missed * count / _QUANTISED_A_SECOND
        return total(overlapped(parts), {MEMORY: mapping}, self.fresh(widened * costs.fresh_weights))

    def _kinds(self, units: list[Unit]) -> Counter[tuple["_Spot", int, int, str, int, float]]:
        kinds = Counter[tuple[_Spot, int, int, str, int, float]]()
        for unit in units:
            for weight in unit.weights:
                place = self.plan.places[unit.name].of(weight)
                spot = _Spot(place.stored, place.computes, place.kept / weight.shape[0] if place.kept else 0)
                size = weight.held_bytes(self.plan.settings.widen and not place.streamed)
                packed = (
                    ""
                    if not weight.packed_bytes
                    else "on reading"
                    if weight.overhead and not self.facts.stored_quantised
                    else "stored"
                )
                kinds[
                    spot, size, weight.count, packed, weight.active_count, weight.active_count / max(weight.count, 1)
                ] += len(unit.modules) if unit.stack else 1
        return kinds

    def _stages(self, place: "_Spot") -> list[tuple[str, float]]:
        stages = self._from_files[:] if place.stored == DISK else []
        if place.computes not in (HOST, place.stored):
            stages.append((LINK, self.rates.link(place.computes)))
        return stages

    @cached_property
    def _from_files(self) -> list[tuple[str, float]]:
        size = streamed_bytes(self.facts, self.plan.places, DISK)
        if self.rates.is_cold(size):
            return [(DISK, self.rates.storage(size) * self.share / self.overheads.disk)]
        return [] if self.facts.on_host else [(MEMORY, self.rates.storage(size) * self.share)]

    @cached_property
    def _mapping(self) -> float:
        return self.rates.mapping() * self.share


class _Spot(NamedTuple):
    stored: str
    computes: str
    kept: float
    """The share of its experts that the device keeps."""


def _chosen(weight: Weight, tokens: float) -> float:
    """The share of a stack of experts that some token chooses."""
    return float(1 - (1 - weight.active_count / weight.count) ** tokens)
