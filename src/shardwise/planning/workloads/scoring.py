"""Scoring: passes without gradients, for likelihoods and perplexity."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from shardwise.planning.activations import Footprint
from shardwise.planning.costs import FLOAT, Costs
from shardwise.planning.demand import Demand
from shardwise.planning.facts import ModelFacts
from shardwise.planning.passes import Passes
from shardwise.planning.plan import Places, Plan, RunSettings
from shardwise.planning.workloads.base import MOST_TOKENS, Workload, doublings, widening_choices


@dataclass(frozen=True)
class Scoring(Workload):
    tokens: int
    """The tokens in all examples together."""
    batch_size: int | None = None
    together: int = 1
    """Sequences that must share a pass."""
    processes: int = 1
    """How many processes share the tokens."""

    def preferences(self, facts: ModelFacts, footprint: Footprint, fixed: Places | None) -> Iterator[Iterable[Costs]]:
        most = min(self.tokens, self.batch_size * self.length if self.batch_size else MOST_TOKENS)
        whole = [self._pass_limit(facts, tokens) for tokens in doublings(self.together * self.length, most)]
        for limits in (whole, self._tiled(facts, self.together * self.length)):
            ways = (RunSettings(limit, widen=widen) for widen, limit in product(widening_choices(facts), limits))
            yield [_ScoringCosts(facts, footprint, settings, self.length) for settings in ways]

    def demand(self, passes: Passes, plan: Plan) -> Demand:
        tokens = self.tokens * self.fill
        return Demand((self._scoring(passes, plan, tokens / self.processes),), tokens)


class _ScoringCosts(Costs):
    waiting_states = 2

    def _logits(self) -> int:
        return self._loss_logits(whole_copies=4)

    @property
    def _logits_overlap(self) -> int:
        """By the time of the head, all that is left of the blocks' temporaries is a few hidden states."""
        return max(min(self._logits(), self._temporaries() - 4 * self._tokens * self._structure.width * FLOAT), 0)
