"""Training with state outside the device that computes: its buffers, its traffic and the disk that it needs."""

import math
import mmap
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from shardwise.machine.devices import HOST
from shardwise.model.structure import Structure, Unit, Weight
from shardwise.planning.costs import FLOAT
from shardwise.planning.plan import DISK, DiskUse, Places, Plan, Tiers, Traffic
from shardwise.planning.workloads.training_costs import MOMENTS, TrainingCosts, optimizer_bytes
from shardwise.runtime.layers.loss import chunk_tokens
from shardwise.weights import sources

STAGING_BUFFERS = 3
"""One is read into, one computed on and one written out."""


def staging_bytes(structure: Structure) -> int:
    """The size of one staging buffer. It holds a tile, which has at least one row, and in an update four numbers."""
    matrices = [weight for weight in structure.weights if len(weight.shape) > 1]
    tile = min(sources.TILE_BYTES // FLOAT, max(weight.count for weight in matrices))
    return FLOAT * max(tile, 4, *(weight.shape[-1] for weight in matrices))


def on_whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


@dataclass(frozen=True)
class OffloadingCosts(TrainingCosts):
    """For settings with `offloading`, `inputs_on`, or both."""

    def of_stores(self, places: Places) -> dict[str, Counter[str]]:
        uses = defaultdict[str, Counter[str]](Counter)
        for name, sizes in self._stored.items():
            for use, tier in places[name].tiers._asdict().items():
                if sizes[use] and tier != DISK:
                    uses[tier][use] += sizes[use]
        return uses

    def with_stores(self, places: Places, room: Mapping[str, int]) -> Places:
        """Each store goes to its unit's device if there is room, and else to the host, and else to the disk."""
        room, units = dict(room), [unit for unit in self._structure.units if self._stored[unit.name]["weights"]]
        tiers = {unit.name: dict[str, str]() for unit in units}
        for unit, use in sorted(product(units, Tiers._fields), key=self._rank):
            size = self._stored[unit.name][use]
            tier = next((each for each in (places[unit.name].computes, HOST) if size <= room[each]), DISK)
            tiers[unit.name][use] = tier if size else tiers[unit.name]["gradients"]
            room[tier] = room.get(tier, 0) - size
        placed = dict(places)
        for unit in units:
            place, trained = places[unit.name], Tiers(**tiers[unit.name])
            stored = place.stored if any(weight.streamable for weight in unit.weights) else trained.weights
            placed[unit.name] = replace(place, stored=stored, trained=trained)
        return placed

    def _rank(self, claim: tuple[Unit, str]) -> tuple[bool, ...]:
        """What moves most often is kept first. The head moves for each chunk of logits, and moments once a step."""
        unit, use = claim
        head = unit is self._head  # its gradient is read and written, and its weight only read
        return use == "optimizer", not head, unit.lookup_only, (use == "gradients") != head

    def of_streaming(self) -> Counter[str]:
        """With `offloading` every product goes tile by tile, so `of_device` has this."""
        return Counter() if self.settings.offloading else super().of_streaming()

    def of_device(self, device: str) -> Counter[str]:
        uses = super().of_device(device) + Counter(buffers=self._staging * (device != HOST))
        return uses + super().of_streaming() if self.settings.offloading else uses

    def of_host(self, runtime: int, devices: Collection[str]) -> Counter[str]:
        uses = Counter(buffers=self._staging * len(devices))
        uses["activations"] = self._inputs * (self.settings.inputs_on == HOST)
        if self.work.optimizer == "adafactor" and self.settings.offloading:
            # It updates whole matrices on the host: a weight, its gradient and three temporaries.
            matrices = [weight for weight in self._structure.weights if weight.offloadable]
            uses["optimizer"] = sum(optimizer_bytes(weight, "adafactor") for weight in matrices)
            uses["optimizer"] += 5 * FLOAT * max((weight.count for weight in matrices), default=0)
        return super().of_host(runtime, devices) + uses

    def amended(self, plan: Plan) -> Plan:
        traffic, disk = self._traffic(plan)
        places = dict(plan.places)
        for unit in (unit for unit in self._structure.units if self._stored[unit.name]["weights"]):
            places |= dict.fromkeys(unit.modules, replace(places[unit.name], trained=places[unit.name].tiers))
        return replace(plan, places=places, traffic=traffic, disk=disk)

    def _traffic(self, plan: Plan) -> tuple[Traffic, DiskUse]:
        in_pass, in_update, written, working = Counter[str](), 0, 0, 0
        chunks = math.ceil(self._tokens / chunk_tokens(self._structure.vocabulary, on_host=self.facts.on_host))
        for unit in self._structure.units:
            place, sizes = plan.places[unit.name], self._stored[unit.name]
            away = {use: tier for use, tier in place.tiers._asdict().items() if sizes[use] and tier != place.computes}
            additions = chunks if unit is self._head and self.facts.fast.head else 1  # to the gradient, in a pass
            for use, store in away.items():
                # The first read of a weight in each direction is counted with the pass itself.
                in_pass[store] += sizes[use] * {"weights": 2 * (additions - 1), "gradients": 2 * additions}.get(use, 0)
                if store == DISK:
                    in_update += sizes[use] * (1 if use == "gradients" else 2)
                    written += sizes[use] * (additions * self._passes if use == "gradients" else 1)
                    matrices = filter(self._is_stored, unit.weights)
                    working += self._copies(use) * sum(on_whole_pages(FLOAT * each.count) for each in matrices)
        if self.settings.inputs_on is not None:
            in_pass[self.settings.inputs_on] += 2 * self._inputs
        if self.settings.inputs_on == DISK:
            working += self._inputs
            written += self._inputs * self._passes
        return Traffic(in_pass[HOST], in_pass[DISK], in_update), DiskUse(working, written)

    @property
    def _passes(self) -> int:
        return math.ceil(self.work.tokens / self._tokens)

    @cached_property
    def _staging(self) -> int:
        return STAGING_BUFFERS * staging_bytes(self._structure)

    @cached_property
    def _inputs(self) -> int:
        """Of all blocks, for one pass."""
        blocks = sum(len(unit.modules) for unit in self._structure.blocks)
        return blocks * on_whole_pages(self._tokens * self._structure.width * FLOAT)

    @cached_property
    def _stored(self) -> dict[str, Counter[str]]:
        """The bytes of each unit's stores, by use."""
        sizes = {
            unit.name: sum(FLOAT * weight.count for weight in unit.weights if self._is_stored(weight))
            for unit in self._structure.units
        }
        return {name: Counter({use: size * self._copies(use) for use in Tiers._fields}) for name, size in sizes.items()}

    def _copies(self, use: str) -> int:
        return len(MOMENTS[self.work.optimizer]) if use == "optimizer" else 1

    def _is_stored(self, weight: Weight) -> bool:
        return self.settings.offloading and weight.offloadable

    def _whole_state(self, unit: Unit) -> Counter[str]:
        return super()._whole_state(replace(unit, weights=tuple(w for w in unit.weights if not self._is_stored(w))))

    def _block_input(self) -> int:
        return 0 if self.settings.inputs_on is not None else super()._block_input()

    def _temporaries(self) -> int:
        """A block's input comes back for its recomputation."""
        return super()._temporaries() + super()._block_input() * (self.settings.inputs_on is not None)

    def _temporary_gradient(self, weight: Weight, device: str) -> int:
        if not self._is_stored(weight):
            return super()._temporary_gradient(weight, device)
        size = FLOAT * weight.count
        return min(size, self._staging // STAGING_BUFFERS) if weight.tiled else 2 * size
