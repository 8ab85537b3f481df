"""Generation that may speculate: whether a draft can be used, whether it pays, and how large its trees should be."""

import math
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple

from shardwise.machine.devices import HOST
from shardwise.planning.advice import shortfall
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import DISK, Place, Plan
from shardwise.planning.timing import pace_of, streamed_bytes
from shardwise.planning.workloads.base import Alternative, Workload
from shardwise.planning.workloads.generating import Generating
from shardwise.runtime.limits import MOST_DRAFTED, DraftLimit
from shardwise.sizes import MIB

Wanted = Literal["auto", "off", "self", "lookup", "assistant"]
_Replan = Callable[[Workload], Plan]
_Seconds = Callable[[Plan], float]

_LEAST_STREAMED = 32 * MIB  # less is read faster than Python drafts
_DRAFTED_A_SECOND = 2e8  # weights that are quantised
_DECODED_PACKED = 0.35  # a draft step takes as long as multiplying this share of its rows in full


class _Times(NamedTuple):
    """Seconds."""

    of_pass: float
    of_row: float
    of_draft_step: float

    def of_tree(self, limit: DraftLimit, prompts: int) -> float:
        steps = min(limit.steps, 1.5 * expected_tokens(limit)) * (limit.kind == "self")
        return self.of_pass + prompts * (limit.nodes + 1) * self.of_row + steps * self.of_draft_step


def expected_tokens(limit: DraftLimit) -> float:
    """From one pass, for each prompt. A 4-bit copy of a small model gives about 6.4 from 64 nodes."""
    return 1 + 0.9 * math.log2(1 + limit.nodes)


@dataclass(frozen=True)
class Speculating(Generating):
    _: KW_ONLY
    wanted: Wanted = "auto"
    obstacle: str | None = None
    """Why this call cannot speculate, if the caller knows a reason."""
    drafts_made: bool = False
    """Whether an earlier call left the self draft."""
    assistant_share: float = 0
    """The assistant's active weights, as a share of the model's."""

    def improved(self, facts: ModelFacts, plan: Plan, replan: _Replan, seconds: _Seconds) -> Plan:
        return super().improved(facts, self._with_draft(facts, plan, replan, seconds), replan, seconds)

    def cheaper(self, facts: ModelFacts, plan: Plan) -> Iterator[Alternative]:
        yield from super().cheaper(facts, plan)
        if self.wanted == "off":
            yield Alternative("--speculate auto", facts, replace(self, wanted="auto"))
        if self.batch_size and self.batch_size < self.prompts:
            yield Alternative(
                f"--batch-size {min(self.prompts, 64)}", facts, replace(self, batch_size=min(self.prompts, 64))
            )

    def _with_draft(self, facts: ModelFacts, plan: Plan, replan: _Replan, seconds: _Seconds) -> Plan:
        if self.wanted == "off" or (self.wanted == "auto" and not _reading_is_slow(facts, plan)):
            return plan
        if reason := next(self._obstacles(facts, plan, self.wanted), None):
            return self._plain(plan, reason)
        if self.wanted == "auto":
            return self._fastest(facts, plan, replan, seconds)
        for nodes in (MOST_DRAFTED, 16, 4):
            found = self._planned(facts, replan, DraftLimit(self.wanted, nodes), timed=_reading_is_slow(facts, plan))
            if found.fits:
                return found
        return self._plain(plan, f"with the draft the job needs {shortfall(found)}")

    def _plain(self, plan: Plan, reason: str) -> Plan:
        if self.wanted == "auto":
            return plan
        flag = "--assistant-model" if self.wanted == "assistant" else f"--speculate {self.wanted}"
        return replace(plan, unused=f"{flag} has no effect, because {reason}. Tokens are decoded one at a time.")

    def _obstacles(self, facts: ModelFacts, plan: Plan, kind: Wanted) -> Iterator[str]:
        yield from filter(None, [self.obstacle])
        if self.rows > 1:
            yield "each prompt has several beams or samples"
        if not self.can_join(facts):
            yield "this model cannot check a tree of tokens in one pass" + " at this length" * facts.fast.joining
        if kind == "self":
            streamed = [unit for unit in facts.structure.units if plan.places[unit.name].streamed]
            if any(unit.experts.weights for unit in streamed):
                yield "a tree of tokens would read most of the streamed experts"
            if not any(unit.drafted for unit in streamed):
                yield "no weights are streamed"
            if sum(map(facts.draft_bytes, streamed)) > 0.75 * streamed_bytes(facts, plan.places):
                yield "the streamed weights are about as small as a draft of them"

    def _fastest(self, facts: ModelFacts, plain: Plan, replan: _Replan, seconds: _Seconds) -> Plan:
        """The self draft if it repays its making, and otherwise lookup, which costs little when it finds nothing."""
        if any(unit.experts.weights and plain.places[unit.name].streamed for unit in facts.structure.units):
            return plain
        prompts, times = plain.settings.limit.prompts, _times(facts, plain)
        if not any(self._obstacles(facts, plain, "self")):
            for nodes in (MOST_DRAFTED, 16):
                found = self._planned(facts, replan, DraftLimit("self", nodes), timed=True)
                if found.fits and self._making(facts, found) + seconds(found) < seconds(plain):
                    return found
        if 4 * prompts * times.of_row > times.of_pass:
            return plain
        found = self._planned(facts, replan, DraftLimit("lookup", 8), timed=True)
        same_batch = found.settings.limit.prompts == prompts
        return found if found.fits and same_batch and _times(facts, found).of_pass < 1.02 * times.of_pass else plain

    def _making(self, facts: ModelFacts, plan: Plan) -> float:
        """The seconds that the self draft takes before its first use."""
        streamed = (unit for unit in facts.structure.units if plan.places[unit.name].streamed)
        quantising = sum(each.count for unit in streamed for each in unit.drafted) / _DRAFTED_A_SECOND
        return 0 if self.drafts_made else _times(facts, plan).of_pass + quantising

    def _planned(self, facts: ModelFacts, replan: _Replan, draft: DraftLimit, *, timed: bool) -> Plan:
        """If it is `timed`, its trees are cut where one more node or step would cost more than it is likely to gain."""
        plan = replan(replace(self, draft=draft))
        limit = plan.settings.limit
        assert limit.draft is not None
        if draft.kind == "self" and not timed:
            return plan
        times = _times(facts, plan) if timed else _Times(1, 0.03, 0)
        if draft.kind == "assistant":
            times = times._replace(of_draft_step=times.of_draft_step or self.assistant_share)
        token = times.of_pass + limit.prompts * times.of_row
        if draft.kind == "self":
            token = times.of_tree(limit.draft, limit.prompts) / expected_tokens(limit.draft)
        costs = {"node_cost": limit.prompts * times.of_row / token, "step_cost": min(times.of_draft_step / token, 0.9)}
        limit = replace(limit, draft=replace(limit.draft, **costs))  # type: ignore[arg-type]
        return replace(plan, settings=replace(plan.settings, limit=limit))


def _reading_is_slow(facts: ModelFacts, plan: Plan) -> bool:
    """Whether weights come over a link or from the disk itself. From the page cache a CPU reads them nearly at once."""
    if plan.strategy == "resident" or streamed_bytes(facts, plan.places) < _LEAST_STREAMED:
        return False
    return plan.first_device != HOST or facts.rates.is_cold(streamed_bytes(facts, plan.places, DISK))


def _times(facts: ModelFacts, plan: Plan) -> _Times:
    rates, places, limit = facts.rates, plan.places, plan.settings.limit
    pace = pace_of(facts, places, widen=plan.settings.widen, rates=rates)
    if limit.draft is None or limit.draft.kind != "self":
        return _Times(pace.per_pass, pace.per_token, 0)
    streamed = [unit for unit in facts.structure.units if places[unit.name].streamed]
    resident = {name: Place(place.computes, place.computes) for name, place in places.items()}
    saved = streamed_bytes(facts, places) - sum(map(facts.draft_bytes, streamed))
    reading = pace_of(facts, resident, widen=False, rates=rates).per_pass - saved / rates.memory(plan.first_device)
    rows = limit.prompts * limit.draft.width
    return _Times(pace.per_pass, pace.per_token, reading + _DECODED_PACKED * rows * pace.per_token)
