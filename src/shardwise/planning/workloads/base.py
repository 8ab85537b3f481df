"""What the planner asks of any kind of job."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch

from shardwise.planning.activations import Footprint
from shardwise.planning.costs import Costs
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import Places, Plan
from shardwise.runtime.examples import LengthShares
from shardwise.runtime.runner import BatchLimit

FOUR_BITS = "--load-in-4bit"
MOST_TOKENS = 16384
"""In one pass. Larger ones are no faster."""
_SHORTEST = 32


class Alternative(NamedTuple):
    """A smaller job, and the flags that ask for it."""

    flags: str
    facts: ModelFacts
    workload: "Workload"


@dataclass(frozen=True)
class Workload(ABC):
    """A job, in the few numbers that its memory and time depend on."""

    trains: ClassVar[bool] = False

    length: int
    """Of the longest prompt or example."""
    _: KW_ONLY
    length_shares: LengthShares = (1, 1)
    fill: float = 1
    """The share of its tokens that there really are, as most sequences are shorter than the longest."""
    supervised: float = 1
    """The share of those that reach the head."""

    @abstractmethod
    def candidates(self, facts: ModelFacts, footprint: Footprint) -> Iterator[Costs]:
        """The ways to run it, from the least memory to the most."""

    def preferences(self, facts: ModelFacts, footprint: Footprint, fixed: Places | None) -> Iterator[Iterable[Costs]]:
        """Groups of candidates. A group is considered only if nothing fits in those before it."""
        yield self.candidates(facts, footprint)

    @abstractmethod
    def smaller(self, facts: ModelFacts) -> Iterator[list[Alternative]]:
        """One list for each kind of change, with the mildest change first."""

    def cheaper(self, facts: ModelFacts, plan: Plan) -> Iterator[Alternative]:
        """Changes that may save time, with the same number of tokens."""
        yield from filter(None, [self.in_four_bits(facts)])
        if facts.dtype == torch.float32 and not facts.on_host:
            yield Alternative("--dtype float16", replace(facts, dtype=torch.float16), self)

    def improved(
        self, facts: ModelFacts, plan: Plan, replan: Callable[["Workload"], Plan], seconds: Callable[[Plan], float]
    ) -> Plan:
        """Given a plan that fits, the final one. `replan` plans a variant of this job, which may not fit.

        `seconds` gives this job's time under a plan.
        """
        return plan

    def in_four_bits(self, facts: ModelFacts) -> Alternative | None:
        """The same job with its linear layers and experts quantised, unless some are already."""
        packed = facts.in_four_bits()
        return None if packed is None else Alternative(FOUR_BITS, packed, self)

    def _pass_limit(self, facts: ModelFacts, tokens: int) -> BatchLimit:
        """For passes of this many tokens that score or train."""
        return BatchLimit(tokens, length_shares=self.length_shares, row_step=min(facts.scan_chunk, self.length))

    def _shorter(self) -> list[tuple[str, Self]]:
        """The same job at lower values of --max-length, with that flag."""

        jobs = []
        for length in halvings(self.length, _SHORTEST):
            inputs, targets = (min(share * self.length / length, 1) for share in self.length_shares)
            jobs.append((f"--max-length {length}", replace(self, length=length, length_shares=(inputs, targets))))
        return jobs


def widening_choices(facts: ModelFacts) -> tuple[bool, ...]:
    """The C kernels read narrow weights faster than wide ones. Everything else would widen them in each pass."""
    return (False,) if facts.has_kernels and facts.on_host else (True, False)


def doublings(first: int, last: int) -> list[int]:
    return [*(first << n for n in range(max(math.ceil(math.log2(last / first)), 0))), max(first, last)]


def halvings(number: int, least: int) -> list[int]:
    return [smaller for shift in range(1, 6) if (smaller := number >> shift) >= least]
