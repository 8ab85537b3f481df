"""Generation that may speculate: whether a draft can be used, whether it pays, and how large its trees should be."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from shardwise.machine.devices import HOST
from shardwise.machine.rates import Resource
from shardwise.planning.demand import Stage, seconds, total
from shardwise.planning.facts import ModelFacts
from shardwise.planning.passes import QUANTISING, Passes
from shardwise.planning.plan import Place, Plan, shortfall
from shardwise.planning.workloads.base import Alternative, Workload
from shardwise.planning.workloads.generating import Generating
from shardwise.runtime.limits import MOST_DRAFTED, DraftLimit
from shardwise.sizes import MIB

Wanted = Literal["auto", "off", "self", "lookup", "assistant"]

_LEAST_STREAMED = 32 * MIB  # Less than this is read faster than Python drafts.
_ROW_SHARE = 0.03  # Where reading is fast, one more row is taken to add this share of a step's time.


def expected_tokens(limit: DraftLimit) -> float:
    """Estimates the tokens that one pass gives a prompt. A small model's 4-bit copy gives 6.4 from 64 nodes."""
    return 1 + 0.9 * math.log2(1 + limit.nodes)


@dataclass(frozen=True)
class Speculating(Generating):
    _: KW_ONLY
    wanted: Wanted = "auto"
    obstacle: str | None = None
    """Why this call cannot speculate, if the caller knows a reason."""
    calls_without_draft: int = 1
    """Counts this call and those since there was a self draft, which share its making. It is 0 if one is there."""
    assistant_share: float = 0
    """The assistant's active weights, as a share of the model's."""

    def cheaper(self, facts: ModelFacts, plan: Plan) -> Iterator[Alternative]:
        yield from super().cheaper(facts, plan)
        if self.wanted == "off":
            yield Alternative("--speculate auto", facts, replace(self, wanted="auto"), exact=True)
        if self.batch_size and self.batch_size < self.prompts:
            size = min(self.prompts, 64)
            yield Alternative(f"--batch-size {size}", facts, replace(self, batch_size=size), exact=True)

    def _with_drafts(self, facts: ModelFacts, plan: Plan) -> Iterator[Workload]:
        """The same job with each draft that is worth planning."""
        needless = self.wanted == "auto" and not _reading_is_slow(facts, plan)
        if self.wanted == "off" or needless or any(self._obstacles(facts, plan, self.wanted)):
            return
        if self.wanted != "auto":
            drafts = [DraftLimit(self.wanted, nodes) for nodes in (MOST_DRAFTED, 16, 4)]
        else:
            drafts = [DraftLimit("self", MOST_DRAFTED), DraftLimit("self", 16), DraftLimit("lookup", 8)]
        yield from (replace(self, draft=each) for each in drafts if not any(self._obstacles(facts, plan, each.kind)))

    def final(self, facts: ModelFacts, plan: Plan, planned: Callable[[Workload], Plan]) -> Plan:
        reason = None
        for found in map(planned, self._with_drafts(facts, plan)):
            if not found.fits:
                reason = f"with the draft the job needs {shortfall(found)}"
                continue
            found = self._with_trees_cut(facts, found, timed=_reading_is_slow(facts, plan))
            if self.wanted != "auto" or self._pays(facts, found, plan):
                return super().final(facts, found, planned)
        if self.wanted not in ("auto", "off"):
            flag = "--assistant-model" if self.wanted == "assistant" else f"--speculate {self.wanted}"
            reason = reason or next(self._obstacles(facts, plan, self.wanted))
            plan = replace(plan, unused=f"{flag} has no effect, because {reason}. Tokens are decoded one at a time.")
        return super().final(facts, plan, planned)

    def _decoding(self, passes: Passes, plan: Plan, prompts: float, steps: int) -> tuple[Stage, ...]:
        draft = plan.settings.limit.draft
        if draft is None or draft.kind == "lookup":  # Lookup may find nothing.
            return super()._decoding(passes, plan, prompts, steps)
        gained = expected_tokens(draft)
        trees, nodes = math.ceil(steps / gained), min(draft.nodes, 1 / max(4 * draft.node_cost, 1e-9))
        drafting = total(self._draft_step(passes, prompts * draft.width), times=trees * min(draft.steps, 1.5 * gained))
        return drafting, total(self._step(passes, prompts * (nodes + 1)), times=trees)

    def _draft_step(self, passes: Passes, rows: float) -> Stage:
        """A self draft is the same model, resident in 4 bits. An assistant is timed as a share of that."""
        places = {name: Place(place.computes, place.computes) for name, place in passes.places.items()}
        drafter = replace(passes, facts=passes.facts.in_four_bits(experts=False) or passes.facts, places=places)
        return total(self._step(drafter, rows), times=self.assistant_share or 1)

    def _obstacles(self, facts: ModelFacts, plan: Plan, kind: Wanted) -> Iterator[str]:
        yield from filter(None, [self.obstacle])
        if self.rows > 1:
            yield "each prompt has several beams or samples"
        if not facts.fast.trees or self.length + self.new_tokens > facts.structure.rope_rescale_from:
            at_length = " at this length" if facts.fast.trees else ""
            yield f"this model cannot check a tree of tokens in one pass{at_length}"
        streamed = [unit for unit in facts.structure.units if plan.places[unit.name].streamed]
        if kind in ("self", "auto") and any(unit.experts.weights for unit in streamed):
            yield "a tree of tokens would read most of the streamed experts"
        if kind == "self" and not any(unit.drafted for unit in streamed):
            yield "no weights are streamed"
        if kind == "self" and sum(map(facts.draft_bytes, streamed)) > 0.75 * Passes.of(facts, plan).streamed_bytes():
            yield "the streamed weights are about as small as a draft of them"

    def _pays(self, facts: ModelFacts, found: Plan, plain: Plan) -> bool:
        """A self draft must repay its making. Lookup must cost little when it finds nothing."""
        limit, passes, before = found.settings.limit, Passes.of(facts, found), Passes.of(facts, plain)
        assert limit.draft is not None
        step = self._step(passes, 1)
        if limit.draft.kind == "lookup":
            of_step = seconds(plain.rates, self._step(before, 1))
            rows_are_cheap = 4 * limit.prompts * _row_seconds(passes, plain) <= of_step
            same_batch = limit.prompts == plain.settings.limit.prompts
            return rows_are_cheap and same_batch and seconds(plain.rates, step) < 1.02 * of_step
        stages = self.demand(passes, found).stages
        if self.calls_without_draft:
            streamed = (unit for unit in facts.structure.units if found.places[unit.name].streamed)
            numbers = sum(weight.count for unit in streamed for weight in unit.drafted)
            stages += (total(step, {Resource("arithmetic"): QUANTISING * numbers}, times=1 / self.calls_without_draft),)
        return seconds(plain.rates, *stages) < self.demand(before, plain).seconds(plain.rates)

    def _with_trees_cut(self, facts: ModelFacts, plan: Plan, *, timed: bool) -> Plan:
        """A tree ends where one more node or step would cost more than it is likely to gain."""
        limit, passes = plan.settings.limit, Passes.of(facts, plan)
        draft, prompts = limit.draft, limit.prompts
        assert draft is not None
        if draft.kind == "self" and not timed:
            return plan
        row, token, drafting = prompts * _ROW_SHARE, 1 + prompts * _ROW_SHARE, self.assistant_share
        if timed:
            row, token = prompts * _row_seconds(passes, plan), seconds(plan.rates, self._step(passes, prompts))
            if draft.kind != "lookup":
                drafting = seconds(plan.rates, self._draft_step(passes, prompts * draft.width))
            if draft.kind == "self":
                token = seconds(plan.rates, *self._decoding(passes, plan, prompts, 1)) / expected_tokens(draft)
        draft = replace(draft, node_cost=row / token, step_cost=min(drafting / token, 0.9))
        return replace(plan, settings=replace(plan.settings, limit=replace(limit, draft=draft)))


def _reading_is_slow(facts: ModelFacts, plan: Plan) -> bool:
    """Whether weights come over a link or from the disk itself. From the page cache a CPU reads them nearly at once."""
    if plan.strategy == "resident" or (passes := Passes.of(facts, plan)).streamed_bytes() < _LEAST_STREAMED:
        return False
    return plan.first_device != HOST or not plan.rates.is_cached(passes.files.size)


def _row_seconds(passes: Passes, plan: Plan) -> float:
    """The arithmetic that one more row adds to a step."""
    return 2 * passes.facts.structure.active_parameters / plan.rates.of(passes.arithmetic())
