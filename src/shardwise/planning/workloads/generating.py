"""Generation: its batches of prompts, key-value cache and recorded steps."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import product

from shardwise.formats.bitsandbytes.source import QUANTISING_BYTES
from shardwise.kernels.replay import cpu_graph
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.model.structure import Unit
from shardwise.planning.activations import Footprint
from shardwise.planning.costs import FLOAT, Costs
from shardwise.planning.demand import Demand, Stage, total
from shardwise.planning.facts import ModelFacts
from shardwise.planning.passes import Passes
from shardwise.planning.plan import Plan, RunSettings
from shardwise.planning.workloads.base import (
    MOST_TOKENS,
    Alternative,
    Workload,
    doublings,
    halvings,
    widening_choices,
)
from shardwise.runtime.cache_sizes import BlockCache
from shardwise.runtime.decode.hybrid_decoding import FEWEST_IN_CHUNK
from shardwise.runtime.examples import LengthShares
from shardwise.runtime.limits import MOST_LEAD, ROWS_PICKED_TOGETHER, SORTED_BATCHES, CacheShape, DraftLimit
from shardwise.runtime.runner import BatchLimit

_FEWEST_TOKENS = 8
_MOST_ROWS = 256
_KEPT_POOLS = 4
_RESIZING = 1.1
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
    likely_tokens: int | None = None
    """Plans are ranked for completions of this length, if `new_tokens` is only a generous limit."""
    waiting_bytes: int = 0
    """The size of a finished prompt's result, which waits for earlier ones because results are given in order."""
    schema_bytes: int = 0
    """Host memory that a JSON schema takes for each row and each drafted token."""

    def candidates(self, facts: ModelFacts, footprint: Footprint) -> Iterator[Costs]:
        for widen, limit in product(widening_choices(facts), self._limits(facts)):
            yield _GeneratingCosts(facts, footprint, RunSettings(limit, widen=widen), self)

    def _limits(self, facts: ModelFacts) -> Iterator[BatchLimit]:
        structure = facts.structure
        chunked = (
            facts.fast.prompt_chunks and not structure.is_encoder_decoder and self.length <= structure.rope_rescale_from
        )
        least_chunk = max(facts.scan_chunk, FEWEST_IN_CHUNK) if facts.recurrent else 1
        for prompts in doublings(1, min(self.prompts, self.batch_size or max(_MOST_ROWS // self.rows, 1))):
            whole, draft = prompts * self.length, self.draft and self.draft.shared_by(prompts)
            slots = self.length + self.rows * self.new_tokens + (draft.slots if draft else 0)
            cache = CacheShape(prompts, slots) if self.can_join(facts) else None
            fewest = min(max(prompts * least_chunk, _FEWEST_TOKENS), whole) if chunked else whole
            for tokens in doublings(fewest, min(whole, MOST_TOKENS)):
                yield BatchLimit(tokens, prompts, cache=cache, draft=draft)

    def can_join(self, facts: ModelFacts) -> bool:
        """Whether prompts can join a running decoding, over a cache that lasts."""
        return facts.fast.joining and self.length + self.new_tokens <= facts.structure.rope_rescale_from

    def demand(self, passes: Passes, plan: Plan) -> Demand:
        limit, encoder = plan.settings.limit, passes.facts.structure.is_encoder_decoder
        batches, length = math.ceil(self.prompts / limit.prompts), self.length * self.fill
        prompts = self.prompts / batches
        reads = math.ceil(prompts * length / limit.tokens)
        chunk = passes.blocks(prompts * length / reads, length if encoder else length / 2, encoder=encoder)
        steps = self.new_tokens if encoder else self.new_tokens - 1
        stages = total(chunk, times=reads), passes.head(prompts), *self._decoding(passes, plan, prompts, steps)
        tokens = self.prompts * self.new_tokens * (1 if self.beams else self.rows) * passes.facts.processes
        return Demand(tuple(total(stage, times=batches) for stage in stages), tokens, may_stop_early=True)

    def _decoding(self, passes: Passes, plan: Plan, prompts: float, steps: int) -> tuple[Stage, ...]:
        """Gives each of a batch's prompts this many more tokens."""
        return (total(self._step(passes, prompts * self.rows), times=steps),)

    def _step(self, passes: Passes, rows: float) -> Stage:
        return passes.step(rows, self.length * self.fill + self.new_tokens / 2)

    @property
    def nominal(self) -> Workload:
        return replace(self, new_tokens=min(self.new_tokens, self.likely_tokens or self.new_tokens))

    def tolerance(self, facts: ModelFacts) -> float:
        """Small chunks of a prompt add little to the whole time, but they delay the first token."""
        return 1.015

    def final(self, facts: ModelFacts, plan: Plan, variants: Iterable[Plan]) -> Plan:
        """A model that is called again gets a larger cache if there is room, for more prefixes and longer ones.

        On an accelerator the first call gets it, because a new cache needs a new graph.
        """
        if (needed := plan.settings.limit.cache) is None or (self.kept is None and facts.on_host):
            return plan
        kept = self.kept or needed
        longer = kept.slots if kept.slots >= needed.slots else needed.slots * 3 // 2
        pools = max(needed.pools, _KEPT_POOLS)
        shapes = (max(pools, kept.pools), longer), (pools, longer), (pools, needed.slots), (needed.pools, longer)
        larger = (_with_cache(plan, needed, CacheShape(*shape)) for shape in shapes)
        return next((each for each in larger if each.fits and (self.kept or each.has_room_to_spare)), plan)

    def smaller(self, facts: ModelFacts) -> Iterator[list[Alternative]]:
        flag = "--num-beams {0} --num-return-sequences 1" if self.beams else "--num-return-sequences {0}"
        yield [Alternative(flag.format(rows), facts, replace(self, rows=rows)) for rows in halvings(self.rows, 1)]
        yield [
            Alternative(f"--max-new-tokens {count}", facts, replace(self, new_tokens=count))
            for count in halvings(self.new_tokens, 8)
        ]


def _with_cache(plan: Plan, old: CacheShape, new: CacheShape) -> Plan:
    scale = new.pools * max(new.slots / old.slots, 1) / old.pools
    memory = {}
    for device, uses in plan.memory_by_use.items():
        size = uses.get("cache", 0)
        # Resizing holds one block's keys and values twice.
        memory[device] = {**uses, "cache": math.ceil(size * scale * _RESIZING)} if size else uses
    settings = replace(plan.settings, limit=replace(plan.settings.limit, cache=new))
    return replace(plan, memory_by_use=memory, settings=settings)


@dataclass(frozen=True)
class _GeneratingCosts(Costs):
    work: Generating

    def of_device(self, device: str) -> Counter[str]:
        return super().of_device(device) + Counter(buffers=self._recording(device) if self.facts.fast.replay else 0)

    def draft(self, unit: Unit) -> int:
        return self.facts.draft_bytes(unit) if self._drafts_itself else 0

    def of_host(self, runtime: int, devices: Collection[str]) -> Counter[str]:
        work, limit = self.work, self.settings.limit
        taken = min(work.prompts, limit.prompts * (1 if limit.cache else SORTED_BATCHES))
        scheduled = _TOKEN_BYTES * (taken * work.length + 2 * limit.prompts * work.rows * work.new_tokens)
        scheduled += min(work.prompts, MOST_LEAD * limit.prompts) * work.waiting_bytes
        scheduled += (limit.prompts * work.rows + (limit.draft.nodes if limit.draft else 0)) * work.schema_bytes
        # Seeded noise is drawn on the host, and a draft looks ahead at it.
        noise = 2 * min(self._rows, ROWS_PICKED_TOGETHER) + limit.prompts * (limit.draft.steps if limit.draft else 0)
        buffers = scheduled + QUANTISING_BYTES * self._drafts_itself
        return super().of_host(runtime, devices) + Counter(logits=noise * self._row_of_logits, buffers=buffers)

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
        """The most rows that a prompt has in a step. Each node of a tree is one."""
        draft = self.settings.limit.draft
        return draft.nodes + 1 if draft else self.work.rows

    @property
    def _tokens(self) -> int:
        return max(self.settings.limit.tokens, self.settings.limit.prompts * self._lanes)

    @property
    def _keys(self) -> int:
        draft = self.settings.limit.draft
        return self.work.length + self.work.new_tokens + (draft.slots if draft else 0)

    def _logits(self) -> int:
        """All rows' for two steps, and the copies that sorting and sampling make of the rows that they take."""
        limit = self.settings.limit
        picked = self.work.rows if self.facts.on_host else max(min(self._rows, ROWS_PICKED_TOGETHER), self.work.rows)
        drafted = limit.prompts * (self._lanes + 3 * limit.draft.width) if limit.draft else 0
        return (3 * self._rows + drafted + 10 * picked) * self._row_of_logits

    def _unit_state(self, unit: Unit) -> Counter[str]:
        uses = super()._unit_state(unit)
        if caches := [self.facts.caches[name] for name in unit.modules if name in self.facts.caches]:
            uses["cache"] = sum(map(self._block_cache, caches))
        if (shape := self.settings.limit.cache) and unit is self._head:  # each pool keeps its prompt's logits
            uses["cache"] += shape.pools * self._row_of_logits
        return uses

    def _block_cache(self, cache: BlockCache) -> int:
        work, fast = self.work, self.facts.fast
        slots = (1 if fast.shared_cache else work.rows) * (work.length + 1) + work.rows * work.new_tokens
        slots = self.settings.limit.cache.slots if self.settings.limit.cache else slots
        # Nothing has shown that a model on the fallback path caches only what its projections suggest.
        width = cache.per_token and max(cache.per_token, 0 if fast.attention else 2 * self._structure.width)
        keys_and_values = self.settings.limit.prompts * slots * width * self.facts.dtype.itemsize
        return keys_and_values + self._rows * cache.per_row * FLOAT

    def _temporaries(self) -> int:
        scores = self._tokens * self._keys * FLOAT
        return super()._temporaries() + scores + self._from_cache + self._step_masks

    @cached_property
    def _from_cache(self) -> int:
        """What one block makes of its cache. transformers' own cache also copies a layer to grow it."""
        copies = self.settings.limit.prompts if self.facts.fast.shared_cache else self._rows
        return FLOAT * max(
            (
                copies * self._keys * cache.attending + _STATE_COPIES * self._rows * cache.per_row + 2 * cache.expansion
                for cache in self.facts.caches.values()
            ),
            default=0,
        )

    @property
    def _step_masks(self) -> int:
        slots = self._keys * self.work.rows
        return self.settings.limit.prompts * self._lanes * slots * self._structure.heads * 3 * FLOAT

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
        tensors = self._rows * (self.footprint.passing + 2 * self._row_of_logits) + self._step_masks
        return abilities.graph_bytes + self._dequantised(device) + tensors
