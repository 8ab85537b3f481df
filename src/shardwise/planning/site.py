"""Where a model may run: the devices, their budgets and any device map."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

import torch

from shardwise.errors import ShardwiseError
from shardwise.group import Group
from shardwise.machine.capabilities import GPU
from shardwise.machine.cards import Card, cards_in
from shardwise.machine.devices import HOST, Hardware, device_name, identity_of, is_device_name, survey
from shardwise.model.spec import ModelSpec
from shardwise.options.model import ModelOptions
from shardwise.planning.device_map import read_device_map
from shardwise.planning.plan import DISK
from shardwise.sizes import GIB, format_size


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

    @property
    def imagined(self) -> dict[str, int]:
        return {f"{GPU}:{index}": card.usable_bytes for index, card in enumerate(self.cards)}

    @classmethod
    def of(
        cls,
        spec: ModelSpec,
        options: ModelOptions,
        group: Group,
        *,
        always_trace: bool = False,
        hardware: str | None = None,
    ) -> "Site":
        if options.device_map in ("auto", None):
            return cls(options, None, group, always_trace, cards_in(hardware))
        given = options.device_map
        if isinstance(given, torch.device | int) or is_device_name(str(given)):
            given = {"": given}  # as transformers reads it
        return cls(
            options, read_device_map(given, spec.skeleton(), spec.sources), group, always_trace, cards_in(hardware)
        )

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
        mapped = None
        if self.stores is not None:
            mapped = [store for store in dict.fromkeys(self.stores.values()) if store not in (HOST, DISK)]
        given, group = self.options.budgets(), self.group
        alone = survey(self.options.device, given, mapped, self.imagined, group.local_size, group.local_rank)
        count = len(alone.budgets) - 1
        if 0 < count < group.local_size and (count > 1 or group.launcher_bytes):
            raise ShardwiseError(
                f"{group.local_size} processes on this machine need an accelerator each, and there are {count}.\n"
                "Lower --processes, or use --device cpu."
            )
        if group.handle is not None:
            own = replace(alone, processes=group.local_size, rank=group.local_rank).compute
            used = group.gather([identity_of(device) for device in own if device != HOST])
            if shared := [each for each, users in Counter(chain.from_iterable(used)).items() if users > 1]:
                raise ShardwiseError(
                    f"Several processes would compute on {shared[0][1]}, and they need an accelerator each.\n"
                    "Leave out --device, give --max-memory for every accelerator, or start fewer processes."
                )
        # All plan from the same figures, so that they choose the same plan.
        runtime, budgets = max(group.gather(alone.runtime)), dict(alone.budgets)
        if HOST not in map(device_name, given):
            budgets[HOST] += (group.local_size - 1) * runtime + group.launcher_bytes
        least = [min(sizes) for sizes in zip(*group.gather(list(budgets.values())), strict=True)]
        budgets = dict(zip(budgets, least, strict=True))
        disk = self.options.disk_budget()
        return Hardware(budgets, runtime, {}, group.local_size, group.local_rank, group.launcher_bytes, disk)
