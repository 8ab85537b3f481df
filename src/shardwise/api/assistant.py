"""The smaller model of `--assistant-model`. It is held whole, inside the budget of the model that it drafts for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwise.api.frozen import open_related
from shardwise.api.opening import Opened
from shardwise.layouts.apply import Layout
from shardwise.machine.devices import HOST
from shardwise.machine.host import resident_memory
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import Plan
from shardwise.planning.planner import Planner
from shardwise.planning.site import Site
from shardwise.planning.workloads.generating import Generating
from shardwise.runtime.assembly import assemble
from shardwise.runtime.limits import DraftLimit
from shardwise.runtime.runner import BatchLimit, Runner

MOST_PROMPTS = 8
"""That are decoded together. With more, a pass has no room for trees."""


class Assistant:
    _plan: Plan

    def __init__(self, given: Any, main: Opened, dtype: torch.dtype, site: Site, planner: Planner) -> None:
        before = resident_memory()
        spec, _ = open_related(given, "--assistant-model", main.tokenizer, site.options)
        self.given, self._site, self._root = given, site, assemble(spec, dtype)
        self._layout = Layout(self._root, spec.sources)
        self._planner = Planner(spec, self._root, dtype, replace(site, stores=None), beside=planner)
        self._overhead = max(resident_memory() - before, 0)
        self.active_parameters = self._root.structure.active_parameters

    def obstacle(self, work: Generating) -> str | None:
        """Why it cannot draft for this job."""
        structure, length = self._root.structure, work.length + work.new_tokens
        if not self._root.fast.joining:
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
        """Once the main model has made room for it."""
        self._layout.apply(replace(self._plan, frugal=main.frugal))
        return Runner(self._root, self._layout.context, self._plan.settings.limit)

    def release(self) -> None:
        self._layout.release()


@dataclass(frozen=True)
class _Drafting(Generating):
    """It needs a pool for every prompt that the main model may decode at once, and the trees of a single one."""

    def _limits(self, facts: ModelFacts) -> Iterator[BatchLimit]:
        for limit in super()._limits(facts):
            if limit.prompts == self.prompts and limit.cache and self.draft:
                shape = limit.cache._replace(slots=self.length + self.draft.slots)
                yield replace(limit, cache=shape, draft=replace(self.draft, nodes=self.draft.width))
