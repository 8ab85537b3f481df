"""The memory of one way to run a job. This is what all kinds of workload share, and each adds its own."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch

from shardwise.kernels.linear import STACK_BYTES
from shardwise.machine.allocator import HUGE_PAGE
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.model.structure import Structure, Unit
from shardwise.planning.activations import Footprint
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import Places, Plan, RunSettings
from shardwise.runtime.layers.loss import chunk_tokens
from shardwise.runtime.layers.packing import LONG_SPAN
from shardwise.runtime.limits import BatchLimit
from shardwise.sizes import MIB
from shardwise.weights.packed import DEVICE_TILE_NUMBERS

FLOAT = 4
_LIBRARY_CODE = 40 * MIB  # pages of torch's libraries that the first real pass touches
_HEAP_FRAGMENTATION = 0.3  # as a share of activations and logits
HEAP_MARGIN = 64 * MIB
"""malloc may keep freed pages only if this much is free beyond its own share and a second set of activations."""


@dataclass(frozen=True)
class Costs(ABC):
    """The methods that return a Counter give bytes by use: weights, activations, cache and so on."""

    facts: ModelFacts
    footprint: Footprint
    settings: RunSettings
    keys: int
    """The most keys that one token attends to."""
    waiting_states: ClassVar[int] = 0
    """Counts the hidden states that a pass in flight keeps. It is 0 if those passes are the parts of one."""

    def with_structure(self, structure: Structure) -> Self:
        return self if structure is self._structure else replace(self, facts=replace(self.facts, structure=structure))

    def with_limit(self, limit: BatchLimit) -> Self:
        return replace(self, settings=replace(self.settings, limit=limit))

    def matrices(self, unit: Unit, device: str, *, resident: bool = True) -> int:
        """The bytes of a unit that could be streamed, if they are stored on this device."""
        total = 0
        for weight in unit.weights if not self.settings.sharding.stage else ():
            widen = self.settings.widen and resident
            borrowed = weight.on_host and device == HOST and weight.held_dtype(widen) == weight.stored_dtype
            total += weight.held_bytes(widen) if weight.streamable and not borrowed else 0
        return total

    def draft(self, unit: Unit) -> int:
        """What a unit keeps on the device where it computes only if it is streamed."""
        return 0

    def sharded(self, unit: Unit) -> Counter[str]:
        """One process's share of what the processes divide among them."""
        return Counter()

    def of_device(self, device: str) -> Counter[str]:
        """The temporary memory of a device that computes, whichever blocks it has."""
        buffers = 2 * self._tile + 2 * self._largest_whole
        if device == HOST:
            buffers += self.facts.threads * STACK_BYTES - self._spare_tile
        buffers += capabilities(device).workspace_bytes + self._dequantised(device) + self._prefetched(device)
        return Counter(activations=self._temporaries() + self._in_flight(), buffers=buffers)

    def of_streaming(self) -> Counter[str]:
        """What an accelerator needs besides if it streams: a product with a matrix's tiles is summed in float32."""
        matrices = [weight for unit in self._structure.blocks for weight in unit.weights if weight.streamable]
        widest = max((max(each.shape) for each in matrices if each.matrix_count * FLOAT > self._tile), default=0)
        return Counter(activations=self._at_once * widest * (FLOAT + self.facts.dtype.itemsize))

    def of_host(self, runtime: int, devices: Collection[str]) -> Counter[str]:
        """What the host holds besides weights, when these devices compute."""
        libraries = max(capabilities(device).host_library_bytes for device in devices)
        buffers = 2 * HUGE_PAGE + max(weight.overhead for weight in self._structure.weights)
        buffers += sum(map(self._prefetched, devices)) + 2 * self._tile * (HOST not in devices)
        if HOST not in devices and (stacks := [each for each in self._structure.weights if each.active_experts]):
            # The host may have the experts' biases, and for a moment one more expert than its share.
            buffers += 2 * max(each.held_bytes(widen=False) // each.shape[0] for each in stacks)
            buffers += sum(each.shape[0] * max(each.shape[1:]) * self.facts.dtype.itemsize for each in stacks)
        return Counter(runtime=runtime + _LIBRARY_CODE + libraries, buffers=buffers)

    def fragmentation(self) -> int:
        """What malloc holds beyond all this, if the host computes and freed pages are kept for reuse."""
        saved = sum(self.of_units[unit.name]["activations"] for unit in self._structure.blocks)
        transient = self._temporaries() + saved + self._logits()
        return self._logits_overlap + self._spare_tile + int(_HEAP_FRAGMENTATION * transient)

    def of_stores(self, places: Places) -> dict[str, Counter[str]]:
        """By device, the trained matrices, gradients and optimizer state that offloading keeps there."""
        return {}

    def with_stores(self, places: Places, room: Mapping[str, int]) -> Places:
        """Gives those the room that is left on each device."""
        return places

    def amended(self, plan: Plan) -> Plan:
        """With whatever else depends on the plan's places."""
        return plan

    # What a kind of workload overrides.

    @abstractmethod
    def _logits(self) -> int: ...

    @property
    def _logits_overlap(self) -> int:
        """The bytes of the logits that reuse the memory of the blocks' temporaries."""
        return 0

    @property
    def _tokens(self) -> int:
        """In one pass."""
        return self.settings.limit.tokens

    @property
    def _at_once(self) -> int:
        """Counts the tokens that go through a block together."""
        return min(self.settings.limit.tile or self._tokens, self._tokens)

    def _unit_state(self, unit: Unit) -> Counter[str]:
        return Counter(
            weights=sum(w.count * w.held_dtype(widen=False).itemsize for w in unit.weights if not w.streamable)
        )

    def _in_flight(self) -> int:
        """Each other pass keeps hidden states outside its blocks, its masks, and perhaps a bias for each head."""
        structure, others = self._structure, self.settings.limit.in_flight - 1 if self.waiting_states else 0
        masks = self.keys * (2 + (2 * FLOAT * structure.heads if structure.is_encoder_decoder else 0))
        return others * self._tokens * (self.waiting_states * structure.width * FLOAT + masks)

    def _temporaries(self) -> int:
        """One block's, and what the model holds around its blocks."""
        limit = self.settings.limit
        in_blocks = self.facts.fast.packing and limit.cache is None and self.keys > 4 * LONG_SPAN
        of_each = 2 * (LONG_SPAN if in_blocks else self.keys)  # Masks are not in the trace.
        if limit.tile:  # `whole` has the masks of one sequence, but not those for a prefix that several share.
            of_each = self.footprint.whole + (of_each if self._tokens > self.keys else 0)
        return self._at_once * self.footprint.passing + self._tokens * of_each

    # What they share.

    @property
    def _structure(self) -> Structure:
        return self.facts.structure

    @cached_property
    def of_units(self) -> dict[str, Counter[str]]:
        """What each unit keeps on the device where it computes, even if it is streamed, less what is sharded."""
        uses = {unit.name: self._unit_state(unit) for unit in self._structure.units}
        for unit in self._structure.units:
            uses[unit.name]["weights"] += unit.buffer_bytes
        uses[self._head.name]["logits"] = self._logits() - self._logits_overlap
        return uses

    @property
    def _head(self) -> Unit:
        name, units = f"{self._structure.head}.", self._structure.units
        return next((u for u in units if any(name.startswith(f"{module}.") for module in u.modules)), units[-1])

    def _loss_logits(self, whole_copies: int, *, slopes: bool = False) -> int:
        """One chunk's, or without the chunked loss this many copies of the whole pass's. Gradients need `slopes`."""
        row = self._structure.vocabulary * FLOAT
        if not self.facts.fast.head:
            return whole_copies * self._tokens * row
        copies = 1 if self.facts.dtype == torch.float32 else 2
        copies += slopes and self.facts.fast.head_tail == "curve"
        chunk = chunk_tokens(self._structure.vocabulary, on_host=self.facts.on_host)
        return (copies * min(chunk, self._tokens) * row * 5) // 4

    def _dequantised(self, device: str) -> int:
        """Kernels dequantise a matrix whole, and torch a large tile. Another process's card may lack the kernels."""
        largest = max((weight.matrix_count for weight in self._structure.weights if weight.packed_bytes), default=0)
        by_torch = self.facts.processes > 1 or not capabilities(device).packed_products
        tile = 3 * FLOAT * min(largest, DEVICE_TILE_NUMBERS) - 2 * self._tile if by_torch else 0
        return 0 if device == HOST else max(largest * self.facts.dtype.itemsize + largest // 4, tile)

    def _prefetched(self, device: str) -> int:
        """The prefetcher's two buffers on the device. It has two more in pinned memory."""
        return 2 * self._tile * capabilities(device).streams

    @cached_property
    def _tile(self) -> int:
        return self._structure.tile_bytes

    @cached_property
    def _spare_tile(self) -> int:
        """Of two tiles, one is the widened copy of the other, which a file in the arithmetic's dtype does not need."""
        weights = self._structure.weights
        return self._tile * all(each.stored_dtype == self.facts.dtype and not each.packed_bytes for each in weights)

    @cached_property
    def _largest_whole(self) -> int:
        """Of the matrices that cannot be read in tiles."""
        weights = self._structure.weights
        return max((w.count * FLOAT for w in weights if not w.tiled and len(w.shape) > 1), default=0)
