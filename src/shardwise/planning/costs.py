"""The memory that a limit of work needs, item by item."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch

from shardwise.kernels.linear import STACK_BYTES
from shardwise.layers.loss import chunk_tokens
from shardwise.machine.allocator import HUGE_PAGE
from shardwise.machine.devices import HOST
from shardwise.model.structure import Structure, Unit, Weight
from shardwise.planning.activations import Footprint
from shardwise.planning.plan import RunSettings
from shardwise.planning.workload import SINGLE, Generating, Scoring, Training, Workload
from shardwise.replay import cpu_graph
from shardwise.runtime.root import FastPaths
from shardwise.sizes import MIB
from shardwise.weights.sources import TILE_BYTES

FLOAT = 4
_CUDA_LIBRARIES = 1024 * MIB  # on the host
_LIBRARY_CODE = 40 * MIB  # pages of torch's libraries that the first real pass touches
_TRAINING_CODE = 36 * MIB
_HOLES = 0.3  # as a share of activations and logits
_BLAS_WORKSPACE = 128 * MIB  # CUDA's, with the allocator's partly used segments
_GRAPH = 64 * MIB
_PREFETCH_BUFFERS = 2 * TILE_BYTES  # on a GPU, and again in pinned memory
_DIVIDED_FROM = {"optimizer": 1, "gradients": 2, "weights": 3}  # the stage
_ENGINE_CODE = {"ddp": 8 * MIB, "fsdp": 8 * MIB, "deepspeed": 160 * MIB}
_MOMENTS = {"adamw": 2, "adafactor": 0, "sgd": 0}


@dataclass(frozen=True)
class ModelFacts:
    """The model, as far as planning needs to know it."""

    name: str
    structure: Structure
    fast: FastPaths
    dtype: torch.dtype
    has_kernels: bool
    threads: int = 1
    on_host: bool = True


@dataclass(frozen=True)
class Costs:
    facts: ModelFacts
    footprint: Footprint
    workload: Workload
    settings: RunSettings

    def matrices(self, unit: Unit, device: str, *, resident: bool = True) -> int:
        """The bytes of a unit that could be streamed, if they are stored on this device."""
        total = 0
        for weight in unit.weights if not self.settings.sharding.stage else ():
            widen = self.settings.widen and resident
            borrowed = weight.on_host and device == HOST and weight.held_dtype(widen) == weight.stored_dtype
            total += weight.held_bytes(widen) if weight.streamable and not borrowed else 0
        return total

    def divided(self, unit: Unit) -> Counter[str]:
        """One process's share of what the processes divide among them."""
        stage = self.settings.sharding.stage
        if not stage:
            return Counter()
        return Counter(
            {item: size // self._processes for item, size in self._state(unit).items() if stage >= _DIVIDED_FROM[item]}
        )

    def _state(self, unit: Unit) -> Counter[str]:
        sharding, state = self.settings.sharding, Counter[str]()
        for weight in unit.weights:
            if sharding.stage or not weight.streamable:
                state["weights"] += weight.count * weight.held_dtype(widen=sharding.engine == "deepspeed").itemsize
            if weight.trained and isinstance(self.workload, Training):
                size, moments = weight.count * FLOAT, _optimizer_bytes(weight, self.workload.optimizer)
                state["gradients"] += size
                # DDP's first gradients stand beside its buckets. DeepSpeed copies its share of weights and gradients.
                state["optimizer"] += {"ddp": max(moments, size), "deepspeed": moments + 2 * size}.get(
                    sharding.engine, moments
                )
        return state

    def of_unit(self, unit: Unit) -> Counter[str]:
        """What a unit keeps on the device where it computes, even if it is streamed, less what is divided."""
        return self._of_units[unit.name]

    @cached_property
    def _of_units(self) -> dict[str, Counter[str]]:
        return {unit.name: self._of_unit(unit) for unit in self._structure.units}

    def _of_unit(self, unit: Unit) -> Counter[str]:
        stage = self.settings.sharding.stage
        bill = Counter({item: size for item, size in self._state(unit).items() if stage < _DIVIDED_FROM[item]})
        bill["weights"] += unit.buffer_bytes
        if unit.stack is not None and isinstance(self.workload, Generating):
            bill["cache"] = self._cache(unit, self.workload) * len(unit.modules)
        elif unit.stack is not None and isinstance(self.workload, Training):
            kept = self._structure.width * FLOAT * self._tokens if self.settings.checkpointing else self._saved(unit)
            bill["activations"] = kept * len(unit.modules)
        if unit is self._head:
            bill["logits"] = self._logits() - self._overlap
        return bill

    def of_device(self, device: str) -> Counter[str]:
        """What a device that computes needs in passing, whichever blocks it has."""
        tiles = 2 * self._tile - self._spare_tile * (device == HOST)
        buffers = tiles + 2 * self._largest(tiled=False)
        buffers += self._kernel_buffers() if device == HOST else self._cuda_buffers() * device.startswith("cuda")
        bill = Counter(activations=self._passing(), buffers=buffers)
        if isinstance(self.workload, Training):
            bill["gradients"] = max(
                (self._passing_gradient(weight, device) for weight in self._structure.weights), default=0
            )
            bill["communication"] = self._communication()
        return bill

    def _cuda_buffers(self) -> int:
        """A 4-bit matrix is widened whole there, and a graph has a workspace and a step's tensors of its own."""
        packed = max((weight.count for weight in self._structure.weights if weight.packed_bytes), default=0)
        buffers = packed * self.facts.dtype.itemsize + packed // 4
        if isinstance(self.workload, Generating) and self.facts.fast.replay:
            rows = self.settings.limit.prompts * self.workload.rows
            buffers = 2 * buffers + _GRAPH + rows * self.footprint.passing + self._logits() + self._step_masks()
        return buffers + _BLAS_WORKSPACE + _PREFETCH_BUFFERS

    def _step_masks(self) -> int:
        assert isinstance(self.workload, Generating)
        width = self.workload.rows
        return self.settings.limit.prompts * width * self._keys * width * self._structure.heads * 3 * FLOAT

    def _kernel_buffers(self) -> int:
        """The threads' stacks, and the fixed buffers of recorded decoding steps."""
        work, structure = self.workload, self._structure
        recorded = 0
        if isinstance(work, Generating) and self.facts.fast.replay:
            ends = sum(
                sum(weight.shape) for unit in structure.blocks for weight in unit.weights if len(weight.shape) == 2
            )
            recorded = min(
                (2 * ends + structure.vocabulary) * FLOAT * self.settings.limit.prompts * work.rows,
                cpu_graph.MOST_BYTES,
            )
        return recorded + self.facts.threads * STACK_BYTES

    def _passing_gradient(self, weight: Weight, device: str) -> int:
        """What exists beside a weight's summed gradient while one more is added, or the optimizer updates it."""
        assert isinstance(self.workload, Training)
        size = weight.count * FLOAT * weight.trained
        if self.workload.optimizer == "adafactor":
            return 3 * size
        if (
            self.settings.sharding == SINGLE and device == HOST
        ):  # the head adds in place, and an embedding only some rows
            return (
                min(size, TILE_BYTES)
                if self._structure.vocabulary in weight.shape and self.facts.fast.head
                else 2 * size
            )
        return 2 * size if len(weight.names) > 1 or self.settings.sharding == SINGLE else size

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

    @property
    def _processes(self) -> int:
        return self.workload.processes if isinstance(self.workload, Training) else 1

    def of_host(self, runtime: int, devices: Collection[str]) -> Counter[str]:
        bill = Counter(runtime=runtime + _LIBRARY_CODE + _TRAINING_CODE * isinstance(self.workload, Training))
        bill["runtime"] += _ENGINE_CODE.get(self.settings.sharding.engine, 0)
        bill["buffers"] = 2 * HUGE_PAGE + max(weight.overhead for weight in self._structure.weights)
        if gpus := sum(device.startswith("cuda") for device in devices):
            bill["runtime"] += _CUDA_LIBRARIES
            bill["buffers"] += gpus * _PREFETCH_BUFFERS
        if HOST not in devices:
            bill["buffers"] += 2 * self._tile
        if isinstance(self.workload, Generating):
            # All rows' logits for two steps, and the copies that sorting and sampling make for one prompt.
            rows = (2 * self.settings.limit.prompts + 10) * self.workload.rows
            bill["logits"] = rows * self._structure.vocabulary * FLOAT
        return bill

    @property
    def _structure(self) -> Structure:
        return self.facts.structure

    @cached_property
    def _head(self) -> Unit:
        name = f"{self._structure.head}."
        units = self._structure.units
        return next((u for u in units if any(name.startswith(f"{module}.") for module in u.modules)), units[-1])

    @cached_property
    def _tokens(self) -> int:
        rows = self.settings.limit.prompts * self.workload.rows if isinstance(self.workload, Generating) else 0
        return max(self.settings.limit.tokens, rows)

    @cached_property
    def _keys(self) -> int:
        """The most that one token attends to."""
        work = self.workload
        return work.length + work.new_tokens if isinstance(work, Generating) else work.length

    @cached_property
    def _tile(self) -> int:
        return min(TILE_BYTES, self._largest(tiled=True))

    @cached_property
    def _spare_tile(self) -> int:
        """Of two tiles, one is the widened copy of the other, which a file in the arithmetic's dtype does not need."""
        return self._tile * all(
            weight.stored_dtype == self.facts.dtype and not weight.packed_bytes for weight in self._structure.weights
        )

    @cached_property
    def _overlap(self) -> int:
        """Without gradients, the logits take the room that the blocks' temporaries have left."""
        if not isinstance(self.workload, Scoring):
            return 0
        return max(min(self._logits(), self._passing() - 4 * self._tokens * self._structure.width * FLOAT), 0)

    def holes(self) -> int:
        """What the host's allocator holds beyond the bill, if it computes and freed pages are kept."""
        saved = sum(self.of_unit(unit)["activations"] for unit in self._structure.blocks)
        return self._overlap + self._spare_tile + int(_HOLES * (self._passing() + saved + self._logits()))

    def _largest(self, *, tiled: bool) -> int:
        weights = self._structure.weights
        return max((w.count * FLOAT for w in weights if w.tiled == tiled and len(w.shape) > 1), default=0)

    def _cache(self, unit: Unit, work: Generating) -> int:
        if self._structure.in_encoder(unit):
            return 0
        shared = self.facts.fast.attention
        slots = (1 if shared else work.rows) * (work.length + 1) + work.rows * work.new_tokens
        width = (
            self._structure.key_value_width
            if shared
            else max(self._structure.key_value_width, 2 * self._structure.width)
        )
        return self.settings.limit.prompts * slots * width * self.facts.dtype.itemsize

    def _passing(self) -> int:
        """One block's temporaries, and what the model holds around its blocks."""
        work, structure = self.workload, self._structure
        total = self._tokens * (self.footprint.passing + self._keys * 2)  # masks are not in the trace
        if isinstance(work, Generating):
            total += self._tokens * self._keys * FLOAT
            # Grouped heads are repeated for a prompt, and the plain cache copies a layer to grow it.
            rows = self.settings.limit.prompts * work.rows
            copies = self.settings.limit.prompts if self.facts.fast.attention else rows
            total += copies * self._keys * 2 * structure.width * FLOAT
            total += self._step_masks()
        if self.settings.checkpointing:
            total += max(map(self._saved, structure.blocks), default=0)
        return total

    def _saved(self, unit: Unit) -> int:
        # A trace in half precision misses the float32 copies that autocast keeps of norms and the residual.
        widened = 3 * self._structure.width * FLOAT * (self.facts.dtype != torch.float32)
        return self._tokens * (self.footprint.kept.get(unit.stack, 0) + widened)

    def _logits(self) -> int:
        row = self._structure.vocabulary * FLOAT
        if isinstance(self.workload, Generating):
            return 2 * self.settings.limit.prompts * self.workload.rows * row
        if not self.facts.fast.head:
            return (6 if isinstance(self.workload, Training) else 4) * self._tokens * row
        copies = 1 if self.facts.dtype == torch.float32 else 2
        chunk = chunk_tokens(self._structure.vocabulary, on_host=self.facts.on_host)
        return (copies * min(chunk, self._tokens) * row * 5) // 4


def _optimizer_bytes(weight: Weight, optimizer: str) -> int:
    if optimizer == "adafactor":  # one number for each row and each column
        return FLOAT * (math.prod(weight.shape[:-2]) * sum(weight.shape[-2:]) if weight.shape else 1)
    return _MOMENTS[optimizer] * weight.count * FLOAT
