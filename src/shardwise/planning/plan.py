"""A plan: where each part of a model is stored and computes, and what each device then holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardwise.machine.rates import TYPICAL, Rates
from shardwise.model.structure import Structure, Weight
from shardwise.planning.demand import Demand
from shardwise.runtime.runner import BatchLimit
from shardwise.sizes import format_size

DISK = "disk"


class Tiers(NamedTuple):
    """Where a unit's trained matrices, their gradients and their optimizer state are stored."""

    weights: str
    gradients: str
    optimizer: str


@dataclass(frozen=True)
class Place:
    stored: str
    computes: str
    experts: str | None = None
    """Where a block's frozen experts are stored, if not with the rest of it."""
    kept: float = field(default=0, compare=False)
    """The share of streamed experts that the device's cache has room for. Changing this moves no weight."""
    trained: Tiers | None = None
    """For a plan that offloads. None, as in a device map, means that all three are where the unit is stored."""

    @property
    def tiers(self) -> Tiers:
        return self.trained or Tiers(self.stored, self.stored, self.stored)

    @property
    def streamed(self) -> bool:
        return self.stored != self.computes or self.experts is not None

    @property
    def of_dense(self) -> "Place":
        return replace(self, experts=None, kept=0) if self.experts or self.kept else self

    @property
    def of_experts(self) -> "Place":
        return replace(self, stored=self.experts, experts=None) if self.experts else self

    def of(self, weight: Weight) -> "Place":
        return self.of_experts if weight.active_experts and not weight.trained else self.of_dense

    def with_experts(self, stored: str) -> "Place":
        return replace(self, experts=None if stored == self.stored else stored)


Places = Mapping[str, Place]
"""Maps a unit's name to its place."""


def as_placed(structure: Structure, places: Places) -> Structure:
    """A tied head that computes apart from its embedding has its own copy, so that no pass returns to that device."""
    head = places.get(str(structure.head))
    tied = (places[unit.name] for unit in structure.units if structure.head in unit.modules)
    return structure.untied if head and head.computes != next(tied, head).computes else structure


@dataclass(frozen=True)
class Sharding:
    """How the processes of a training job divide its weights, gradients and optimizer state."""

    trainer: str
    stage: int = 0
    """As in ZeRO: from 1 the optimizer's state is divided, from 2 the gradients, and at 3 the weights."""
    offloaded: tuple[str, ...] = ()
    """Which of "weights", "gradients" and "optimizer" have their shards on the host."""
    buffer_bytes: int = 0
    """Of the trainer's communication buckets, and of the weights that it gathers early or keeps whole."""


SINGLE, DDP = Sharding("single"), Sharding("ddp")
FSDP, FSDP_OFFLOADED = Sharding("fsdp", 3), Sharding("fsdp", 3, ("weights", "gradients", "optimizer"))


@dataclass(frozen=True)
class RunSettings:
    """How a job is run. None of this changes its result."""

    limit: BatchLimit
    checkpointing: bool = False
    widen: bool = False
    """Hold resident weights in the arithmetic's dtype even if the file's is narrower."""
    sharding: Sharding = SINGLE
    offloading: bool = False
    """Trained matrices are kept in their unit's tiers. Otherwise they are on its device, wherever the rest is."""
    inputs_on: str | None = None
    """With checkpointing, the host or the disk, if the blocks' inputs wait there for backward."""


@dataclass(frozen=True)
class DiskUse:
    """What training, or a spilled KV cache, asks of the disk."""

    working_bytes: int = 0
    """The size of one process's working file."""
    written_bytes: int = 0
    """What each step writes to that file."""
    updated_bytes: int = 0
    """What each update reads from that file and writes to it."""
    processes: int = 1
    """How many processes on this machine have such a file."""
    budget: int | None = None
    """The user's limit on all those files together."""
    checkpoint_bytes: int = 0
    saved_bytes: int = 0
    """The most that checkpoints and the result add to the output folder."""
    has_room: bool = True
    """Whether the file systems have that much free."""

    @property
    def all_working_bytes(self) -> int:
        return self.working_bytes * self.processes


@dataclass(frozen=True)
class Plan:
    """Only `fits`, `parameters`, `strategy`, `peak_bytes`, `disk_bytes`, `device_map` and `seconds` are public."""

    parameters: int
    places: Mapping[str, Place]
    """Maps each module's name to its place."""
    settings: RunSettings
    memory_by_use: Mapping[str, Mapping[str, int]]
    """For each device, bytes by purpose."""
    budgets: Mapping[str, int]
    cost: float = 0
    """The seconds by which a search ranked this plan."""
    traced: bool = True
    """Whether the activations were traced, rather than given a generous upper bound."""
    release_freed: bool = True
    """Whether freed memory must go back to the system at once."""
    notes: tuple[str, ...] = ()
    rejected: tuple[str, ...] = ()
    """Why each other kind of plan was rejected."""
    expert_modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By block, the modules that hold its frozen experts."""
    active_parameters: int | None = None
    """How many parameters one token uses."""
    unused: str | None = None
    """A warning that this plan leaves out something that the user asked for."""
    disk: DiskUse = DiskUse()
    moved: Mapping[str, int] = field(default_factory=dict)
    """The bytes of offloaded state that a pass moves to and from the host and the disk."""
    demand: Demand = field(default_factory=Demand)
    rates: Rates = TYPICAL
    """The rates of the machine that the plan is for."""
    seconds: float = 0
    """The expected time of the work, without start-up, loading and saving. Until `timed`, it is for typical rates."""
    host_rows: int = 0
    """Up to this many rows, the host multiplies by a matrix that it holds for an accelerator. More cross the link."""
    advice: str | None = None
    """The one change that would save most time, if the site asked for that."""

    def timed(self) -> "Plan":
        """The same plan with its time on its own machine. Measuring that may take a second."""
        return replace(self, seconds=self.demand.seconds(self.rates))

    @property
    def peak_bytes(self) -> dict[str, int]:
        return {device: sum(uses.values()) for device, uses in self.memory_by_use.items()}

    @property
    def disk_bytes(self) -> int:
        """The most that a run adds to the disk, in working files, checkpoints and its result."""
        return self.disk.all_working_bytes + self.disk.saved_bytes

    @property
    def over_budget(self) -> dict[str, tuple[int, int]]:
        """The need and the budget of each device that has too little, and of the disk if the working files do."""
        needs = {device: (peak, self.budgets[device]) for device, peak in self.peak_bytes.items()}
        if self.disk.budget is not None:
            needs[DISK] = self.disk.all_working_bytes, self.disk.budget
        return {name: (need, budget) for name, (need, budget) in needs.items() if need > budget}

    @property
    def fits(self) -> bool:
        return self.disk.has_room and not self.over_budget

    @property
    def device_map(self) -> dict[str, str]:
        """Says where each module is stored, in Accelerate's form."""
        stores = {}
        for name, place in self.places.items():
            stores[name] = place.stored
            if place.experts:
                stores |= dict.fromkeys(self.expert_modules.get(name, ()), place.experts)
        return stores

    @property
    def first_device(self) -> str:
        """The first device that computes."""
        return next(iter(self.places.values())).computes

    @property
    def strategy(self) -> str:
        if self.settings.sharding != SINGLE:
            return self.settings.sharding.trainer
        split = len({place.computes for place in self.places.values()}) > 1
        streamed = self.settings.offloading or any(place.streamed for place in self.places.values())
        return "+".join(["split"] * split + ["streamed"] * streamed) or "resident"

    @property
    def spills(self) -> bool:
        return bool(self.settings.limit.cache and self.settings.limit.cache.spilled)

    @property
    def holds_all(self) -> bool:
        """Whether the weights and any KV cache stay on the devices that compute."""
        return "streamed" not in self.strategy and not self.spills

    @property
    def kind(self) -> str:
        settings = self.settings
        extras = ["offload"] if settings.sharding.offloaded or settings.offloading else []
        extras += ["a spilled cache"] if self.spills else []
        if settings.checkpointing:
            extras.append("gradient checkpointing" + (f" to {settings.inputs_on}" if settings.inputs_on else ""))
        extras += ["tiles"] if settings.limit.tile else []
        extras += ["micro-batches in flight"] if settings.limit.in_flight > 1 else []
        return f"{self.strategy} with {' and '.join(extras)}" if extras else self.strategy

    @property
    def has_room_to_spare(self) -> bool:
        """Whether so much memory is free that a more exact forecast would not change the plan."""
        spare = all(
            peak + 4 * self.memory_by_use[device].get("activations", 0) <= self.budgets[device]
            for device, peak in self.peak_bytes.items()
        )
        return spare and not self.release_freed

    def summary(self) -> dict[str, Any]:
        names = ("fits", "parameters", "strategy", "peak_bytes", "device_map", "seconds")
        trains = self.disk.checkpoint_bytes > 0
        return {name: getattr(self, name) for name in names} | ({"disk_bytes": self.disk_bytes} if trains else {})

    def __repr__(self) -> str:
        peaks = ", ".join(f"{format_size(peak)} on {device}" for device, peak in self.peak_bytes.items())
        return f"Plan({self.strategy}, {peaks})"


def shortfall(plan: Plan) -> str:
    """Says what a plan that does not fit needs on each device, and what the budget is."""
    short, uses = plan.over_budget, plan.memory_by_use
    first = next(iter(short))
    alike = [device for device in short if uses.get(device) == uses.get(first)]
    names = {first: f"each of {len(alike)} accelerators" if alike[1:] else first}
    names |= {device: device for device in short if device not in alike}
    return "; and ".join(
        f"{format_size(short[device][0])} on {name} for this job, and the budget is {format_size(short[device][1])}"
        for device, name in names.items()
    )
