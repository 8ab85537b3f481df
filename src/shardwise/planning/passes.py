"""The operations, bytes and launches of one pass through a layout. Each workload builds its demand from these."""

import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, product
from typing import Literal, NamedTuple

from shardwise.kernels.gpu.products import MOST_ROWS
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.machine.rates import TYPICAL, Rates, Resource
from shardwise.model.structure import Structure, Unit, Weight
from shardwise.planning.demand import Stage, seconds, total
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import DISK, Place, Places, Plan, as_placed
from shardwise.runtime.examples import LengthShares
from shardwise.runtime.layers.loss import chunk_tokens
from shardwise.runtime.limits import MOST_DRAFTED, CacheShape


class _Overheads(NamedTuple):
    """What a kind of device spends besides the products themselves."""

    activation: float
    """The bytes that elementwise work moves for each number that a matrix takes or gives."""
    repacking: float
    """How many times a product of many rows moves its weight, to put it in another order."""
    few_rows: float
    """How many times as long the operations take in a product of few rows."""
    unpacking: float
    """The operations that read one quantised number."""
    matrix_launches: int
    block_launches: int
    """Python's work around the products is counted for each matrix on the host, and for each block elsewhere."""
    replayed: float
    """The share of its launches that a recorded step still pays for."""


# These are fitted: the host's to `benchmarks.forecasts --calibration`, and an accelerator's to one trial on an H200.
_ON_HOST = _Overheads(27, 2, 1.25, 2.4, 150, 0, 0.025)
_ON_ACCELERATOR = _Overheads(8, 0, 1, 100, 0, 600, 0.17)
_EXPERT_LAUNCHES = 70  # for each matrix of a chosen expert that Python reads or multiplies
_DEQUANTISING_BYTES, _DEQUANTISING_LAUNCHES = 32, 40  # torch's, for each number and each matrix on an accelerator
_SKEW = 1.6  # Routers have favourites: with room for 30% of granite-3.1-1b's experts, a token misses 42% of its own.
_ROUTING_LAUNCHES = 200  # for each block of a mixture on the host, even if the step is replayed
_GRAPH_LAUNCHES, _TURN_LAUNCHES = 6, 50  # estimates, for starting a graph and for the host's wait and copies in a turn
_WORTH_MEASURING = 256 << 20  # For fewer streamed bytes than this, typical rates decide where they are multiplied.
_ON_DEMAND = 0.5  # Reading a step's few experts takes this much longer, as little arithmetic can go on meanwhile.
_LOGIT = 2.5  # A logit costs as much as this many activations.
_FRESH = 0.25  # If freed memory goes back to the system, this share of temporary bytes lands on new pages.
QUANTISING = 1000
"""The host's operations that quantise one number."""

_Part = Literal["encoder", "decoder", "head"]


def graphs_in_a_step(structure: Structure, places: Places, widen: bool, host_rows: int) -> int:
    """Counts a step's CUDA graphs: one a device, and one after each of the host's turns. An eager step has none."""
    device, *others = {place.computes for place in places.values()}
    abilities = capabilities(device)

    def turns(unit: Unit, weight: Weight, place: Place) -> float:
        """It is infinite if the host would take part in any other way."""
        if weight.active_experts:  # A module's two stacks share a turn.
            return math.inf if not weight.grouped else 0.5 if place.streamed or not abilities.packed_products else 0
        if len(weight.shape) > 1 and place.streamed:
            is_turn = unit.lookup_only or (weight.tiled and host_rows and place.stored == HOST)
            return len(weight.names) if is_turn and not weight.trained else math.inf
        if weight.packed_bytes:
            return 0 if weight.quantisable or abilities.packed_products else math.inf
        return math.inf if weight.held_dtype(widen) != weight.dtype or math.prod(weight.shape[1:-1]) > 1 else 0

    if not abilities.graphs or os.environ.get("SHARDWISE_CUDA_GRAPHS") == "off":
        return 0
    count = sum(turns(unit, each, places[unit.name].of(each)) for unit in structure.units for each in unit.weights)
    return 0 if count == math.inf else 1 + len(others) + int(count)


def overlaps(facts: ModelFacts, places: Places) -> bool:
    """Says whether passes can be in flight: none returns to a device, or has the host route tokens or read files."""
    structure = as_placed(facts.structure, places)
    inner = [unit for unit in structure.units if not unit.lookup_only and any(w.shape[1:] for w in unit.weights)]
    first = next(unit for unit in structure.units if not unit.loose)
    order = [first, *structure.blocks, *(unit for unit in inner if unit.stack is None)]
    devices = [device for device, _ in groupby(places[unit.name].computes for unit in order)]
    abilities, spots = capabilities(devices[0]), [(w, places[unit.name].of(w)) for unit in inner for w in unit.weights]
    routes = any(w.active_experts and (at.streamed or not (w.grouped and abilities.packed_products)) for w, at in spots)
    waits = routes or any(at.stored == DISK for _, at in spots) or not (abilities.streams and facts.fast.attention)
    return 1 < len(devices) == len({*devices}) and not waits


class _Group(NamedTuple):
    """Matrices that cost the same for each number."""

    place: Place
    absent: float
    """The share of them that the device's cache of experts has no room for."""
    active: float
    """The share that one token uses, which is 1 unless they are experts."""
    packed: bool
    narrow: bool
    """Whether they are held in fewer bytes than the arithmetic's dtype."""
    grouped: bool


@dataclass
class _Sums:
    numbers: int = 0
    bytes: int = 0
    ends: int = 0
    """The numbers that the matrices take and give for each token."""
    matrices: int = 0


@dataclass(frozen=True)
class Passes:
    facts: ModelFacts
    places: Places
    widen: bool
    release_freed: bool = False
    host_bytes: int = 0
    """What the job holds on the host or has spilled to disk. The page cache cannot use that room for weights."""
    backward: bool = False
    """Backward multiplies by dequantised tiles, where forward multiplies by packed ones."""
    host_rows: int = 0
    cache: CacheShape | None = None

    @classmethod
    def of(cls, facts: ModelFacts, plan: Plan) -> "Passes":
        held = plan.peak_bytes.get(HOST, 0) + (plan.disk.working_bytes if plan.spills else 0)
        widen, cache = plan.settings.widen, plan.settings.limit.cache
        return cls(facts, plan.places, widen, plan.release_freed, held, host_rows=plan.host_rows, cache=cache)

    @cached_property
    def device(self) -> str:
        return next(iter(self.places.values())).computes

    @cached_property
    def files(self) -> Resource:
        return Resource("weight files", size=self.host_bytes + self.streamed_bytes(DISK))

    def streamed_bytes(self, store: str | None = None) -> int:
        """What a pass of many tokens reads from this store, or from any but the device that computes."""
        groups = (each for part in self._groups.values() for each in part.items())
        return sum(sums.bytes for (place, *_), sums in groups if place.streamed and store in (None, place.stored))

    def best_host_rows(self, rates: Rates, trains: bool) -> int:
        """Finds the most rows that the host multiplies by the matrices it holds sooner than the link carries those."""
        if trains or self.facts.on_host or not self.facts.has_kernels:
            return 0
        rates = rates if self.streamed_bytes(HOST) > _WORTH_MEASURING else TYPICAL
        held = [each for part in self._groups.values() for each in part.items() if each[0].place.stored == HOST]

        def time(rows: int, host_rows: int) -> float:
            passes = replace(self, host_rows=host_rows)
            return seconds(rates, *(passes._products({group: sums}, rows / group.active, 1) for group, sums in held))

        return max((rows for rows in (1, 2, 4, 8, 16, 32) if time(rows, 2 * rows) < time(rows, 0)), default=0)

    def arithmetic(self, device: str | None = None) -> Resource:
        return Resource("arithmetic", device or self.device, self.facts.dtype)

    def blocks(
        self, tokens: float, keys: float, *, encoder: bool = False, step: bool = False, products: int = 1
    ) -> Stage:
        """One stack, in which a token attends to this many `keys`. A decoding `step` reads them from the cache."""
        name: _Part = "encoder" if encoder else "decoder"
        structure, part, count = self.facts.structure, self._groups[name], self._block_counts[name]
        stage = self._attention(products * 4 * tokens * keys * structure.width * count, tokens, keys, step)
        ends = tokens * sum(sums.ends for sums in part.values())
        overheads, launcher = self._overheads, HOST
        matrices = sum(sums.matrices for group, sums in part.items() if group.active == 1)
        launches: float = matrices * overheads.matrix_launches + count * overheads.block_launches
        if step and self.facts.fast.replay and (self.facts.on_host or self._graphs):
            stage[Resource("launches")] = self._graphs * _GRAPH_LAUNCHES
            launches, launcher = launches * overheads.replayed, self.device  # A graph's kernels take the device's time.
        if self.facts.on_host and any(group.active < 1 for group in part):
            launches += count * _ROUTING_LAUNCHES
        stage[Resource("launches", launcher)] = launches
        around = self._shared_out(total(stage, self._temporaries(ends * overheads.activation)), name)
        return total(around, self._products(part, tokens, products))

    def _attention(self, operations: float, tokens: float, keys: float, step: bool) -> dict[Resource, float]:
        """A step attends to spilled keys on the host. For a chunk of a prompt they come to the device."""
        stage, (whole, spilled, on_disk) = defaultdict[Resource, float](float), self._cached_bytes
        share, read = (spilled / max(whole, 1), tokens * keys) if step else (0, tokens + keys)
        for device, part in ((self.device, 1 - share), (HOST, share)):
            stage[self.arithmetic(device)] += part * operations
            stage[Resource("memory", device)] += part * read * whole if step else 0
        if spilled:
            stage[self.files] += read * on_disk
            stage[Resource("link", self.device)] += 0 if step or self.device == HOST else read * spilled
        return stage

    def head(self, rows: float, chunks: int = 1, products: int = 1) -> Stage:
        multiplying = total(self._products(self._groups["head"], rows / chunks, products), times=chunks)
        moved = rows * self.facts.structure.vocabulary * self._overheads.activation
        return total(multiplying, self._shared_out(self._temporaries(_LOGIT * moved), "head"))

    def step(self, rows: float, keys: float) -> Stage:
        """One step of decoding."""
        return total(self.blocks(rows, keys, step=True), self.head(rows))

    def sequences(self, tokens: float, length: float, shares: LengthShares, products: int = 1) -> Stage:
        """The blocks of a pass that scores or trains on sequences of this length."""
        if not self.facts.structure.is_encoder_decoder:
            return self.blocks(tokens, length / 2, products=products)
        inputs, outputs = shares
        encoding = self.blocks(tokens * inputs, length * inputs, encoder=True, products=products)
        return total(encoding, self.blocks(tokens * outputs, length * (inputs + outputs), products=products))

    def loss(self, rows: float, products: int = 1) -> Stage:
        chunk = chunk_tokens(self.facts.structure.vocabulary, on_host=self.facts.on_host)
        return self.head(rows, max(math.ceil(rows / chunk), 1), products=products)

    @property
    def _overheads(self) -> _Overheads:
        return _ON_HOST if self.facts.on_host else _ON_ACCELERATOR

    def _shared_out(self, stage: Stage, name: _Part) -> Stage:
        """Divides the first device's work among those that have this part's matrices, by their numbers."""
        counts, shared = Counter[str](), defaultdict[Resource, float](float)
        for group, sums in self._groups[name].items():
            counts[group.place.computes] += sums.numbers
        if counts.keys() <= {self.device}:
            return stage
        for (resource, amount), device in product(stage.items(), counts):
            own = resource._replace(device=device) if resource.device == self.device else resource
            shared[own] += amount * counts[device] / counts.total()
        return shared

    def _temporaries(self, size: float) -> Stage:
        fresh = _FRESH * size if self.release_freed and self.facts.on_host else 0
        return {Resource("memory", self.device): size, Resource("pages"): fresh}

    def _products(self, part: dict[_Group, _Sums], tokens: float, products: int) -> Stage:
        facts, overheads, stage = self.facts, self._overheads, defaultdict[Resource, float](float)
        widened = 0.0
        for (place, absent, active, packed, narrow, grouped), sums in part.items():
            chosen = 1 - (1 - active) ** tokens  # Few tokens read only the experts that they choose.
            missed = absent ** (1 + _SKEW * (1 - chosen))
            numbers, size, device = chosen * sums.numbers, chosen * sums.bytes, place.computes
            many_rows = tokens * active > MOST_DRAFTED + 1
            operations, wide = 2 * sums.numbers * active * tokens * products, numbers * facts.dtype.itemsize
            by_host = place.stored == HOST != device and tokens * active <= self.host_rows
            if by_host:
                turns = sums.matrices if active == 1 else sums.matrices * active / facts.structure.experts_per_token / 2
                stage[Resource("launches")] += turns * _TURN_LAUNCHES
                stage[Resource("memory")] += missed * size
                stage[Resource("packed products" if packed else "arithmetic")] += missed * operations
                numbers, size, operations, wide = ((1 - missed) * each for each in (numbers, size, operations, wide))
            stage[Resource("memory", device)] += size
            by_triton = capabilities(device).packed_products
            on_device = by_triton and grouped and (by_host or not place.streamed)
            if packed and facts.has_packed_sample and device == HOST and not self.backward:
                stage[Resource("unpacking")] += numbers  # This includes the first row's operations.
                stage[Resource("packed products")] += max(operations - 2 * numbers, 0)
            else:
                operations *= 1 if many_rows else overheads.few_rows
                stage[self.arithmetic(device)] += operations + (numbers * overheads.unpacking if packed else 0)
                stage[Resource("memory", device)] += wide * overheads.repacking if many_rows else 0
                in_place = tokens * active <= MOST_ROWS if by_triton else not many_rows
                if narrow and not (on_device or (in_place and (packed or (facts.on_host and facts.has_kernels)))):
                    widened += 2 * wide  # No kernel reads it as it is, so it is written out wide and read again.
                if packed and device != HOST and not by_triton and facts.stored_quantised:
                    widened += numbers * _DEQUANTISING_BYTES
                    stage[Resource("launches")] += chosen * sums.matrices * _DEQUANTISING_LAUNCHES
            if active < 1 and not on_device:
                is_fused = device == HOST and facts.has_kernels and products == 1
                by_python = (missed if place.streamed else 0) if is_fused else 1
                stage[Resource("launches")] += by_python * chosen * sums.matrices * _EXPERT_LAUNCHES
            if device not in (HOST, place.stored) and not by_host:
                stage[Resource("link", device)] += missed * size
            if place.stored == DISK:
                stage[self.files] += missed * size * (1 + _ON_DEMAND * (1 - chosen))
                if packed and not facts.stored_quantised:
                    stage[Resource("arithmetic")] += missed * numbers * QUANTISING
        return total(stage, self._temporaries(widened))

    @cached_property
    def _block_counts(self) -> Counter[_Part]:
        return Counter(self._part_of(unit) for unit in self.facts.structure.blocks for _ in unit.modules)

    @cached_property
    def _cached_bytes(self) -> tuple[int, int, int]:
        """The bytes of one token's keys and values: in all blocks, in those that spill, and in those on disk."""
        spilled = self.cache.spilled if self.cache else {}
        sizes = [(each.layer, self.facts.token_bytes(each)) for each in self.facts.caches.values()]
        on_disk = sum(size for layer, size in sizes if spilled.get(layer))
        return sum(size for _, size in sizes), sum(size for layer, size in sizes if layer in spilled), on_disk

    def _part_of(self, unit: Unit) -> _Part:
        if unit.stack is None:
            return "head"
        return "encoder" if self.facts.structure.in_encoder(unit) else "decoder"

    @cached_property
    def _graphs(self) -> int:
        count = graphs_in_a_step(self.facts.structure, self.places, self.widen, self.host_rows)
        return 0 if self.cache and self.cache.spilled else count

    @cached_property
    def _groups(self) -> dict[_Part, dict[_Group, _Sums]]:
        """The matrices that a pass reads. They are summed once, as a search times many passes in one layout."""
        structure, itemsize = as_placed(self.facts.structure, self.places), self.facts.dtype.itemsize
        parts = defaultdict[_Part, dict[_Group, _Sums]](lambda: defaultdict(_Sums))
        for unit in (unit for unit in structure.units if not unit.lookup_only):
            part = parts[self._part_of(unit)]
            repeats = len(unit.modules) if unit.stack else 1
            for weight in (weight for weight in unit.weights if len(weight.shape) > 1 and weight.count):
                place = self.places[unit.name].of(weight)
                size = weight.held_bytes(self.widen and not place.streamed)
                absent, active = 1 - place.kept, weight.active_count / weight.count
                narrow = size < weight.count * itemsize
                sums = part[_Group(place, absent, active, bool(weight.packed_bytes), narrow, weight.grouped)]
                sums.numbers += repeats * weight.count
                sums.bytes += repeats * size
                sums.ends += repeats * sum(weight.shape[-2:]) * (weight.active_experts or 1)
                sums.matrices += repeats * (weight.shape[0] if weight.active_experts else 1)
        return {name: parts[name] for name in ("encoder", "decoder", "head")}
