"""The time of one pass through a layout, by what takes it: arithmetic, memory, the link or the disk."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardwise.machine.devices import HOST
from shardwise.machine.rates import Rates
from shardwise.model.structure import Unit, Weight
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import DISK, Plan
from shardwise.planning.timing import streamed_bytes

ARITHMETIC, MEMORY, LINK = "arithmetic", "memory", "link"
Seconds = Mapping[str, float]
"""By what takes them."""


@dataclass(frozen=True)
class Overheads:
    """What a kind of device spends besides its products. docs/memory.md says how these were set."""

    block: float
    """Seconds of Python in each block."""
    replayed_block: float
    expert: float
    """The same for each matrix of a chosen expert."""
    activation: float
    """For each number that a matrix takes or gives: bytes moved, or on the host operations."""
    logit: float
    """The operations of a product that take as long as one logit does."""
    attention: float
    """How many times as long its operations take as those of a matrix product."""
    few_rows: float
    """The same for a product of few rows."""
    unpacking: float
    """Operations for each quantised number that is read."""
    fresh_pages: float = 1
    """How many times as long activations take when each one's pages are faulted in."""


ON_HOST = Overheads(5e-4, 3.3e-4, 1e-4, 800, 3300, 1.6, 0.8, 8, 1.85)
ON_ACCELERATOR = Overheads(1e-3, 1.7e-4, 6e-5, 8, 2500, 1.5, 1, 100)
_FEW_ROWS = 64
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
        return self.rates.memory(device) * (self.share if device == HOST else 1)

    def elementwise(self, size: float, *, fresh: bool = True) -> Seconds:
        """On the host, activations stay in the processor's cache, whose speed follows that of its arithmetic."""
        if not self.facts.on_host:
            return {MEMORY: size / self.bandwidth(self.plan.first_device)}
        slowdown = self.overheads.fresh_pages if fresh and self.plan.frugal else 1
        return {ARITHMETIC: size * slowdown / self.throughput(HOST)}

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
        python = count * (costs.replayed_block if replayed else costs.block)
        python += costs.expert * sum(
            weight.shape[0] * _chosen(weight, tokens) for weight in matrices if weight.active_experts
        )
        cached = sum(cache.per_token for cache in self.facts.caches.values()) * self.facts.dtype.itemsize
        work = total(
            self._products(units, tokens, products),
            {ARITHMETIC: attention * products},
            {MEMORY: step * tokens * keys * cached / self.bandwidth(device)},
            self.elementwise(numbers * costs.activation, fresh=not step),
        )
        # An accelerator computes while the host queues its work, but a graph's small kernels take their own time.
        if self.facts.on_host or replayed or not (busy := sum(work.values())):
            return total(work, {MEMORY if step else ARITHMETIC: python})  # a step's small kernels wait for memory
        return total(work, {ARITHMETIC: max(python - busy, 0)})

    def head(self, rows: float, chunks: int = 1, products: float = 1) -> Seconds:
        units = [unit for unit in self.facts.structure.units if unit.stack is None and not unit.lookup_only]
        logits = {
            ARITHMETIC: rows
            * self.facts.structure.vocabulary
            * self.overheads.logit
            / self.throughput(self.plan.first_device)
        }
        return total(total(self._products(units, rows / chunks, products), times=chunks), logits)

    def _products(self, units: list[Unit], tokens: float, products: float) -> Seconds:
        parts = defaultdict[str, float](float)
        slowdown = products * (self.overheads.few_rows if tokens <= _FEW_ROWS else 1)
        for (place, size, count, packed, active, share), repeats in self._kinds(units).items():
            chosen = 1 - (1 - share) ** tokens
            operations = 2 * active * tokens * slowdown + chosen * count * self.overheads.unpacking * bool(packed)
            parts[ARITHMETIC] += repeats * operations / self.throughput(place.computes)
            missed = 1 - place.kept
            for cause, rate in self._stages(place):
                parts[cause] += repeats * chosen * size / rate * (1 if cause == MEMORY else missed)
            if packed == "on reading" and place.stored == DISK:
                parts[ARITHMETIC] += repeats * chosen * missed * count / _QUANTISED_A_SECOND
        return overlapped(parts)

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
        stages = [(MEMORY, self.bandwidth(place.computes))]
        if place.stored == DISK:
            stages.append(
                (DISK if self.rates.is_cold(self._on_disk) else MEMORY, self.rates.storage(self._on_disk) * self.share)
            )
        if place.computes not in (HOST, place.stored):
            stages.append((LINK, self.rates.link(place.computes)))
        return stages

    @cached_property
    def _on_disk(self) -> int:
        return streamed_bytes(self.facts, self.plan.places, DISK)


class _Spot(NamedTuple):
    stored: str
    computes: str
    kept: float
    """The share of its experts that the device keeps."""


def _chosen(weight: Weight, tokens: float) -> float:
    """The share of a stack of experts that some token chooses."""
    return float(1 - (1 - weight.active_count / weight.count) ** tokens)
