"""The smaller model of `--assistant-model`. It is held whole, inside the budget of the model that it drafts for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardwise.api.opening import open_related
from shardwise.api.planned_model import PlannedModel
from shardwise.compat import Tokenizer
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.devices import HOST
from shardwise.machine.host import resident_memory
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import Plan
from shardwise.planning.workloads.generating import Generating
from shardwise.runtime.limits import DraftLimit
from shardwise.runtime.runner import BatchLimit, Runner

MOST_PROMPTS = 8
"""The largest batch when an assistant model drafts. With more, a pass has no room for trees."""


class Assistant(LoadedModel):
    _plan: Plan

    def __init__(self, given: Any, main: PlannedModel, tokenizer: Tokenizer) -> None:
        beside, before = main.planner, resident_memory()
        super().__init__(open_related(given, "--assistant-model", tokenizer, main.site.options)[0], main.dtype)
        self.given, self._site = given, main.site
        self._planner = self.new_planner(replace(main.site, stores=None), beside)
        self._overhead = max(resident_memory() - before, 0)

    def obstacle(self, work: Generating) -> str | None:
        """Says why it cannot draft for this job, if it cannot."""
        structure, length = self.root.structure, work.length + work.new_tokens
        if not self.root.fast.trees:
            return "the assistant's architecture cannot draft a tree of tokens"
        if length + 1 > (most := min(structure.context or length + 1, structure.rope_rescale_from)):
            return f"the job has {length} tokens, and the assistant can draft within {most:.0f}"
        return None

    def memory_for(self, work: Generating) -> Counter[str]:
        """Plans its part of the job, and returns what that takes on each device. No weight is read."""
        prompts = min(work.prompts, work.batch_size or MOST_PROMPTS)
        own = _Drafting(work.length + work.new_tokens, 1, prompts, draft=DraftLimit("assistant"))
        self._plan = self._planner.plan(own)
        held = Counter({HOST: self._overhead})
        for device, uses in self._plan.memory_by_use.items():
            size = sum(size for use, size in uses.items() if use != "runtime" and (use, device) != ("allocator", HOST))
            held[device] += size // (self._site.group.local_size if device == HOST else 1)
        return held

    def runner(self, main: Plan) -> Runner:
        """Reads the weights, once the main model has made room for them."""
        return self.apply(replace(self._plan, release_freed=main.release_freed))


@dataclass(frozen=True)
class _Drafting(Generating):
    """It needs room for every prompt that the main model may decode at once, each with the largest tree."""

    def _limits(self, facts: ModelFacts) -> Iterator[BatchLimit]:
        for limit in super()._limits(facts):
            if limit.prompts == self.prompts and self.draft:
                cache = self.cache_shape(self.prompts, limit.tokens, self.draft)
                yield replace(limit, cache=cache, draft=replace(self.draft, nodes=self.draft.width))
