"""One plan for training and for what takes turns with it: a frozen model, or sampling from the trained one."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import reduce

from shardwise.machine.devices import HOST
from shardwise.planning.plan import Plan
from shardwise.planning.planner import Planner
from shardwise.planning.time.clock import Clock
from shardwise.planning.workloads.base import Workload

_NOT_A_MODELS = ("runtime", "allocator", "inputs")


@dataclass
class JointPlan:
    """`plan` is that of training, with everything that has been added billed to it."""

    planner: Planner
    work: Workload
    processes: int
    """On this machine. A plan's figures for the host cover them all."""

    def __post_init__(self) -> None:
        self._added: dict[str, Counter[str]] = {}
        self._timed: list[Callable[[Clock], Clock]] = []
        self._own = self.planner.plan(self.work)

    @property
    def plan(self) -> Plan:
        memory = {
            device: {use: size for use, size in uses.items() if use != "inputs"}
            for device, uses in self._own.memory_by_use.items()
        }
        for use, sizes in self._added.items():
            for device, size in sizes.items():
                memory.setdefault(device, {})[use] = size
        assert self._own.clock is not None
        plan = replace(
            self._own, memory_by_use=memory, clock=reduce(lambda clock, add: add(clock), self._timed, self._own.clock)
        )
        if not plan.fits and memory[HOST].pop("allocator", 0):
            return replace(plan, frugal=True)
        return plan

    def add_model(self, use: str, planner: Planner, work: Workload, kept: int) -> Plan:
        """A frozen model that runs in every step, and leaves `kept` bytes on the host. It gets what training leaves."""
        results = Counter({HOST: kept * self.processes})
        least = planner.least(work)
        self._make_room(_bytes(least) + results)
        code = _only(self._own, ["runtime"]) - _only(least, ["runtime"])  # training loads more of the libraries
        other = planner.plan(
            work, held=self._each(_bytes(self.plan) - (self._idle & _only(least, ["activations"])) + results + code)
        )
        self._add(use, _bytes(other) - (_only(other, ["activations"]) & self._idle) + results, other)
        return other

    def add_sampling(self, work: Workload) -> Plan:
        """Its cache and temporaries use the memory of the activations, which do not exist yet."""

        def needed(other: Plan) -> Counter[str]:
            buffers = _only(other, ["buffers"]) - _only(self._own, ["buffers"])
            return (
                _only(other, ["cache", "activations", "logits"]) + buffers - self._idle - _only(self._own, ["logits"])
            )

        self._make_room(needed(self.planner.variants(work, self._own.places)[0]))
        room = Counter(self._own.budgets) - _bytes(self.plan) - _only(self._own, ["runtime"])
        variants = self.planner.variants(work, self._own.places)
        chosen = min([each for each in variants if needed(each) <= room] or variants[:1], key=lambda each: each.cost)
        self._add("sampling", needed(chosen), self.planner.timed(chosen, work))
        return chosen

    def add_earlier(self, use: str, other: Plan, steps: int) -> None:
        """A model that is gone before training starts. It does its work for so many steps."""
        self._added[use] = _bytes(other) - _bytes(self.plan)
        self._timed.append(lambda clock: clock.after(other.clock, steps) if other.clock else clock)

    @property
    def _idle(self) -> Counter[str]:
        return _only(self._own, ["activations"])

    def _add(self, use: str, sizes: Counter[str], other: Plan) -> None:
        self._added[use] = sizes
        self._timed.append(lambda clock: clock.with_each_step(other.clock) if other.clock else clock)

    def _make_room(self, sizes: Counter[str]) -> None:
        self._own = self.planner.plan(self.work, held=self._each(sum(self._added.values(), sizes)))

    def _each(self, sizes: Counter[str]) -> dict[str, int]:
        return {device: -(-size // self.processes) if device == HOST else size for device, size in sizes.items()}


def _only(plan: Plan, uses: Collection[str]) -> Counter[str]:
    return Counter({device: sum(sizes.get(use, 0) for use in uses) for device, sizes in plan.memory_by_use.items()})


def _bytes(plan: Plan) -> Counter[str]:
    return Counter(plan.peak_bytes) - _only(plan, _NOT_A_MODELS)
