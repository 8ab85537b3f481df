"""The memory of training: gradients, optimizer state, saved activations and the buffers between processes."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.model.structure import Unit, Weight
from shardwise.planning.costs import FLOAT, Costs
from shardwise.planning.plan import DDP, SINGLE
from shardwise.sizes import MIB
from shardwise.weights.sources import TILE_BYTES

_TRAINING_CODE = 36 * MIB
_TRAINER_CODE = {"ddp": 8 * MIB, "fsdp": 8 * MIB, "deepspeed": 160 * MIB}
_SHARDED_FROM_STAGE = {"optimizer": 1, "gradients": 2, "weights": 3}
MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": (), "adafactor": ()}
"""The parts of each optimizer's state that are as large as the weight."""


class Step(NamedTuple):
    """What the memory of a training step depends on."""

    tokens: int
    optimizer: str
    processes: int


@dataclass(frozen=True)
class TrainingCosts(Costs):
    work: Step

    def sharded(self, unit: Unit) -> Counter[str]:
        if not (stage := self.settings.sharding.stage):
            return Counter()
        state = self._whole_state(unit).items()
        return Counter({use: size // self.work.processes for use, size in state if stage >= _SHARDED_FROM_STAGE[use]})

    def of_device(self, device: str) -> Counter[str]:
        gradient = 0  # FSDP frees it before the flat copy is made, and it is no larger than that.
        if self.settings.sharding.trainer != "fsdp":
            gradient = max((self._temporary_gradient(weight, device) for weight in self._structure.weights), default=0)
        return super().of_device(device) + Counter(gradients=gradient, communication=self._communication())

    def of_host(self, runtime: int, devices: Collection[str]) -> Counter[str]:
        code = _TRAINING_CODE + _TRAINER_CODE.get(self.settings.sharding.trainer, 0)
        return super().of_host(runtime + code, devices) + Counter(buffers=self._zero_staging(devices))

    def _zero_staging(self, devices: Collection[str]) -> int:
        """The host memory that ZeRO-3 takes, beyond the shards, to put its trained weights in flat buffers."""
        sharding = self.settings.sharding
        if (sharding.trainer, sharding.stage) != ("deepspeed", 3) or HOST in devices:
            return 0
        buffers = Counter[bool]()  # one for the matrices and one for the rest, as the optimizer groups them
        for weight in self._structure.weights:
            buffers[len(weight.shape) > 1] += FLOAT * math.ceil(weight.count / self.work.processes) * weight.trained
        # The shards are copied through the host at the start, before an offloaded optimizer needs its room.
        staging = 0 if "optimizer" in sharding.offloaded else buffers.total()
        if "weights" in sharding.offloaded and any(capabilities(device).streams for device in devices):
            # DeepSpeed always pins these buffers, and torch rounds a pinned block up to a power of two.
            staging += sum((1 << (size - 1).bit_length()) - size for size in buffers.values() if size)
        return staging

    def _logits(self) -> int:
        return self._loss_logits(whole_copies=6, slopes=True)

    def _unit_state(self, unit: Unit) -> Counter[str]:
        stage, state = self.settings.sharding.stage, self._whole_state(unit).items()
        uses = Counter({use: size for use, size in state if stage < _SHARDED_FROM_STAGE[use]})
        if unit.stack is not None and unit.name not in self.footprint.forward_only:
            kept = self._block_input() if self.settings.checkpointing else self._saved(unit)
            uses["activations"] = kept * len(unit.modules)
        return uses

    def _block_input(self) -> int:
        return self._structure.width * FLOAT * self._tokens

    def _whole_state(self, unit: Unit) -> Counter[str]:
        """Weights, gradients and optimizer state, before any of it is sharded."""
        sharding, state = self.settings.sharding, Counter[str]()
        for weight in unit.weights:
            if sharding.stage or not weight.streamable:
                state["weights"] += weight.count * weight.held_dtype(widen=sharding.trainer == "deepspeed").itemsize
            if weight.trained:
                size, moments = weight.count * FLOAT, optimizer_bytes(weight, self.work.optimizer)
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
        return super()._temporaries() + recomputed

    def _saved(self, unit: Unit) -> int:
        """What one block keeps for backward."""
        # A trace in half precision misses the float32 copies that autocast keeps of norms and the residual.
        widened = 2 * self._structure.width * FLOAT * (self.facts.dtype != torch.float32)
        return self._tokens * (self.footprint.kept.get(unit.stack, 0) + widened)

    def _temporary_gradient(self, weight: Weight, device: str) -> int:
        """Temporary bytes while a pass adds to this weight's gradient, or while the optimizer updates it."""
        size, single = weight.count * FLOAT * weight.trained, self.settings.sharding == SINGLE
        if self.work.optimizer == "adafactor":
            return 3 * size
        if single and capabilities(device).sparse_gradients:  # a head sums in place; an embedding's is sparse
            by_token = self._structure.vocabulary in weight.shape and self.facts.fast.head
            return min(size, TILE_BYTES) if by_token else 2 * size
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


def optimizer_bytes(weight: Weight, optimizer: str) -> int:
    if optimizer == "adafactor":  # one number for each row and each column
        return FLOAT * (math.prod(weight.shape[:-2]) * sum(weight.shape[-2:]) if weight.shape else 1)
    return len(MOMENTS[optimizer]) * weight.count * FLOAT
