"""Generation: its batches of prompts, key-value cache and recorded steps."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path

from shardwise.formats.bitsandbytes.source import QUANTISING_BYTES
from shardwise.kernels.gpu.products import MOST_ROWS
from shardwise.kernels.replay import cpu_graph
from shardwise.kernels.slot_lookup import TILE
from shardwise.kernels.step_attention import GATHERED_TILES
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.model.structure import Unit
from shardwise.planning.activations import Footprint
from shardwise.planning.costs import FLOAT, Costs
from shardwise.planning.demand import Demand, Stage, overlapped, total
from shardwise.planning.facts import ModelFacts
from shardwise.planning.passes import Passes
from shardwise.planning.plan import DiskUse, Places, Plan, RunSettings
from shardwise.planning.workloads.base import (
    MOST_TOKENS,
    Alternative,
    Workload,
    doublings,
    halvings,
    widening_choices,
)
from shardwise.runtime.cache.layers import BlockCache
from shardwise.runtime.examples import LengthShares
from shardwise.runtime.layers.attention.softmax import QUERY_BLOCK
from shardwise.runtime.layers.slot_pool import RESERVED
from shardwise.runtime.limits import MOST_LEAD, ROWS_PICKED_TOGETHER, CacheShape, DraftLimit
from shardwise.runtime.runner import BatchLimit
from shardwise.sizes import MIB, format_size

_FEWEST_TOKENS = 8
_MOST_ROWS = 256
_KEPT_PROMPTS = 4
_SEEN_AT_ONCE = 2048  # tokens of each prompt. A longer one attends to the cache in parts.
_WORTH_SPILLING = 32 * MIB  # of one prompt's keys and values
_RESIZING = 1.1  # Resizing holds one block's keys and values twice.
_TOKEN_BYTES = 48  # of an id or a log-probability in a Python list
_STATE_COPIES = 5  # the temporaries of a recurrent step, each as large as its state


@dataclass(frozen=True)
class Generating(Workload):
    new_tokens: int
    prompts: int = 1
    rows: int = 1
    """The beams or samples of each prompt."""
    batch_size: int | None = None
    _: KW_ONLY
    beams: bool = False
    """Whether the rows are beams, and not samples."""
    length_shares: LengthShares = (1, 0)
    draft: DraftLimit | None = None
    """The draft that all prompts share."""
    kept: CacheShape | None = None
    """The shape of the cache that an earlier call left."""
    lasting: bool = False
    """The plan will serve many calls, as a server's does, so the cache gets what memory is left."""
    likely_tokens: int | None = None
    """Plans are ranked for completions of this length, if `new_tokens` is only a generous limit."""
    waiting_bytes: int = 0
    """The size of a finished prompt's result, which waits for earlier ones because results are given in order."""
    schema_bytes: int = 0
    """Host memory that a JSON schema takes for each row and each drafted token."""

    def candidates(
        self, facts: ModelFacts, footprint: Footprint, spilled: Mapping[int, Path | None] = {}
    ) -> Iterator[Costs]:
        for widen, limit in product(widening_choices(facts), self._limits(facts)):
            assert limit.cache is not None
            shape = limit.cache._replace(quantised=facts.quantised_cache, spilled=spilled)
            if facts.fast.parts:
                shape = shape._replace(seen=min(shape.seen, max(limit.tokens, limit.prompts * _SEEN_AT_ONCE)))
            settings = RunSettings(replace(limit, cache=shape), widen=widen)
            yield _GeneratingCosts(facts, footprint, settings, min(shape.length, shape.seen), self)

    def preferences(self, facts: ModelFacts, footprint: Footprint, fixed: Places | None) -> Iterator[Iterable[Costs]]:
        """If the weights and the cache do not fit together, spilling the cache is weighed against streaming."""
        yield self.candidates(facts, footprint)
        size = sum(facts.paged_bytes(each, self.cache_shape(1, 1, None)) for each in facts.caches.values())
        if facts.spill_folder and facts.pages_keys and size >= _WORTH_SPILLING:
            spilled = {
                each.layer: facts.spill_folder for each in facts.caches.values() if each.per_token and each.layer >= 0
            }
            yield self.candidates(facts, footprint, spilled)

    def _limits(self, facts: ModelFacts) -> Iterator[BatchLimit]:
        fast = facts.fast
        for prompts in doublings(1, min(self.prompts, self.batch_size or max(_MOST_ROWS // self.rows, 1))):
            draft = self.draft and self.draft.shared_by(prompts)
            whole = self._read_together(prompts) if fast.trees else prompts * self.length
            fewest = self.length if fast.joining else whole
            if fast.prompt_chunks and not facts.structure.is_encoder_decoder:
                fewest = min(max(prompts * facts.scan_chunk, _FEWEST_TOKENS), whole)
            for tokens in doublings(fewest, max(min(whole, MOST_TOKENS), fewest)):
                yield BatchLimit(tokens, prompts, cache=self.cache_shape(prompts, tokens, draft), draft=draft)

    def _read_together(self, prompts: int) -> int:
        """Returns room for the longest prompt and others of twice the mean length. Any that do not fit will wait."""
        mean = self.length * self.fill
        together = min(self.prompts * mean, self.length + (prompts - 1) * min(2 * mean, self.length))
        return max(round(together), self.length)

    def cache_shape(self, prompts: int, tokens: int, draft: DraftLimit | None) -> CacheShape:
        """Returns the least cache for a batch. One prompt can reach its limit, and the others their likely length."""
        rows, trees = prompts * self.rows, prompts * draft.slots if draft else 0
        together, length = self._read_together(prompts), self.length + self.new_tokens + 1
        replies = self.rows * (self.new_tokens + (prompts - 1) * self.nominal.new_tokens)
        slots = together + replies + prompts + trees
        return CacheShape(slots, rows, length, added=max(tokens, rows, trees), seen=max(together, length, tokens))

    def lanes(self, limit: BatchLimit) -> int:
        """Returns the most rows that a prompt has in a step. Each node of a tree is one."""
        return limit.draft.nodes + 1 if limit.draft else self.rows

    def step_attention(self, facts: ModelFacts, limit: BatchLimit) -> int:
        """A step has scores and partial sums for each row's tiles. torch also copies some tiles out of the cache."""
        shape, prompts = limit.cache, limit.prompts
        assert shape is not None
        own = min(prompts * shape.length, shape.slots + min(prompts * self.length, shape.listed))
        tokens = self.lanes(limit) * (own + prompts * TILE)
        if facts.on_host and facts.has_kernels:
            return 4 * tokens * facts.structure.heads * FLOAT
        widest = max((cache.per_token for cache in facts.caches.values()), default=0) * (3 if shape.quantised else 1)
        return (8 * tokens * facts.structure.heads + min(tokens, GATHERED_TILES * TILE) * widest) * FLOAT

    def in_flight(self, limit: BatchLimit, stages: int) -> Iterator[BatchLimit]:
        """Only large passes are worth cutting up. A tree of drafts is checked whole."""
        is_large = 4 * limit.tokens >= min(self._read_together(limit.prompts), MOST_TOKENS)
        if is_large and limit.cache and not limit.cache.spilled:
            rows = 1 if limit.draft else limit.prompts * self.rows
            for parts, step_parts in product(doublings(2, 4 * stages), {1, min(2, rows), min(stages, rows)}):
                yield replace(limit, in_flight=parts, step_parts=step_parts)

    def demand(self, passes: Passes, plan: Plan) -> Demand:
        limit, encoder = plan.settings.limit, passes.facts.structure.is_encoder_decoder
        batches, length = math.ceil(self.prompts / limit.prompts), self.length * self.fill
        prompts = self.prompts / batches
        reads = math.ceil(prompts * length / limit.tokens)
        parts = math.ceil(prompts * length / reads / limit.tokens * limit.in_flight)
        parts = parts if passes.facts.fast.trees else min(parts, math.ceil(prompts / reads))
        part = passes.blocks(prompts * length / reads / parts, length if encoder else length / 2, encoder=encoder)
        chunk = overlapped(total(part, times=parts), parts)
        steps = self.new_tokens if encoder else self.new_tokens - 1
        stages = total(chunk, times=reads), passes.head(prompts), *self._decoding(passes, plan, prompts, steps)
        tokens = self.prompts * self.new_tokens * (1 if self.beams else self.rows) * passes.facts.processes
        return Demand(tuple(total(stage, times=batches) for stage in stages), tokens, may_stop_early=True)

    def _decoding(self, passes: Passes, plan: Plan, prompts: float, steps: int) -> tuple[Stage, ...]:
        """Gives each of a batch's prompts this many more tokens."""
        parts = plan.settings.limit.step_parts
        return (overlapped(total(self._step(passes, prompts * self.rows / parts), times=steps * parts), parts),)

    def _step(self, passes: Passes, rows: float) -> Stage:
        return passes.step(rows, self.length * self.fill + self.new_tokens / 2)

    @property
    def nominal(self) -> "Generating":
        return replace(self, new_tokens=min(self.new_tokens, self.likely_tokens or self.new_tokens))

    def tolerance(self, facts: ModelFacts) -> float:
        """Small chunks of a prompt add little to the whole time, but they delay the first token."""
        return 1.015

    def final(self, facts: ModelFacts, plan: Plan, variants: Iterable[Plan]) -> Plan:
        """The cache grows if there is room: for replies of full length, and for prefixes if the model is called again.

        On an accelerator the first call gets room for prefixes too, because a new cache needs a new graph.
        """
        limit = plan.settings.limit
        if (needed := limit.cache) is None or not facts.fast.shared_cache or plan.spills:
            return plan
        kept, one = self.kept or needed, self.length + self.rows * self.new_tokens
        wanted = max(needed.slots, self._read_together(limit.prompts) + needed.rows * self.new_tokens)
        snapshots = 2 if limit.prompts == 1 else 0
        if self.lasting:
            wanted, snapshots = 2 * limit.prompts * one, max(limit.prompts, 2 * _KEPT_PROMPTS)
        elif self.kept or not facts.on_host:
            wanted, snapshots = max(wanted, _KEPT_PROMPTS * one), 2 * _KEPT_PROMPTS
            wanted = kept.slots if kept.slots >= wanted else wanted * 3 // 2 if self.kept else wanted
        for share in (0.8**power for power in range(32)):
            slots = needed.slots + round((wanted - needed.slots) * share)
            larger = self._with_cache(facts, plan, needed._replace(slots=slots, snapshots=round(snapshots * share)))
            if larger.fits and (self.kept or self.lasting or larger.has_room_to_spare):
                return larger
        return plan

    def _with_cache(self, facts: ModelFacts, plan: Plan, shape: CacheShape) -> Plan:
        old, new = plan.settings.limit, replace(plan.settings.limit, cache=shape)
        assert old.cache is not None
        devices, memory = {place.computes for place in plan.places.values()}, dict(plan.memory_by_use)
        added = dict.fromkeys(devices, self.step_attention(facts, new) - self.step_attention(facts, old))
        for unit in facts.structure.units:
            for cache in facts.caches_of(unit):
                more = _paged_bytes(facts, cache, shape) - _paged_bytes(facts, cache, old.cache)
                added[plan.places[unit.name].computes] += math.ceil(more * _RESIZING)
        for device, size in added.items():
            memory[device] = {**memory[device], "cache": memory[device].get("cache", 0) + size}
        return replace(plan, memory_by_use=memory, settings=replace(plan.settings, limit=new))

    def smaller(self, facts: ModelFacts) -> Iterator[list[Alternative]]:
        flag = "--num-beams {0} --num-return-sequences 1" if self.beams else "--num-return-sequences {0}"
        yield [Alternative(flag.format(rows), facts, replace(self, rows=rows)) for rows in halvings(self.rows, 1)]
        yield [
            Alternative(f"--max-new-tokens {count}", facts, replace(self, new_tokens=count))
            for count in halvings(self.new_tokens, 8)
        ]
        yield self._in_eight_bits(facts)
        why = f" (a folder on a disk with room for the KV cache, which {facts.spill_folder} is not)"
        yield [Alternative("--offload-folder DIR", replace(facts, disk_room=math.inf), self, caveat=why)]

    def cheaper(self, facts: ModelFacts, plan: Plan) -> Iterator[Alternative]:
        yield from (*super().cheaper(facts, plan), *self._in_eight_bits(facts))

    def _in_eight_bits(self, facts: ModelFacts) -> list[Alternative]:
        if facts.quantised_cache or not (facts.spill_folder and facts.pages_keys):
            return []
        smaller, caveat = replace(facts, quantised_cache=True), " (which changes the answers a little)"
        return [Alternative("--kv-cache-dtype int8", smaller, self, caveat=caveat)]


def _paged_bytes(facts: ModelFacts, cache: BlockCache, shape: CacheShape) -> int:
    """Returns what a block keeps on its device."""
    keys_and_values = 0 if cache.layer in shape.spilled else facts.paged_bytes(cache, shape)
    return keys_and_values + (RESERVED + shape.states) * cache.per_row * FLOAT


@dataclass(frozen=True)
class _GeneratingCosts(Costs):
    work: Generating

    def of_device(self, device: str) -> Counter[str]:
        return super().of_device(device) + Counter(buffers=self._recording(device) if self.facts.fast.replay else 0)

    def draft(self, unit: Unit) -> int:
        return self.facts.draft_bytes(unit) if self._drafts_itself else 0

    def of_host(self, runtime: int, devices: Collection[str]) -> Counter[str]:
        work, limit = self.work, self.settings.limit
        scheduled = _TOKEN_BYTES * (self._shape.listed + 2 * limit.prompts * work.rows * work.new_tokens)
        scheduled += min(work.prompts, MOST_LEAD * limit.prompts) * work.waiting_bytes
        scheduled += (limit.prompts * work.rows + (limit.draft.nodes if limit.draft else 0)) * work.schema_bytes
        # Seeded noise is drawn on the host, and a draft looks ahead at it.
        noise = 2 * min(self._rows, ROWS_PICKED_TOGETHER) + limit.prompts * (limit.draft.steps if limit.draft else 0)
        buffers = scheduled + QUANTISING_BYTES * self._drafts_itself
        own = Counter(logits=noise * self._row_of_logits, buffers=buffers, cache=sum(self._spilled(on_disk=False)))
        if self._shape.spilled:  # The host attends to them, and maps or resizes one block's at a time.
            own["cache"] += max(self.facts.paged_bytes(each, self._shape) for each in self.facts.caches.values())
            own["buffers"] += 0 if self.facts.on_host else self._temporaries()
        return super().of_host(runtime, devices) + own

    def _spilled(self, *, on_disk: bool) -> list[int]:
        folders = self._shape.spilled
        caches = (each for each in self.facts.caches.values() if each.layer in folders)
        return [self.facts.paged_bytes(each, self._shape) for each in caches if bool(folders[each.layer]) == on_disk]

    def amended(self, plan: Plan) -> Plan:
        """Says where a spilled cache lies, and offers 8 bits if the cache is much of the reason for a slow plan."""
        (on_host, on_disk), notes = (sum(self._spilled(on_disk=each)) for each in (False, True)), [*plan.notes]
        parts = (on_host, "on the host"), (on_disk, f"in {self.facts.spill_folder}")
        notes += [f"Of the KV cache, {format_size(size)} is {where}." for size, where in parts if size]
        uses = plan.memory_by_use[plan.first_device]
        is_large = plan.spills or uses.get("cache", 0) > max(uses.get("weights", 0) // 4, _WORTH_SPILLING)
        if is_large and not plan.holds_all and self.work._in_eight_bits(self.facts):
            notes.append("--kv-cache-dtype int8 makes the KV cache smaller, and changes the answers a little.")
        return replace(plan, disk=DiskUse(on_disk), notes=tuple(notes))

    @property
    def _drafts_itself(self) -> bool:
        return self.work.draft is not None and self.work.draft.kind == "self"

    @property
    def _row_of_logits(self) -> int:
        return self._structure.vocabulary * FLOAT

    @property
    def _rows(self) -> int:
        return self.settings.limit.prompts * self.work.rows

    @property
    def _lanes(self) -> int:
        return self.work.lanes(self.settings.limit)

    @property
    def _tokens(self) -> int:
        return max(self.settings.limit.tokens, self.settings.limit.prompts * self._lanes)

    @property
    def _shape(self) -> CacheShape:
        assert self.settings.limit.cache is not None
        return self.settings.limit.cache

    def _logits(self) -> int:
        """All rows' for two steps, and the copies that sorting and sampling make of the rows that they take."""
        limit = self.settings.limit
        picked = self.work.rows if self.facts.on_host else max(min(self._rows, ROWS_PICKED_TOGETHER), self.work.rows)
        drafted = limit.prompts * (self._lanes + 3 * limit.draft.width) if limit.draft else 0
        return (3 * self._rows + drafted + 10 * picked) * self._row_of_logits

    def _unit_state(self, unit: Unit) -> Counter[str]:
        uses = super()._unit_state(unit)
        if caches := self.facts.caches_of(unit):
            uses["cache"] = sum(map(self._block_cache, caches))
        return uses

    def _block_cache(self, cache: BlockCache) -> int:
        fast = self.facts.fast
        if fast.shared_cache:
            return _paged_bytes(self.facts, cache, self._shape)
        # Nothing has shown that a model on the fallback path caches only what its projections suggest.
        width = cache.per_token and max(cache.per_token, 0 if fast.attention else 2 * self._structure.width)
        return self._rows * (self.keys * width * self.facts.dtype.itemsize + cache.per_row * FLOAT)

    def _temporaries(self) -> int:
        in_parts = self.keys < self._shape.length and not self.facts.on_host  # Under a mask, these are not fused.
        scores = (self._tokens + (3 * QUERY_BLOCK * self._structure.heads if in_parts else 0)) * self.keys * FLOAT
        return super()._temporaries() + scores + self._from_cache + self._step_attention

    @cached_property
    def _from_cache(self) -> int:
        """What one block makes of its cache. transformers' own cache also copies a layer to grow it."""
        seen = self._shape.seen if self.facts.fast.shared_cache else self._rows * self.keys
        restoring = 3 if self._shape.quantised else 0  # copies of the 8-bit keys and values that a prompt sees
        sizes = (
            seen * (each.attending + restoring * each.per_token)
            + _STATE_COPIES * self._rows * each.per_row
            + 2 * each.expansion
            for each in self.facts.caches.values()
        )
        return FLOAT * max(sizes, default=0)

    @property
    def _step_attention(self) -> int:
        return self.work.step_attention(self.facts, self.settings.limit)

    def _recording(self, device: str) -> int:
        """A recorded step keeps its own copy of every tensor that a step makes."""
        structure, abilities = self._structure, capabilities(device)
        if device == HOST:
            widths = sum(sum(w.shape) for unit in structure.blocks for w in unit.weights if len(w.shape) == 2)
            draft = self.settings.limit.draft
            rows = [self._rows, self.settings.limit.prompts * draft.width if draft and self._drafts_itself else 0]
            return sum(min((2 * widths + structure.vocabulary) * FLOAT * each, cpu_graph.MOST_BYTES) for each in rows)
        if not abilities.graphs:
            return 0
        tensors = self._rows * (self.footprint.passing + 2 * self._row_of_logits) + self._step_attention
        in_place = abilities.packed_products and self._rows <= MOST_ROWS and self.facts.processes == 1
        return abilities.graph_bytes + tensors + (0 if in_place else self._dequantised(device))
