"""The memory of training: gradients, optimizer state, saved activations and the buffers between processes.

A plan may keep the trained matrices' state, or the blocks' inputs, in stores outside the device that computes.
"""

import math
import mmap
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse, product

import torch

from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.model.structure import Structure, Unit, Weight
from shardwise.planning.costs import FLOAT, Costs
from shardwise.planning.plan import DDP, DISK, SINGLE, DiskUse, Places, Plan, Tiers
from shardwise.runtime.layers.loss import chunk_tokens
from shardwise.sizes import MIB
from shardwise.weights import sources

_TRAINING_CODE = 36 * MIB
_TRAINER_CODE = {"ddp": 8 * MIB, "fsdp": 8 * MIB, "deepspeed": 160 * MIB}
_SHARDED_FROM_STAGE = {"optimizer": 1, "gradients": 2, "weights": 3}
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": (), "adafactor": ()}
"""The parts of each optimizer's state that are as large as the weight."""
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
class TrainingCosts(Costs):
    step_tokens: int
    optimizer: str
    waiting_states = 5

    def sharded(self, unit: Unit) -> Counter[str]:
        if not (stage := self.settings.sharding.stage):
            return Counter()
        state = self._whole_state(unit).items()
        return Counter({use: size // self.facts.processes for use, size in state if stage >= _SHARDED_FROM_STAGE[use]})

    def of_device(self, device: str) -> Counter[str]:
        gradient = 0  # FSDP frees it before the flat copy is made, and it is no larger than that.
        if self.settings.sharding.trainer != "fsdp":
            gradient = max((self._temporary_gradient(weight, device) for weight in self._structure.weights), default=0)
        if self.settings.limit.tile and not self.settings.sharding.stage:  # Autograd sums a block's over its tiles.
            gradient += max(self._whole_state(unit)["gradients"] for unit in self._structure.blocks)
        uses = Counter(gradients=gradient, communication=self._communication())
        uses["buffers"] = 0 if device == HOST else self._staging
        return super().of_device(device) + uses + (super().of_streaming() if self.settings.offloading else Counter())

    def of_streaming(self) -> Counter[str]:
        """With `offloading` every product goes tile by tile, so `of_device` has this."""
        return Counter() if self.settings.offloading else super().of_streaming()

    def of_host(self, runtime: int, devices: Collection[str]) -> Counter[str]:
        code = _TRAINING_CODE + _TRAINER_CODE.get(self.settings.sharding.trainer, 0)
        uses = Counter(buffers=self._zero_staging(devices) + self._staging * len(devices))
        uses["activations"] = self._inputs if self.settings.inputs_on == HOST else 0
        if self.optimizer == "adafactor" and self.settings.offloading:
            # It updates whole matrices on the host: a weight, its gradient and three temporaries.
            matrices = [weight for weight in self._structure.weights if weight.offloadable]
            uses["optimizer"] = sum(optimizer_bytes(weight, "adafactor") for weight in matrices)
            uses["optimizer"] += 5 * FLOAT * max((weight.count for weight in matrices), default=0)
        return super().of_host(runtime + code, devices) + uses

    def _zero_staging(self, devices: Collection[str]) -> int:
        """The host memory that ZeRO-3 takes, beyond the shards, to put its trained weights in flat buffers."""
        sharding = self.settings.sharding
        if (sharding.trainer, sharding.stage) != ("deepspeed", 3) or HOST in devices:
            return 0
        buffers = Counter[bool]()  # one for the matrices and one for the rest, as the optimizer groups them
        for weight in self._structure.weights:
            buffers[len(weight.shape) > 1] += FLOAT * math.ceil(weight.count / self.facts.processes) * weight.trained
        # The shards are copied through the host at the start, before an offloaded optimizer needs its room.
        staging = 0 if "optimizer" in sharding.offloaded else buffers.total()
        if "weights" in sharding.offloaded and any(capabilities(device).streams for device in devices):
            # DeepSpeed always pins these buffers, and torch rounds a pinned block up to a power of two.
            staging += sum((1 << (size - 1).bit_length()) - size for size in buffers.values() if size)
        return staging

    def _logits(self) -> int:
        return self._loss_logits(whole_copies=6, slopes=True)

    @property
    def _logits_overlap(self) -> int:
        """In tiles, the head has the room of attention's tensors, less a few hidden states."""
        spare = self._temporaries() - 6 * self._block_input() if self.settings.limit.tile else 0
        return max(min(self._logits(), spare), 0)

    def _unit_state(self, unit: Unit) -> Counter[str]:
        stage, state = self.settings.sharding.stage, self._whole_state(unit).items()
        uses = Counter({use: size for use, size in state if stage < _SHARDED_FROM_STAGE[use]})
        if unit.stack is not None and unit.name not in self.footprint.forward_only and not self.settings.inputs_on:
            kept = self._block_input() if self.settings.checkpointing else self._saved(unit)
            uses["activations"] = kept * len(unit.modules) * self.settings.limit.in_flight
        return uses

    def _block_input(self) -> int:
        return self._structure.width * FLOAT * self._tokens

    def _whole_state(self, unit: Unit) -> Counter[str]:
        """Weights, gradients and optimizer state, before any of it is sharded."""
        sharding, state = self.settings.sharding, Counter[str]()
        for weight in filterfalse(self._is_stored, unit.weights):
            if sharding.stage or not weight.streamable:
                state["weights"] += weight.count * weight.held_dtype(widen=sharding.trainer == "deepspeed").itemsize
            if weight.trained:
                size, moments = weight.count * FLOAT, optimizer_bytes(weight, self.optimizer)
                state["gradients"] += size
                if sharding == DDP:  # in the first step, before any moments exist, gradients are copied to buckets
                    moments = max(moments, size)
                state["optimizer"] += moments + self._zero_copies * size
        return state

    @property
    def _zero_copies(self) -> int:
        """How many float32 copies of its shard DeepSpeed keeps with the optimizer's state."""
        sharding = self.settings.sharding
        if sharding.trainer != "deepspeed":
            return 0
        # Master weights and their gradient. Offloading below stage 3 adds a buffer for sending the weights back
        # and one for summing gradients, which at stage 2 is billed as the gradients' shard.
        return 2 + ({1: 2, 2: 1, 3: 0}[sharding.stage] if "optimizer" in sharding.offloaded else 0)

    def _temporaries(self) -> int:
        recomputed = max(map(self._saved, self._structure.blocks), default=0) if self.settings.checkpointing else 0
        returning = self._block_input() if self.settings.inputs_on else 0  # from its store, for the recomputation
        return super()._temporaries() + recomputed + returning

    def _saved(self, unit: Unit) -> int:
        """What one block keeps for backward."""
        # A trace in half precision misses the float32 copies that autocast keeps of norms and the residual.
        widened = 2 * self._structure.width * FLOAT * (self.facts.dtype != torch.float32)
        return self._at_once * (self.footprint.kept.get(unit.stack, 0) + widened)

    def _temporary_gradient(self, weight: Weight, device: str) -> int:
        """Temporary bytes while a pass adds to this weight's gradient, or while the optimizer updates it."""
        size, single = weight.count * FLOAT * weight.trained, self.settings.sharding == SINGLE
        if self._is_stored(weight):
            return min(size, self._staging // STAGING_BUFFERS) if weight.tiled else 2 * size
        if self.optimizer == "adafactor":
            return 3 * size
        if single and capabilities(device).sparse_gradients:  # a head sums in place; an embedding's is sparse
            by_token = self._structure.vocabulary in weight.shape and self.facts.fast.head
            return min(size, sources.TILE_BYTES) if by_token else 2 * size
        return 2 * size if len(weight.names) > 1 or single else size

    def _communication(self) -> int:
        """Gathered weights, whole gradients, and the flat copies in which both travel."""
        sharding, units = self.settings.sharding, self._structure.units
        if not sharding.stage:
            return 0

        def size(unit: Unit, trained: bool) -> int:
            return sum(weight.count * FLOAT for weight in unit.weights if weight.trained or not trained)

        def peak(trained: bool) -> int:
            largest = max((size(unit, trained) for unit in units if unit.gathered_alone), default=0)
            return largest + sum(size(unit, trained) for unit in units if not unit.gathered_alone)

        gathered, whole_gradients = peak(trained=False) * (sharding.stage == 3), peak(trained=True)
        together = sum(size(unit, False) for unit in units if not unit.gathered_alone)
        travelling = max(together, *(size(unit, False) for unit in units))
        return sharding.buffer_bytes + gathered + whole_gradients + travelling

    # What is kept in stores.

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

    def amended(self, plan: Plan) -> Plan:
        """Adds the traffic to and from the stores, and the size of the working file."""
        if not self._staging:
            return plan
        places, passes = dict(plan.places), math.ceil(self.step_tokens / self._tokens)
        in_pass, in_update, written, working = Counter[str](), 0, 0, 0
        chunks = math.ceil(self._tokens / chunk_tokens(self._structure.vocabulary, on_host=self.facts.on_host))
        for unit in self._structure.units:
            place, sizes = plan.places[unit.name], self._stored[unit.name]
            if sizes["weights"]:
                places |= dict.fromkeys(unit.modules, replace(place, trained=place.tiers))
            away = {use: tier for use, tier in place.tiers._asdict().items() if sizes[use] and tier != place.computes}
            additions = chunks if unit is self._head and self.facts.fast.head else 1  # to the gradient, in a pass
            for use, store in away.items():
                # The first read of a weight in each direction is counted with the pass itself.
                in_pass[store] += sizes[use] * {"weights": 2 * (additions - 1), "gradients": 2 * additions}.get(use, 0)
                if store == DISK:
                    in_update += sizes[use] * (1 if use == "gradients" else 2)
                    written += sizes[use] * (additions * passes if use == "gradients" else 1)
                    matrices = filter(self._is_stored, unit.weights)
                    working += self._copies(use) * sum(on_whole_pages(FLOAT * each.count) for each in matrices)
        if self.settings.inputs_on is not None:
            in_pass[self.settings.inputs_on] += 2 * self._inputs
        if self.settings.inputs_on == DISK:
            working += self._inputs
            written += self._inputs * passes
        return replace(plan, places=places, moved=in_pass, disk=DiskUse(working, written, in_update))

    @cached_property
    def _staging(self) -> int:
        has_stores = self.settings.offloading or self.settings.inputs_on
        return STAGING_BUFFERS * staging_bytes(self._structure) if has_stores else 0

    @cached_property
    def _inputs(self) -> int:
        """Of all blocks, for one pass."""
        blocks = sum(len(unit.modules) for unit in self._structure.blocks)
        return blocks * on_whole_pages(self._block_input())

    @cached_property
    def _stored(self) -> dict[str, Counter[str]]:
        """The bytes of each unit's stores, by use."""
        sizes = {
            unit.name: sum(FLOAT * weight.count for weight in unit.weights if self._is_stored(weight))
            for unit in self._structure.units
        }
        return {name: Counter({use: size * self._copies(use) for use in Tiers._fields}) for name, size in sizes.items()}

    def _copies(self, use: str) -> int:
        return len(MOMENTS[self.optimizer]) if use == "optimizer" else 1

    def _is_stored(self, weight: Weight) -> bool:
        return self.settings.offloading and weight.offloadable


def optimizer_bytes(weight: Weight, optimizer: str) -> int:
    if optimizer == "adafactor":  # one number for each row and each column
        return FLOAT * (math.prod(weight.shape[:-2]) * sum(weight.shape[-2:]) if weight.shape else 1)
    return len(MOMENTS[optimizer]) * weight.count * FLOAT
