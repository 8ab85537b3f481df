"""Generation: its batches of prompts, key-value cache and recorded steps."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import product

from shardwise.examples import LengthShares
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.model.structure import Unit
from shardwise.planning.activations import Footprint
from shardwise.planning.costs import FLOAT, Costs
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import RunSettings
from shardwise.planning.timing import REPACKING, Pace
from shardwise.planning.workloads.base import (
    MOST_TOKENS,
    Alternative,
    Workload,
    doublings,
    halvings,
    widening_choices,
)
from shardwise.replay import cpu_graph
from shardwise.runtime.cache_sizes import BlockCache
from shardwise.runtime.hybrid_decoding import FEWEST_IN_CHUNK
from shardwise.runtime.runner import BatchLimit

_FEWEST_TOKENS = 8
_MOST_ROWS = 256
_STATE_COPIES = 5  # the temporaries of a recurrent step, each as large as its state


@dataclass(frozen=True)
class Generating(Workload):
    new_tokens: int
    prompts: int = 1
    rows: int = 1
    """For each prompt: its beams or samples."""
    batch_size: int | None = None
    _: KW_ONLY
    beams: bool = False
    """Whether the rows are beams, and not samples."""
    length_shares: LengthShares = (1, 0)

    def candidates(self, facts: ModelFacts, footprint: Footprint) -> Iterator[Costs]:
        for widen, limit in product(widening_choices(facts), self._limits(facts)):
            yield _GeneratingCosts(facts, footprint, RunSettings(limit, widen=widen), self)

    def _limits(self, facts: ModelFacts) -> Iterator[BatchLimit]:
        structure = facts.structure
        chunked = (
            facts.fast.prompt_chunks and not structure.is_encoder_decoder and self.length <= structure.rope_rescale_from
        )
        least_chunk = max(facts.scan_chunk, FEWEST_IN_CHUNK) if any(c.per_row for c in facts.caches.values()) else 1
        for prompts in doublings(1, min(self.prompts, self.batch_size or max(_MOST_ROWS // self.rows, 1))):
            whole = prompts * self.length
            fewest = min(max(prompts * least_chunk, _FEWEST_TOKENS), whole) if chunked else whole
            yield from (BatchLimit(tokens, prompts) for tokens in doublings(fewest, min(whole, MOST_TOKENS)))

    def smaller(self, facts: ModelFacts) -> Iterator[list[Alternative]]:
        flag = "--num-beams {0} --num-return-sequences 1" if self.beams else "--num-return-sequences {0}"
        yield [Alternative(flag.format(rows), facts, replace(self, rows=rows)) for rows in halvings(self.rows, 1)]
        yield [
            Alternative(f"--max-new-tokens {count}", facts, replace(self, new_tokens=count))
            for count in halvings(self.new_tokens, 8)
        ]


@dataclass(frozen=True)
class _GeneratingCosts(Costs):
    work: Generating

    def seconds(self, pace: Pace) -> float:
        work, limit = self.work, self.settings.limit
        batches = math.ceil(work.prompts / limit.prompts)
        prefill_passes = math.ceil(limit.prompts * work.length / limit.tokens)
        tokens = work.prompts * (work.length + work.rows * work.new_tokens)
        passes = REPACKING * prefill_passes * pace.pass_of(limit.tokens) + work.new_tokens * pace.pass_of(self._rows)
        return batches * passes + tokens * pace.per_token

    def of_device(self, device: str) -> Counter[str]:
        return super().of_device(device) + Counter(buffers=self._recording(device) if self.facts.fast.replay else 0)

    def of_host(self, runtime: int, devices: Collection[str]) -> Counter[str]:
        # All rows' logits for two steps, and the copies that sorting and sampling make for one prompt.
        rows = 2 * self._rows + 10 * self.work.rows
        return super().of_host(runtime, devices) + Counter(logits=rows * self._structure.vocabulary * FLOAT)

    @property
    def _rows(self) -> int:
        return self.settings.limit.prompts * self.work.rows

    @property
    def _tokens(self) -> int:
        return max(self.settings.limit.tokens, self._rows)

    @property
    def _keys(self) -> int:
        return self.work.length + self.work.new_tokens

    def _logits(self) -> int:
        return 2 * self._rows * self._structure.vocabulary * FLOAT

    def _unit_state(self, unit: Unit) -> Counter[str]:
        uses = super()._unit_state(unit)
        if caches := [self.facts.caches[name] for name in unit.modules if name in self.facts.caches]:
            uses["cache"] = sum(map(self._block_cache, caches))
        return uses

    def _block_cache(self, cache: BlockCache) -> int:
        work, fast = self.work, self.facts.fast
        slots = (1 if fast.shared_cache else work.rows) * (work.length + 1) + work.rows * work.new_tokens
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
        return self._rows * self._keys * self.work.rows * self._structure.heads * 3 * FLOAT

    def _recording(self, device: str) -> int:
        """A recorded step keeps its own copy of every tensor that a step makes."""
        structure, abilities = self._structure, capabilities(device)
        if device == HOST:
            widths = sum(sum(w.shape) for unit in structure.blocks for w in unit.weights if len(w.shape) == 2)
            return min((2 * widths + structure.vocabulary) * FLOAT * self._rows, cpu_graph.MOST_BYTES)
        if not abilities.graphs:
            return 0
        tensors = self._rows * self.footprint.passing + self._logits() + self._step_masks
        return abilities.graph_bytes + self._dequantised(device) + tensors
