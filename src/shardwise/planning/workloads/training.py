"""Training: the ways to run it, and the smaller jobs that a refusal offers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import ClassVar

from shardwise.errors import ShardwiseError, some_of
from shardwise.machine.devices import HOST
from shardwise.planning.activations import Footprint
from shardwise.planning.costs import Costs
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import DISK, Places, Plan, RunSettings
from shardwise.planning.sharding import FSDP_OFFLOADED, SINGLE, Sharding
from shardwise.planning.workloads.base import (
    MOST_TOKENS,
    Alternative,
    Workload,
    doublings,
)
from shardwise.planning.workloads.offloading import OffloadingCosts
from shardwise.planning.workloads.training_costs import TrainingCosts
from shardwise.runtime.runner import BatchLimit

_OFFERED_RANK = 16
_MOST_OFFLOADED_TOKENS = 65536  # weights and gradients move once a pass, so larger passes go on paying


@dataclass(frozen=True)
class Training(Workload):
    trains: ClassVar[bool] = True

    tokens: int
    """The most that one process sees in one optimizer step."""
    optimizer: str = "adamw"
    checkpointing: bool | None = None
    """None leaves it to the plan."""
    micro_batch_tokens: int | None = None
    lora: bool = False
    processes: int = 1
    shardings: tuple[Sharding, ...] = (SINGLE,)
    """The ways of sharding that the plan may choose from."""
    together: int = 1
    """Sequences that must share a pass."""
    steps: int = 1
    from_start: bool = False
    """Whether the steps include a process's first, which is slower."""
    evaluated: int = 0
    """The tokens that one process scores in all evaluations."""
    folder: Path | None = None
    """Of the working file."""

    def candidates(self, facts: ModelFacts, footprint: Footprint) -> Iterator[Costs]:
        """Those that keep all that is trained in memory."""
        usable = [each for each in self.shardings if each != FSDP_OFFLOADED or not facts.on_host]
        for sharding, checkpointing, limit in product(usable, self._switches, self._limits(facts, MOST_TOKENS)):
            yield TrainingCosts(facts, footprint, RunSettings(limit, checkpointing, sharding=sharding), self)
        if not facts.on_host:
            yield from self._storing_inputs(facts, footprint, HOST)

    def preferences(self, facts: ModelFacts, footprint: Footprint, fixed: Places | None) -> Iterator[Iterable[Costs]]:
        """A job that fits in memory stays there, even if offloading a part of it would be a little faster."""
        trained = [unit for unit in facts.structure.units if any(weight.offloadable for weight in unit.weights)]
        away = [unit.name for unit in trained if fixed and fixed[unit.name].stored != fixed[unit.name].computes]
        if away and SINGLE in self.shardings:
            yield self._offloading(facts, footprint)
            return
        if away and not self.lora:
            raise ShardwiseError(
                f"The device map keeps {some_of(away)} away from the device that computes, and only a single process "
                "can train weights there.\nUse --processes 1 without DeepSpeed, or --lora-rank, or leave out the map."
            )
        yield self.candidates(facts, footprint)
        yield self._storing_inputs(facts, footprint, DISK)
        if trained and fixed is None and SINGLE in self.shardings:
            yield self._offloading(facts, footprint)

    def _storing_inputs(self, facts: ModelFacts, footprint: Footprint, store: str) -> Iterator[Costs]:
        whole = [each for each in self.shardings if not each.stage and True in self._switches]
        for sharding, limit in product(whole, self._limits(facts, MOST_TOKENS)):
            settings = RunSettings(limit, checkpointing=True, sharding=sharding, inputs_on=store)
            yield OffloadingCosts(facts, footprint, settings, self)

    def _offloading(self, facts: ModelFacts, footprint: Footprint) -> Iterator[Costs]:
        stores = (None, DISK) if facts.on_host else (None, HOST, DISK)
        # Of plans that are about as fast, the first is taken. Larger passes write less, which spares the disk.
        limits = reversed(self._limits(facts, _MOST_OFFLOADED_TOKENS))
        for limit, store, checkpointing in product(limits, stores, self._switches):
            if checkpointing or store is None:
                settings = RunSettings(limit, checkpointing, offloading=True, inputs_on=store)
                yield OffloadingCosts(facts, footprint, settings, self)

    @property
    def _switches(self) -> tuple[bool, ...]:
        return (False, True) if self.checkpointing is None else (self.checkpointing,)

    def _limits(self, facts: ModelFacts, most: int) -> list[BatchLimit]:
        sizes = doublings(least := self.together * self.length, min(self.tokens, most))
        sizes = sorted({*sizes, *(min(size * 3 // 2, sizes[-1]) for size in sizes[:2])})
        if self.micro_batch_tokens:
            sizes = [max(min(self.micro_batch_tokens, self.tokens), least)]
        return [self._pass_limit(facts, tokens) for tokens in sizes]

    def smaller(self, facts: ModelFacts) -> Iterator[list[Alternative]]:
        if not self.lora:
            adapted = facts.with_lora(_OFFERED_RANK)
            yield [
                Alternative(f"--lora-rank {_OFFERED_RANK} {flag}".strip(), adapted, replace(work, lora=True))
                for flag, work in [("", self), *self._shorter()]
            ]
            if self.optimizer == "adamw" and (unsharded := self._unsharded()):
                yield [Alternative("--optimizer adafactor", facts, replace(unsharded, optimizer="adafactor"))]
        yield [Alternative(flag, facts, shorter) for flag, shorter in self._shorter()]
        if not self.lora and (qlora := replace(self, lora=True).in_four_bits(facts.with_lora(_OFFERED_RANK))):
            yield [qlora._replace(flags=f"--lora-rank {_OFFERED_RANK} {qlora.flags}")]

    def cheaper(self, facts: ModelFacts, plan: Plan) -> Iterator[Alternative]:
        yield from super().cheaper(facts, plan)
        if not self.lora:
            yield Alternative(f"--lora-rank {_OFFERED_RANK}", facts.with_lora(_OFFERED_RANK), replace(self, lora=True))
        if self.checkpointing:
            yield Alternative("--gradient-checkpointing auto", facts, replace(self, checkpointing=None))
        if "streamed" in plan.strategy:
            examples = 4 * self.processes * self.tokens // (self.together * self.length)
            yield Alternative(f"--batch-size {examples}", facts, replace(self, tokens=4 * self.tokens))

    def in_four_bits(self, facts: ModelFacts) -> Alternative | None:
        unsharded = self._unsharded()
        return None if unsharded is None else Workload.in_four_bits(unsharded, facts)

    def _unsharded(self) -> "Training | None":
        """The same job with whole weights in each process, if the options allow that."""
        whole = tuple(each for each in self.shardings if not each.stage)
        return replace(self, shardings=whole) if whole else None
