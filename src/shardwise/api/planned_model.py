"""Plans a model's layout for each call, with any assistant, and again if an accelerator runs out of memory."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from shardwise.api.opening import arithmetic_dtype, open_related
from shardwise.compat import Tokenizer
from shardwise.layouts.apply import LoadedModel
from shardwise.machine.capabilities import current_device
from shardwise.machine.devices import HOST
from shardwise.machine.host import resident_memory
from shardwise.machine.process import hold
from shardwise.model.spec import ModelSpec
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import Places, Plan
from shardwise.planning.planner import DoesNotFit, Planner
from shardwise.planning.site import Site
from shardwise.planning.workloads.base import Workload, halvings
from shardwise.planning.workloads.generating import Generating
from shardwise.planning.workloads.speculating import Speculating
from shardwise.runtime.limits import DraftLimit
from shardwise.runtime.runner import BatchLimit, Runner, retrying
from shardwise.sizes import MIB
from shardwise.tasks.generation.capacity import Capacity
from shardwise.tasks.generation.engine import Setup
from shardwise.tasks.generation.settings import Request, Settings

logger = logging.getLogger(__name__)

_RESULT_BYTES = 512
_LIKELY_TOKENS = 128  # in a completion whose limit is only a default
_CHUNK = 256  # tokens of a prompt between two of a stream; fewer would slow the reading
_SERVED_PROMPTS, _USUAL_PROMPT, _SHORTEST_SERVED = 64, 512, 2048
_SERVED_BYTES = 64 * MIB  # for the schemas, results and extra rows of a server's running requests
_MOST_PROMPTS = 8  # when an assistant drafts; with more, a pass has no room for trees


class PlannedModel(LoadedModel):
    plan: Plan

    def __init__(self, spec: ModelSpec, site: Site, on_plan: Callable[[Plan], None] | None = None) -> None:
        super().__init__(spec, arithmetic_dtype(site))
        self.site, self._on_plan, self._warn_once = site, on_plan, cache(logger.warning)
        self.kept = Counter[str]()
        """Counts the bytes on each device that stay allocated between calls."""

    @cached_property
    def planner(self) -> Planner:
        return self.new_planner(self.site)

    @property
    def _whole_places(self) -> Places | None:
        return self.places if len(self.places) == sum(len(unit.modules) for unit in self.root.structure.units) else None

    def nearest(self, work: Workload, besides: Counter[str]) -> Plan:
        """Plans this work as `runner` would, whether it fits or not, and moves nothing."""
        return self.planner.nearest(work, self._whole_places, self.kept + besides)

    def runner(self, work: Workload, besides: Counter[str]) -> Runner:
        """Lays the model out for this work. `besides` reserves bytes on each device."""
        held = self.kept + besides

        def plan_for_less() -> None:
            logger.warning("An accelerator ran out of memory. Planning again with less.")
            self.planner.tighten(self.plan)
            self._choose(work, held)

        def lay_out() -> BatchLimit:
            (runner,) = retrying(lambda: [self.apply(self.plan)], plan_for_less)
            return runner.limit

        def make_room() -> BatchLimit:
            plan_for_less()
            return lay_out()

        self.planner.begin_call()
        self._choose(work, held)
        self.enforce(self.plan)  # A budget that is lowered later would leave no room to move the weights.
        return Runner(self.root, self.context, lay_out(), make_room=make_room)

    def _choose(self, work: Workload, held: Counter[str]) -> None:
        plan = self.planner.plan(work, self._whole_places, held)
        if self._on_plan is not None:
            self._on_plan(plan)
        if plan.unused:
            self._warn_once("%s", plan.unused)
        self.plan = plan
        hold(current_device(plan.first_device))  # or pinned memory would put a context on the first GPU


class Assistant(LoadedModel):
    """The smaller model of `--assistant-model`. It is held whole, in the budget of the model that it drafts for."""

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
        prompts = min(work.prompts, work.batch_size or _MOST_PROMPTS)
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


class EnginePlanner:
    def __init__(self, model: PlannedModel, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._assistant: Assistant | None = None

    def fitting(self, capacity: Capacity) -> Plan | None:
        """Returns the plan for this capacity if it fits, and moves nothing."""
        with suppress(DoesNotFit):  # an assistant is planned first, and may not fit by itself
            if (plan := self.model.nearest(*self._described(capacity))).fits:
                return plan
        return None

    def cut_to_fit(self, capacity: Capacity) -> Capacity:
        """Lowers a default limit on new tokens if not even one completion of that length fits."""
        counts = [capacity.new_tokens, *halvings(capacity.new_tokens, capacity.fewest)]
        lower = (replace(capacity, new_tokens=count) for count in counts if count > capacity.fewest)
        cut = next(filter(self.fitting, lower), replace(capacity, new_tokens=capacity.fewest))
        if cut != capacity and self.fitting(cut):
            message = "Completions are cut at %d tokens, as longer ones do not fit. Raise --max-memory."
            logger.warning(message, cut.new_tokens)
        return cut

    def lay_out(self, capacity: Capacity) -> Setup:
        model, (work, held) = self.model, self._described(capacity)
        if not work.assistant_share:
            self.release_assistant()
        runner = model.runner(work, held)
        drafting = partial(self._assistant.runner, model.plan) if self._assistant else None
        return Setup(runner, drafting, _CHUNK if model.plan.holds_all else None)

    def lay_out_for_server(self, max_length: int | None, settings: Settings, held: int) -> Setup:
        """Without `max_length`, it takes as much of the context as fits without streaming more of the weights."""

        def capacity(length: int) -> Capacity:
            one = Capacity.of(Request([0], min(_LIKELY_TOKENS, length // 2), settings))
            prompts = settings.options.batch_size or _SERVED_PROMPTS
            tokens = prompts * min(_USUAL_PROMPT, length // 2)
            return replace(one, prompts=prompts, tokens=tokens, longest=length, served_bytes=held + _SERVED_BYTES)

        if max_length is None:
            context = self.model.root.structure.context or 4 * _SHORTEST_SERVED
            lengths = [context, *halvings(context, _LIKELY_TOKENS)]
            plans = {length: plan for length in lengths if (plan := self.fitting(capacity(length)))}
            on_disk = self.model.planner.on_disk
            short = plans.get(max((length for length in plans if length <= _SHORTEST_SERVED), default=0))
            as_fast = (
                length
                for length, plan in plans.items()
                if short and plan.kind == short.kind and on_disk(plan) <= 1.2 * on_disk(short)
            )
            max_length = next(as_fast, lengths[-1])
        return replace(self.lay_out(capacity(max_length)), max_length=max_length, host_bytes=_SERVED_BYTES)

    def _described(self, capacity: Capacity) -> tuple[Speculating, Counter[str]]:
        """Returns the job as the planner sees it, and the memory that its results and its assistant take."""
        model, options, processes = self.model, capacity.options, self.model.site.group.size
        result = capacity.rows * _RESULT_BYTES + capacity.new_tokens * capacity.token_bytes
        prompts = -(-capacity.prompts // processes)
        work = Speculating(
            *(capacity.longest, capacity.new_tokens, prompts, capacity.rows, options.batch_size),
            fill=capacity.tokens / capacity.prompts / capacity.longest,
            likely_tokens=max(_LIKELY_TOKENS, capacity.fewest),
            beams=capacity.beams,
            kept=model.context.cache.shape if model.context.cache else None,
            lasting=bool(capacity.served_bytes),
            waiting_bytes=0 if capacity.results_kept else result * processes,
            schema_bytes=capacity.schema_row_bytes,
            wanted=options.speculate,
            obstacle="a hook must not see drafts" if model.context.hooks else capacity.obstacle,
            calls_without_draft=model.calls_without_draft,
        )
        held = Counter({HOST: capacity.schema_bytes + capacity.served_bytes})
        held[HOST] += result * capacity.prompts if capacity.results_kept else 0
        if assistant := self._assistant_for(options.assistant_model):
            share = assistant.root.structure.active_parameters / model.root.structure.active_parameters
            work = replace(work, wanted="assistant", obstacle=work.obstacle or assistant.obstacle(work))
            if work.obstacle is None and work.rows == 1:
                batch_size = min(work.batch_size or _MOST_PROMPTS, _MOST_PROMPTS)
                work = replace(work, batch_size=batch_size, assistant_share=share)
                held += assistant.memory_for(work)
        return work, held

    def _assistant_for(self, given: Any) -> Assistant | None:
        if given is not None and (self._assistant is None or self._assistant.given != given):
            self.release_assistant()
            self._assistant = Assistant(given, self.model, self.tokenizer)
        return None if given is None else self._assistant

    def release_assistant(self) -> None:
        if self._assistant is not None:
            self._assistant.release()
