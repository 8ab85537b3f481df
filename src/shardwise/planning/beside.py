"""One plan for training and for what takes turns with it: a frozen model, or sampling from the trained one."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from shardwise.machine.devices import HOST
from shardwise.machine.rates import TYPICAL
from shardwise.options.base import names_of
from shardwise.options.training import TrainOptions
from shardwise.planning.costs import FLOAT
from shardwise.planning.demand import Stage, total
from shardwise.planning.plan import Plan
from shardwise.planning.planner import DoesNotFit, Planner
from shardwise.planning.workloads.base import Workload
from shardwise.planning.workloads.generating import Generating
from shardwise.planning.workloads.scoring import Scoring
from shardwise.planning.workloads.training import Training

_NOT_A_MODELS = ("runtime", "allocator", "inputs")


class JointPlan:
    """`plan` is that of training, with everything that has been added billed to it. What has no room is refused."""

    def __init__(self, planner: Planner, work: Training, processes: int, tokenizer_bytes: int) -> None:
        """The host's figures cover all of this machine's `processes`, and a tokenizer that each has yet to load."""
        self._planner, self._work, self._processes = planner, work, processes
        self._pending = Counter({HOST: tokenizer_bytes * processes})
        self._added = {"tokenizer": +self._pending}
        self._each_step: list[Stage] = []
        self._before: list[Stage] = []
        self.frozen: Plan | None = None
        """The plan of the teacher or the reference."""
        self.sampling: Plan | None = None

    def add_objective(self, options: TrainOptions, frozen: Planner | None, longest: int, steps: int, rows: int) -> None:
        """Adds what runs besides training. DPO's reference scores so many `steps` first, and metrics answer `rows`."""
        work = self._work
        shape = {name: getattr(work, name) for name in names_of(Workload)}
        scoring = Scoring(tokens=work.tokens, together=work.together, **shape)
        if frozen and options.needs.frozen == "earlier reference":
            self.frozen = self._add_earlier("reference", frozen, scoring, steps)
        elif frozen and options.needs.frozen == "teacher":
            self.frozen = self._add_model("teacher", frozen, scoring, 2 * work.tokens * frozen.structure.width * FLOAT)
        elif frozen:
            self.frozen = self._add_model("reference", frozen, scoring, 0)
        if options.samples:
            prompts = work.tokens // (work.length * options.num_generations)
            sampling = Generating(longest, options.max_completion_length, prompts, options.num_generations)
            self.sampling = self._add_sampling(sampling, self._each_step)  # any metrics' answers use its room
        elif rows:
            new = min(options.max_completion_length, self._planner.structure.context or options.max_completion_length)
            times = work.steps // options.eval_steps + 1 if options.eval_steps else 1
            self.sampling = self._add_sampling(Generating(longest, new, rows * times, batch_size=rows), self._before)

    @cached_property
    def _own(self) -> Plan:
        """The plan of training alone, until room is made for something else."""
        return self._planner.plan(self._work, held=self._each(self._pending))

    @property
    def plan(self) -> Plan:
        memory = {
            device: {use: size for use, size in uses.items() if use != "inputs"}
            for device, uses in self._own.memory_by_use.items()
        }
        for use, sizes in self._added.items():
            for device, size in sizes.items():
                memory.setdefault(device, {})[use] = size
        own = self._own.demand
        demand = replace(own, once=(*own.once, *self._before), each_step=(*own.each_step, *self._each_step))
        demand = replace(demand, may_stop_early=self.sampling is not None)
        plan = replace(self._own, memory_by_use=memory, demand=demand, seconds=demand.seconds(TYPICAL))
        if not plan.fits and memory[HOST].pop("allocator", 0):
            return replace(plan, release_freed=True)
        return plan

    def _add_model(self, use: str, planner: Planner, work: Workload, kept: int) -> Plan:
        """A frozen model that runs in every step, and leaves `kept` bytes on the host. It gets what training leaves."""
        results = Counter({HOST: kept * self._processes})
        least = planner.least(work)
        self._make_room(_bytes(least) + results)
        code = _only(self._own, ["runtime"]) - _only(least, ["runtime"])  # training loads more of the libraries
        held = _bytes(self.plan) - (self._idle & _only(least, ["activations"])) + results + code
        other = planner.plan(work, held=self._each(held))
        self._added[use] = _bytes(other) - (_only(other, ["activations"]) & self._idle) + results
        self._each_step += other.demand.stages
        return other

    def _add_sampling(self, work: Workload, stages: list[Stage]) -> Plan:
        """Its cache and temporaries use the activations' memory, which is free then. Its time joins these `stages`."""

        def needed(other: Plan) -> Counter[str]:
            buffers = _only(other, ["buffers"]) - _only(self._own, ["buffers"])
            reused = self._idle + _only(self._own, ["logits"])
            return _only(other, ["cache", "activations", "logits"]) + buffers - reused

        try:
            variants = self._planner.variants(work, self._own.places)
        except DoesNotFit as refusal:  # the refusal that follows offers a budget that has room for sampling too
            self._own = refusal.plan
            variants = self._planner.variants(work, self._own.places)
        reserved = Counter[str]()
        while True:  # making room can shrink the activations, and sampling then needs more of its own
            reserved |= needed(variants[0])
            self._make_room(reserved)
            variants = self._planner.variants(work, self._own.places)
            room = Counter(self._own.budgets) - _least_peak(self.plan)
            if fitting := [each for each in variants if needed(each) <= room | reserved]:
                break
        chosen = min(fitting, key=lambda each: each.seconds)
        self._added["sampling"] = needed(chosen)
        stages += chosen.demand.stages
        return chosen

    def _add_earlier(self, use: str, planner: Planner, work: Workload, steps: int) -> Plan:
        """A model that is gone before training starts, so the peak is the higher of its own and that of training."""
        training = Counter(self.plan.peak_bytes)
        other = planner.plan(work, held=self._each(self._pending))
        self._added[use] = _least_peak(other) - training
        self._before += [total(stage, times=steps) for stage in other.demand.stages]
        return other

    @property
    def _idle(self) -> Counter[str]:
        return _only(self._own, ["activations"])

    def _make_room(self, sizes: Counter[str]) -> None:
        self._own = self._planner.plan(self._work, held=self._each(sum(self._added.values(), sizes)))

    def _each(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {device: -(-size // self._processes) if device == HOST else size for device, size in sizes.items()}


def _only(plan: Plan, uses: Collection[str]) -> Counter[str]:
    return Counter({device: sum(sizes.get(use, 0) for use in uses) for device, sizes in plan.memory_by_use.items()})


def _least_peak(plan: Plan) -> Counter[str]:
    """The peak on each device, if the host's allocator keeps no freed pages."""
    return Counter(plan.peak_bytes) - Counter({HOST: plan.memory_by_use[HOST].get("allocator", 0)})


def _bytes(plan: Plan) -> Counter[str]:
    return Counter(plan.peak_bytes) - _only(plan, _NOT_A_MODELS)
