"""What the planner asks of any kind of job."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, NamedTuple

import torch

from shardwise.planning.activations import Footprint
from shardwise.planning.costs import Costs
from shardwise.planning.demand import Demand, Stage, overlapped, total
from shardwise.planning.facts import ModelFacts
from shardwise.planning.passes import Passes
from shardwise.planning.plan import Places, Plan
from shardwise.runtime.examples import LengthShares
from shardwise.runtime.runner import BatchLimit

MOST_TOKENS = 16384
"""A pass of more tokens than this is no faster."""
_MOST_IN_FLIGHT = 65536  # tokens, which is as many as an evaluation has at hand
AS_FAST = 1.04
_SHORTEST = 32
_TILES = (512, 2048, 8192)
_TILED_WORK = 1.1  # In tiles, the part of a block that comes before attention is computed more often.


class Alternative(NamedTuple):
    """A smaller or faster job, and the flags that ask for it."""

    flags: str
    facts: ModelFacts
    workload: "Workload"
    exact: bool = False
    """Whether its result is the same."""
    caveat: str = ""
    """A refusal puts this after the flags."""


@dataclass(frozen=True)
class Workload(ABC):
    """A job, in the few numbers that its memory and time depend on."""

    trains: ClassVar[bool] = False

    length: int
    """The tokens in the longest prompt or example."""
    _: KW_ONLY
    length_shares: LengthShares = (1, 1)
    fill: float = 1
    """The share of its tokens that there really are, as most sequences are shorter than the longest."""
    supervised: float = 1
    """The share of those that reach the head."""

    @abstractmethod
    def preferences(self, facts: ModelFacts, footprint: Footprint, fixed: Places | None) -> Iterator[Iterable[Costs]]:
        """Groups of ways to run it. The next is tried only if nothing fits so far, or if generation would stream."""

    def candidates(self, facts: ModelFacts, footprint: Footprint) -> Iterable[Costs]:
        """The first group, from the least memory to the most."""
        return next(self.preferences(facts, footprint, None))

    def in_flight(self, limit: BatchLimit, stages: int) -> Iterator[BatchLimit]:
        """Gives ways to keep this many devices busy. More passes in flight leave them idle less, and take memory."""
        most = min(8 * stages, _MOST_IN_FLIGHT // limit.tokens)
        return (replace(limit, in_flight=count) for count in doublings(2, max(most, 2)))

    @abstractmethod
    def demand(self, passes: Passes, plan: Plan) -> Demand:
        """What the job asks of the machine under this plan, whose places `passes` has."""

    @property
    def nominal(self) -> "Workload":
        """The job whose time ranks the plans."""
        return self

    def tolerance(self, facts: ModelFacts) -> float:
        """Of the plans that take at most this many times as long as the fastest, the smallest is chosen."""
        return AS_FAST

    def smaller(self, facts: ModelFacts) -> Iterator[list[Alternative]]:
        """One list for each kind of change, with the mildest change first."""
        yield list(self._shorter(facts))

    def cheaper(self, facts: ModelFacts, plan: Plan) -> Iterator[Alternative]:
        """Changes that may save time, with the same number of tokens."""
        yield from filter(None, [self.in_four_bits(facts)])
        if facts.dtype == torch.float32 and not facts.on_host:
            yield Alternative("--dtype float16", replace(facts, dtype=torch.float16), self)

    def final(self, facts: ModelFacts, plan: Plan, planned: Callable[["Workload"], Plan]) -> Plan:
        """Completes a plan that fits. It may take that of another way to the same result, which `planned` gives."""
        return plan

    def in_four_bits(self, facts: ModelFacts) -> Alternative | None:
        """The same job with its linear layers and experts quantised, unless some are already."""
        packed = facts.in_four_bits()
        return None if packed is None else Alternative("--load-in-4bit", packed, self)

    def why_not_tiled(self, facts: ModelFacts, plan: Plan) -> str:
        """Returns a line for a refusal, if tiles might have made the job fit."""
        if facts.fast.tiles or self.length < 4 * _TILES[0] or plan.settings.limit.cache:
            return ""
        return "\nA long sequence could run in tiles of tokens, but this architecture's blocks cannot be tiled."

    def _pass_limit(self, facts: ModelFacts, tokens: int, tile: int | None = None) -> BatchLimit:
        """Returns the limit for passes of this many tokens that score or train."""
        return BatchLimit(tokens, 1, self.length_shares, min(facts.scan_chunk, self.length), tile=tile)

    def _tiled(self, facts: ModelFacts, tokens: int) -> list[BatchLimit]:
        """Returns the limits for passes of this many tokens in tiles."""
        sizes = _TILES if facts.fast.tiles else ()
        return [self._pass_limit(facts, tokens, tile) for tile in sizes if 4 * tile <= tokens]

    def _blocks(self, passes: Passes, plan: Plan, tokens: float, products: int = 1) -> Stage:
        """The blocks of one pass that scores or trains on this many real tokens. Each tile reads the weights."""
        length, tile = min(self.length * min(2 * self.fill, 1), tokens), plan.settings.limit.tile
        count = max(math.ceil(tokens / tile), 1) if tile else 1
        each = passes.sequences(tokens / count, length, self.length_shares, products)
        return total(each, times=count * _TILED_WORK if tile else 1)

    def _scoring(self, passes: Passes, plan: Plan, tokens: float) -> Stage:
        """All the passes that score this many real tokens."""
        count = math.ceil(tokens / plan.settings.limit.tokens)
        each = tokens / max(count, 1)
        return in_waves(total(self._blocks(passes, plan, each), passes.loss(each * self.supervised)), count, plan)

    def _shorter(self, facts: ModelFacts) -> Iterator[Alternative]:
        for length in halvings(self.length, _SHORTEST):
            inputs, targets = (min(share * self.length / length, 1) for share in self.length_shares)
            shorter = replace(self, length=length, length_shares=(inputs, targets))
            yield Alternative(f"--max-length {length}", facts, shorter)


def in_waves(one_pass: Stage, count: int, plan: Plan) -> Stage:
    """Repeats a pass. Those of a wave are in flight together, and the next wave begins when they have ended."""
    return overlapped(total(one_pass, times=count), count / max(math.ceil(count / plan.settings.limit.in_flight), 1))


def widening_choices(facts: ModelFacts) -> tuple[bool, ...]:
    """The C kernels read narrow weights faster than wide ones. Everything else would widen them in each pass."""
    return (False,) if facts.has_kernels and facts.on_host else (True, False)


def doublings(first: int, last: int) -> list[int]:
    return [*(first << n for n in range(max(math.ceil(math.log2(last / first)), 0))), max(first, last)]


def halvings(number: int, least: int) -> list[int]:
    return [smaller for shift in range(1, 6) if (smaller := number >> shift) >= least]
