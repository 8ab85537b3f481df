"""Times the plans of one model on one machine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from shardwise.machine.rates import CardRates, Rates
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import Plan
from shardwise.planning.time.clock import Clock
from shardwise.planning.time.jobs import besides_steps, duration
from shardwise.planning.time.passes import Passes
from shardwise.planning.workloads.base import Workload
from shardwise.planning.workloads.generating import Generating
from shardwise.planning.workloads.scoring import Scoring
from shardwise.planning.workloads.training import Training
from shardwise.sizes import format_duration

_WORTH_ADVISING = 0.85
Changed = tuple[str, ModelFacts, Workload, Plan]


@dataclass(frozen=True)
class Timer:
    rates: Rates
    processes: int
    share: float
    """Of the host's measured rates, that each process will get."""

    def clock(
        self, facts: ModelFacts, work: Workload, plan: Plan, changes: Callable[[], Iterable[Changed]] = tuple
    ) -> Clock:
        passes, estimate = Passes(facts, plan, self.rates, self.share), isinstance(self.rates, CardRates)
        advice, time = partial(self._advice, facts, work, plan, changes), partial(duration, passes, work)
        if isinstance(work, Training):
            tokens = work.steps * work.tokens * work.fill * self.processes
            return Clock(
                partial(besides_steps, passes, work), tokens, time, work.steps, estimate=estimate, advice=advice
            )
        if isinstance(work, Generating):
            tokens = work.prompts * work.new_tokens * (1 if work.beams else work.rows) * self.processes
            return Clock(time, tokens, may_stop_early=True, estimate=estimate, advice=advice)
        assert isinstance(work, Scoring)
        return Clock(time, work.tokens * work.fill, estimate=estimate, advice=advice)

    def seconds(self, facts: ModelFacts, work: Workload, plan: Plan) -> float:
        """For training, of one step."""
        return sum(duration(Passes(facts, plan, self.rates, self.share), work).values())

    def _advice(
        self, facts: ModelFacts, work: Workload, plan: Plan, changes: Callable[[], Iterable[Changed]]
    ) -> str | None:
        """The one change that saves most time for each token."""
        now = self.clock(facts, work, plan)
        clocks = {flags: self.clock(other, job, planned) for flags, other, job, planned in changes() if planned.fits}
        times = {flags: clock.seconds * now.tokens / clock.tokens for flags, clock in clocks.items() if clock.tokens}
        best = min(times, key=times.__getitem__, default=None)
        if best is None or times[best] > _WORTH_ADVISING * now.seconds:
            return None
        exact = best.startswith(("--max-memory", "--gradient", "--speculate")) or (
            best.startswith("--batch") and not work.trains
        )
        return f"With {best} it would take {format_duration(times[best])}." + " That changes the result." * (not exact)
