"""Where a model may run: the devices, their budgets and any device map."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

import torch

from shardwise.errors import ShardwiseError
from shardwise.machine import devices
from shardwise.machine.capabilities import GPU, capabilities
from shardwise.machine.cards import Card, cards_in
from shardwise.machine.devices import HOST, Hardware, Seat, device_name, identity_of, is_device_name, survey
from shardwise.machine.group import Group
from shardwise.model.spec import ModelSpec
from shardwise.options.model import ModelOptions
from shardwise.options.training import TrainOptions
from shardwise.planning.device_map import read_device_map
from shardwise.planning.plan import DISK
from shardwise.runtime.device_trial import fault_on
from shardwise.sizes import GIB, format_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Site:
    """Where a model may run: the devices, their budgets and any map that the user fixed."""

    options: ModelOptions
    stores: Mapping[str, str] | None
    group: Group
    always_trace: bool = False
    """Even for a job that plainly has room."""
    cards: tuple[Card, ...] = ()
    """The accelerators of another machine, to plan for instead of this one."""
    advises: bool = False
    """Whether each plan also names the change that would save most time, which takes several more searches."""

    @property
    def imagined(self) -> dict[str, int]:
        return {f"{GPU}:{index}": card.usable_bytes for index, card in enumerate(self.cards)}

    @classmethod
    def of(cls, spec: ModelSpec, options: ModelOptions, group: Group, *, hardware: str | None = None) -> "Site":
        given, stores = options.device_map, None
        if isinstance(given, torch.device | int) or is_device_name(str(given)):
            given = {"": given}  # as transformers reads it
        if given not in ("auto", None):
            stores = read_device_map(given, spec.skeleton(), spec.sources)
        elif not hardware:
            options = _with_default_device(spec, options, group)
        return cls(options, stores, group, cards=cards_in(hardware))

    def notes_on_cards(self, hardware: Hardware) -> Iterator[str]:
        """Where the options and the other machine do not go together."""
        if self.cards and hardware.compute == [HOST]:
            yield "This plan uses none of the cards, and its time is for a typical host."
        for (device, room), card in zip(self.imagined.items(), self.cards, strict=True):
            if hardware.budgets.get(device, 0) > card.gibibytes * GIB:
                yield f"The budget of {device} is more than that card has. It can give about {format_size(room)}."
        used = (card for device, card in zip(self.imagined, self.cards, strict=True) if device in hardware.budgets)
        if self.options.dtype == "bfloat16" and not all(card.bfloat16 for card in used):
            yield "A card has no bfloat16 arithmetic, so it is timed as float32. --dtype float16 is fast on it."

    def survey(self) -> Hardware:
        """Every process of the group must call this. All get the same figures, so that they choose the same plan."""
        mapped = None
        if self.stores is not None:
            mapped = [store for store in dict.fromkeys(self.stores.values()) if store not in (HOST, DISK)]
        given, group = self.options.budgets(), self.group
        alone = survey(self.options.device, given, mapped, self.imagined, _seat_in(group, self.options.device))
        _check_own_accelerators(alone, group)
        runtime, budgets = max(group.all_gather(alone.runtime)), dict(alone.budgets)
        if HOST not in map(device_name, given):
            budgets[HOST] += (group.local_size - 1) * runtime + group.launcher_bytes
        # Machines may have unequal numbers of processes, so it is the room for each process that is made equal.
        hosts = group.all_gather((budgets[HOST], group.local_size))
        budgets[HOST] = min(size * group.local_size // processes for size, processes in hosts)
        own = [device for device in alone.compute if device != HOST]
        for device, *sizes in zip(own, *group.all_gather([budgets[device] for device in own]), strict=True):
            budgets |= {each: min(budgets[each], *sizes) for each in alone.counterparts(device)}
        disk = self.options.disk_budget()
        return Hardware(budgets, runtime, {}, group.local_size, alone.seat, group.launcher_bytes, disk)


def _seat_in(group: Group, named: str | None) -> Seat:
    if group.handle is None:
        return Seat(group.local_rank, group.local_size)
    seen = [] if named == HOST else [identity_of(device) for device in devices.accelerators()]
    sharers = [rank for rank, theirs in enumerate(group.all_gather(seen)) if theirs == seen]
    return Seat(sharers.index(group.rank), len(sharers))


def _check_own_accelerators(hardware: Hardware, group: Group) -> None:
    count, own = len(hardware.budgets) - 1, [device for device in hardware.compute if device != HOST]
    if 0 < count < hardware.seat.size and (count > 1 or group.launcher_bytes):
        raise ShardwiseError(
            f"{hardware.seat.size} processes on this machine need an accelerator each, and there are {count}.\n"
            "Lower --processes, or use --device cpu."
        )
    if group.handle is None:
        return
    used = Counter(chain.from_iterable(group.all_gather([identity_of(device) for device in own])))
    if shared := [each for each, users in used.items() if users > 1]:
        raise ShardwiseError(
            f"Several processes would compute on {shared[0][1]}, and they need an accelerator each.\n"
            "Leave out --device, give --max-memory for every accelerator, or start fewer processes."
        )
    kinds = " and ".join(device.partition(":")[0] for device in hardware.compute)
    group.check_same({"devices": kinds}, "Give each process as many accelerators, or choose one with --device.")


def _with_default_device(spec: ModelSpec, options: ModelOptions, group: Group) -> ModelOptions:
    """Chooses the CPU if the options name no accelerator, and the one that is here fails with this model."""
    present = devices.accelerators()
    if options.device or set(map(device_name, options.budgets())) - {HOST} or not present:
        return options
    device = present[group.local_rank % len(present)]
    if capabilities(device).complete or not (fault := fault_on(device, spec, trains=isinstance(options, TrainOptions))):
        return options
    logger.warning("The CPU is used, because on %s %s. --device %s tries it anyway.", device, fault, device)
    return replace(options, device=HOST)
