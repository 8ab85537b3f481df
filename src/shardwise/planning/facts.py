"""What planning knows about a model, and the same for a LoRA or 4-bit version of it that the user might try."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from shardwise.formats.bitsandbytes.source import QUANTISING_BYTES, Scheme
from shardwise.kernels import int8_cache
from shardwise.machine.allocator import host_zeros
from shardwise.machine.rates import PackedSample
from shardwise.model.quantise import quantised_part
from shardwise.model.structure import Structure, Unit, Weight
from shardwise.runtime.cache.layers import BlockCache
from shardwise.runtime.layers.slot_pool import RESERVED
from shardwise.runtime.limits import CacheShape
from shardwise.runtime.root import FastPaths
from shardwise.weights.sources import TensorSource

_TILES = 4  # With fewer, Python's share of a product would be timed too.


@dataclass(frozen=True)
class ModelFacts:
    name: str
    structure: Structure
    fast: FastPaths
    dtype: torch.dtype
    has_kernels: bool
    threads: int = 1
    on_host: bool = True
    """Whether the arithmetic is done on the CPU."""
    caches: Mapping[str, BlockCache] = field(default_factory=dict)
    """What each of the decoder's blocks caches, by the name of its module."""
    scan_chunk: int = 1
    """Recurrent blocks pad each row to a multiple of this many tokens."""
    stored_quantised: bool = False
    """Whether no weight has to be quantised as it is read."""
    processes: int = 1
    """How many processes each run a copy of the job."""
    has_packed_sample: bool = False
    """Whether the speed of its quantised format can be measured."""
    quantised_cache: bool = False
    spill_folder: Path | None = None
    """It is None if the command has no options for the KV cache, which then stays on its devices."""
    disk_room: float = 0
    """That folder can take this many bytes."""

    @property
    def pages_keys(self) -> bool:
        return self.fast.shared_cache and any(each.per_token for each in self.caches.values())

    def caches_of(self, unit: Unit) -> list[BlockCache]:
        return [self.caches[name] for name in unit.modules if name in self.caches]

    def token_bytes(self, cache: BlockCache) -> int:
        return math.ceil(cache.per_token * (int8_cache.BYTES if self.quantised_cache else self.dtype.itemsize))

    def paged_bytes(self, cache: BlockCache, shape: CacheShape) -> int:
        """Returns the size of a block's keys and values in a cache of this shape."""
        return (RESERVED + shape.slots_for(cache.window)) * self.token_bytes(cache)

    def with_lora(self, rank: int) -> "ModelFacts":
        def adapted(unit: Unit) -> list[Weight]:
            frozen = [replace(weight, trained=False) for weight in unit.weights]
            shapes = [(rank, sum(weight.shape)) for weight in frozen if unit.stack and len(weight.shape) == 2]
            dtype = torch.float32
            return frozen + [Weight(("block.lora_A",), shape, dtype, dtype, True, True, False, 0) for shape in shapes]

        return self._with_weights(adapted)

    def in_four_bits(self, *, experts: bool = True) -> "ModelFacts | None":
        """Returns None if the model is quantised already, or has no frozen matrix to quantise."""
        weights = self.structure.weights
        chosen = {weight for weight in weights if weight.quantisable and not weight.trained}
        if experts:
            chosen |= {weight for unit in self.structure.units for weight in unit.experts.weights}
        if not chosen or any(weight.packed_bytes for weight in weights):
            return None

        def packed(weight: Weight) -> Weight:
            size = math.prod(weight.shape[:-2]) * Scheme("nf4").nbytes(*weight.shape[-2:])
            return replace(weight, packed_bytes=size, on_host=False, overhead=QUANTISING_BYTES)

        return self._with_weights(lambda unit: [packed(each) if each in chosen else each for each in unit.weights])

    def draft_bytes(self, unit: Unit) -> int:
        """Returns the size of the 4-bit copy that a self draft keeps of this unit, if it is streamed."""
        return sum(Scheme("nf4").nbytes(*weight.shape) for weight in unit.drafted)

    def _with_weights(self, weights_of: Callable[[Unit], list[Weight]]) -> "ModelFacts":
        units = tuple(replace(unit, weights=tuple(weights_of(unit))) for unit in self.structure.units)
        return replace(self, structure=replace(self.structure, units=units))


def packed_sample(sources: Iterable[TensorSource]) -> PackedSample | None:
    """Returns zeros in most of these weights' format, to measure its speed on. Nothing is read or paged in."""
    packed, sizes = [part for source in sources if (part := quantised_part(source)) and part.is_operand], Counter[str]()
    for source in packed:
        sizes[source.name] += source.nbytes
    if not packed:
        return None
    source = max(packed, key=lambda each: (sizes[each.name], each.shape[1]))
    rows = min(_TILES * source.tile_rows, source.length)
    parts = {
        name: host_zeros((part.span(0, rows)[1], *part.source.shape[1:]), part.dtype)
        for name, part in source.parts.items()
    }
    return PackedSample(source.name, (rows, source.shape[1]), source.matrix(parts, rows))
