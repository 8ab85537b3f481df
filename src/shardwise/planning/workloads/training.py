"""Training: the ways to run it, what a step asks of the machine, and the smaller jobs that a refusal offers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, product
from pathlib import Path
from typing import ClassVar

from shardwise.errors import ShardwiseError, some_of
from shardwise.machine.devices import HOST
from shardwise.machine.rates import TYPICAL, Resource
from shardwise.planning.activations import Footprint
from shardwise.planning.costs import FLOAT, Costs
from shardwise.planning.demand import Demand, Stage, total
from shardwise.planning.facts import ModelFacts
from shardwise.planning.passes import Passes
from shardwise.planning.plan import DISK, FSDP_OFFLOADED, SINGLE, Places, Plan, RunSettings, Sharding
from shardwise.planning.workloads.base import AS_FAST, MOST_TOKENS, Alternative, Workload, doublings, in_waves
from shardwise.planning.workloads.training_costs import MOMENTS, TrainingCosts
from shardwise.runtime.runner import BatchLimit

_OFFERED_RANK = 16
_STORES = (None, HOST, DISK)
_MOST_OFFLOADED_TOKENS = 65536  # weights and gradients move once a pass, so larger passes go on paying
# These are fitted, like those of passes.py.
_UPDATE_MOVES = 7  # An update moves each trained number this often for its weight, gradient, norm and zeroing.
_FIRST_USE = 1.6  # The pages of a run's first step take this many times as long as pages that were just freed.
_GATHERING = 2.5  # Between host processes, sharded weights take this many times as long as their bytes alone would.


@dataclass(frozen=True)
class Training(Workload):
    trains: ClassVar[bool] = True

    tokens: int
    """The most that one process sees in one optimizer step."""
    optimizer: str = "adamw"
    checkpointing: bool | None = None
    """None leaves it to the plan."""
    micro_batch_tokens: int | None = None
    tile_tokens: int | None = None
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
    """The folder of the working file."""

    def preferences(self, facts: ModelFacts, footprint: Footprint, fixed: Places | None) -> Iterator[Iterable[Costs]]:
        """A job that fits in memory stays there, even if offloading a part of it would be a little faster."""
        trained = [unit for unit in facts.structure.units if any(weight.offloadable for weight in unit.weights)]
        away = [unit.name for unit in trained if fixed and fixed[unit.name].stored != fixed[unit.name].computes]
        offloads = SINGLE in self.shardings and (away or (trained and fixed is None))
        if away and not offloads and not self.lora:
            raise ShardwiseError(
                f"The device map keeps {some_of(away)} away from the device that computes, and only a single process "
                "can train weights there.\nUse --processes 1 without DeepSpeed, or --lora-rank, or leave out the map."
            )
        limits = self._limits(facts, MOST_TOKENS)
        switches = (False, True) if self.checkpointing is None else (self.checkpointing,)

        def ways(limits: list[BatchLimit], stores: Sequence[str | None], offloading: bool = False) -> Iterator[Costs]:
            """The blocks' inputs wait for backward in one of the `stores`, of which None is their own device."""
            shardings = [SINGLE] if offloading else self.shardings
            for store, sharding, recomputes, limit in product(stores, shardings, switches, limits):
                is_moot = facts.on_host and (store == HOST or sharding == FSDP_OFFLOADED)
                if not (is_moot or (store and sharding.stage)) and (recomputes or not (store or limit.tile)):
                    settings = RunSettings(limit, recomputes, sharding=sharding, offloading=offloading, inputs_on=store)
                    yield TrainingCosts(facts, footprint, settings, self.length, self.tokens, self.optimizer)

        tiled = [] if self.tile_tokens else self._tiled(facts, limits[0].tokens)
        if not (away and offloads):
            yield ways(limits, (None, HOST))
            yield chain(ways(limits, [DISK]), ways(tiled, _STORES))
        if offloads:
            # Of plans that are about as fast, the first is taken. Larger passes write less, which spares the disk.
            for limit in (reversed(self._limits(facts, _MOST_OFFLOADED_TOKENS)), reversed(tiled)):
                yield chain.from_iterable(ways([each], _STORES, offloading=True) for each in limit)

    def _limits(self, facts: ModelFacts, most: int) -> list[BatchLimit]:
        sizes = doublings(least := self.together * self.length, min(self.tokens, most))
        sizes = sorted({*sizes, *(min(size * 3 // 2, sizes[-1]) for size in sizes[:2])})
        if self.micro_batch_tokens:
            sizes = [max(min(self.micro_batch_tokens, self.tokens), least)]
        if self.tile_tokens:  # Dropout's masks depend on the passes, so the size of a tile must not choose them.
            sizes = sizes[:1]
        return [self._pass_limit(facts, tokens, self.tile_tokens) for tokens in sizes]

    @property
    def nominal(self) -> Workload:
        """One full step, so that a run which resumes chooses the same passes, whatever data it has left."""
        return replace(self, fill=1, supervised=1, steps=1, from_start=False, evaluated=0)

    def tolerance(self, facts: ModelFacts) -> float:
        """On the host, larger passes gain a little at a great cost in memory."""
        return 1.07 if facts.on_host else AS_FAST

    def demand(self, passes: Passes, plan: Plan) -> Demand:
        tokens, moved, sharding = self.tokens * self.fill, plan.moved, plan.settings.sharding
        count = max(math.ceil(tokens / plan.settings.limit.tokens), 1)
        each, backward = tokens / count, 1 if self.lora else 2  # A trained weight's gradient is one more product.
        file = Resource("working file", size=passes.host_bytes + plan.disk.working_bytes, folder=self.folder)
        in_backward = replace(passes, backward=True) if passes.facts.has_packed_sample else passes
        structure = passes.facts.structure
        reached = dropwhile(lambda unit: not any(weight.trained for weight in unit.weights), structure.units)
        share = sum(unit.stack is not None for unit in reached) / max(len(structure.blocks), 1)  # for backward
        one_pass = total(
            total(self._blocks(passes, plan, each), times=1 + share if plan.settings.checkpointing else 1),
            total(self._blocks(in_backward, plan, each, backward), times=share),
            passes.loss(each * self.supervised),
            in_backward.loss(each * self.supervised, backward + self.together - 1),
            {file: moved.get(DISK, 0), Resource("link", passes.device): moved.get(HOST, 0)},
        )
        trained = sum(weight.count for weight in structure.weights if weight.trained)
        own = trained // self.processes if sharding.stage else trained
        memory = Resource("memory", HOST if plan.settings.offloading or sharding.offloaded else passes.device)
        moves = _UPDATE_MOVES + 2 * len(MOMENTS[self.optimizer])
        update = {memory: own * FLOAT * moves, file: plan.disk.updated_bytes}
        once = [self._scoring(passes, plan, self.evaluated)]
        if self.from_start:
            fresh = sum(plan.memory_by_use[HOST].get(use, 0) for use in ("optimizer", "gradients", "activations"))
            once.append({Resource("pages"): _FIRST_USE * fresh / self.processes})
        step = in_waves(one_pass, count, plan), update, self._exchange(passes, sharding, count, FLOAT * trained)
        return Demand(tuple(once), self.steps * tokens * self.processes, step, self.steps)

    def _exchange(self, passes: Passes, sharding: Sharding, count: int, gradient_bytes: int) -> Stage:
        """The traffic between processes in a step of this many passes."""
        facts, exchange = passes.facts, Resource("exchange", passes.device)
        if sharding.stage < 3:
            return {exchange: 2 * gradient_bytes if self.processes > 1 else 0}
        # The weights travel for forward and for backward, and the gradients once.
        itemsize = facts.dtype.itemsize if sharding.trainer == "fsdp" else FLOAT
        sent = count * (2 * itemsize * facts.structure.parameters + gradient_bytes)
        if facts.on_host:
            return {exchange: _GATHERING * sent}
        return {exchange: sent, Resource("link", passes.device): 3 * sent if sharding.offloaded else 0}

    def final(self, facts: ModelFacts, plan: Plan, planned: Callable[[Workload], Plan]) -> Plan:
        """Warns if moving the offloaded state takes longer than the arithmetic."""
        if not plan.settings.offloading:
            return plan
        if self.nominal.demand(Passes.of(facts, plan), plan).bound(TYPICAL) == "arithmetic":
            return plan
        note = (
            "This will be slow: on typical hardware, moving weights, gradients and optimizer state takes longer than "
            "the arithmetic. A larger --batch-size spreads each update over more tokens."
        )
        if not self.lora:
            note += f" --lora-rank {_OFFERED_RANK} trains only an adapter, which stays in memory."
        return replace(plan, notes=(*plan.notes, note))

    def _with_lora(self, facts: ModelFacts) -> Alternative:
        return Alternative(f"--lora-rank {_OFFERED_RANK}", facts.with_lora(_OFFERED_RANK), replace(self, lora=True))

    def smaller(self, facts: ModelFacts) -> Iterator[list[Alternative]]:
        if lora := None if self.lora else self._with_lora(facts):
            shorter = lora.workload._shorter(lora.facts)
            yield [lora, *(job._replace(flags=f"{lora.flags} {job.flags}") for job in shorter)]
            if self.optimizer == "adamw" and (unsharded := self._unsharded()):
                yield [Alternative("--optimizer adafactor", facts, replace(unsharded, optimizer="adafactor"))]
        yield from super().smaller(facts)
        if lora and (packed := lora.workload.in_four_bits(lora.facts)):
            yield [packed._replace(flags=f"{lora.flags} {packed.flags}")]

    def cheaper(self, facts: ModelFacts, plan: Plan) -> Iterator[Alternative]:
        yield from super().cheaper(facts, plan)
        if not self.lora:
            yield self._with_lora(facts)
        if self.checkpointing:
            yield Alternative("--gradient-checkpointing auto", facts, replace(self, checkpointing=None), exact=True)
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
