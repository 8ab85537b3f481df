"""Says where a model may run: the devices, their budgets, and any map in Accelerate's or `parallelize()`'s form."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from shardwise.compat import Model
from shardwise.errors import ShardwiseError, did_you_mean, some_of
from shardwise.machine import devices, disks
from shardwise.machine.capabilities import GPU, capabilities
from shardwise.machine.cards import Card, cards_in
from shardwise.machine.devices import HOST, Hardware, device_name, identity_of, is_device_name, survey
from shardwise.machine.group import Group
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure, Unit, find_structure
from shardwise.options.files import json_file
from shardwise.options.model import CacheOptions, ModelOptions
from shardwise.options.training import TrainOptions
from shardwise.planning.plan import DISK, Place, Places
from shardwise.runtime.miniature import fault_on
from shardwise.sizes import GIB, format_size
from shardwise.weights.sources import TensorSource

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

    def for_cache(self) -> dict[str, Any]:
        """Returns the facts that say how a KV cache is stored, if the command has options for that."""
        if not isinstance(options := self.options, CacheOptions):
            return {}
        folder = Path(options.offload_folder or os.environ.get("TMPDIR") or "/var/tmp").expanduser().absolute()
        if (problem := disks.unfit_for_offloading(folder)) and options.offload_folder and not self.cards:
            raise ShardwiseError(problem)
        room = math.inf if self.cards else 0 if problem else disks.free_disk_space(folder)
        return {"quantised_cache": options.kv_cache_dtype == "int8", "spill_folder": folder, "disk_room": room}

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


def _seat_in(group: Group, named: str | None) -> Group:
    if group.handle is None:
        return Group(group.local_rank, group.local_size)
    seen = [] if named == HOST else [identity_of(device) for device in devices.accelerators()]
    sharers = [rank for rank, theirs in enumerate(group.all_gather(seen)) if theirs == seen]
    return Group(sharers.index(group.rank), len(sharers))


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


def read_device_map(
    given: str | Path | Mapping[Any, Any], model: Model, sources: Mapping[str, TensorSource]
) -> dict[str, str]:
    """Where each unit is stored, and under the name of their first module any experts that are stored apart."""
    structure = find_structure(model, sources)
    names = [*dict(model.named_modules(remove_duplicate=False)), *dict(model.named_buffers()), *sources]
    if not isinstance(given, Mapping | str | os.PathLike):
        raise _not_a_map(f"--device-map is a {type(given).__name__}")
    entries = list(given.items()) if isinstance(given, Mapping) else _read_file(Path(given))
    for key, value in entries:
        parts = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(part, Mapping | list | tuple) for part in parts):
            raise _not_a_map(f"The value for '{key}' is nested")
    if entries and all(isinstance(value, list | tuple | range) for _, value in entries):
        return _from_block_numbers(entries, structure)
    stores: dict[str, str] = {}
    for key, value in entries:
        if key not in names:
            raise ShardwiseError(
                f"The device map names '{key}', which this model does not have.{did_you_mean(str(key), names)}"
            )
        if key in stores:
            raise ShardwiseError(f"The device map names {key} twice. Give it one device.")
        stores[key] = DISK if value == DISK else device_name(value)
    found = {unit.name: _store_of(_around_experts(unit), stores) for unit in structure.units}
    for unit in (unit for unit in structure.units if unit.experts.weights):
        if (store := _store_of(unit.experts, stores)) is None:
            found[unit.name] = None
        elif store != found[unit.name]:
            found[unit.experts.name] = store
    if missing := [unit.name for unit in structure.units if unit.weights and found[unit.name] is None]:
        raise ShardwiseError(f"The device map leaves out {some_of(missing)}. Give each a device, cpu or disk.")
    first = next(store for store in found.values() if store)
    return {name: store or first for name, store in found.items()}


def _read_file(path: Path) -> list[tuple[Any, Any]]:
    with json_file(path, "device map", "Give auto, or a JSON file.", 4, tuple) as entries:  # a repeated key is kept
        if not isinstance(entries, tuple) or any(isinstance(value, tuple) for _, value in entries):
            raise _not_a_map(f"{path} is not a flat JSON object")
        return list(entries)


def _not_a_map(cause: str) -> ShardwiseError:
    return ShardwiseError(f'{cause}, so it is not a device map. Write one like {{"transformer.h.3": "disk", ...}}.')


def _within(name: str, key: str) -> bool:
    return key in ("", name) or name.startswith(f"{key}.")


def _around_experts(unit: Unit) -> Unit:
    """The small tensors beside the stacks, such as their biases, stay with the block wherever the experts go."""
    modules = unit.experts.modules
    return replace(unit, weights=tuple(w for w in unit.weights if not any(_within(w.names[0], m) for m in modules)))


def _store_of(unit: Unit, stores: Mapping[str, str]) -> str | None:
    """The most specific key wins. Tied modules follow the first, as they are one storage."""
    chosen = []
    for module in unit.modules:
        inside = [name for weight in unit.weights for name in weight.names if _within(name, module)]
        keys = [
            max((key for key in stores if _within(name, key)), key=len, default=None) for name in inside or [module]
        ]
        found = {None if key is None else stores[key] for key in keys}
        if len(found) > 1:
            raise ShardwiseError(
                f"The device map cuts {module} into parts, or leaves a part out. Give all of it one device."
            )
        chosen += [store for store in found if store is not None]
    if len(set(chosen)) > 1:
        logger.warning("%s share a weight, so they are kept together on %s.", some_of(unit.modules, 4), chosen[0])
    return chosen[0] if chosen else None


def _from_block_numbers(entries: list[tuple[Any, Any]], structure: Structure) -> dict[str, str]:
    numbers = {unit.name: int(unit.name.rpartition(".")[2]) for unit in structure.blocks}
    stores: dict[int, str] = {}
    for device, blocks in entries:
        for block in blocks:
            if type(block) is not int or block not in numbers.values():
                raise ShardwiseError(
                    f"The device map names block {block!r}, and this model has blocks 0 to {max(numbers.values())}."
                )
            if block in stores:
                raise ShardwiseError(f"The device map names block {block} twice. Give it one device.")
            stores[block] = DISK if device == DISK else device_name(device)
    if missing := sorted(set(numbers.values()) - set(stores)):
        raise ShardwiseError(f"The device map leaves out block {some_of(missing)}. Give each block a device.")
    return {unit.name: stores[numbers.get(unit.name, 0)] for unit in structure.units}


def places_of(stores: Mapping[str, str], structure: Structure, devices: list[str]) -> Places:
    """As in Accelerate, what is stored on the host or on disk computes on an accelerator, if there is one."""
    if foreign := {store for store in stores.values() if store not in (*devices, HOST, DISK)}:
        raise ShardwiseError(f"The device map uses {some_of(foreign)}, which --device rules out. Drop one of them.")
    places: dict[str, Place] = {}
    device = next((store for store in stores.values() if store in devices), devices[0])
    for unit in structure.units:
        store = stores[unit.name]
        device = store if store in devices else device
        experts = stores.get(unit.experts.name, store) if unit.experts.weights else store
        device = experts if experts in devices and store not in devices else device
        places[unit.name] = Place(store, device).with_experts(experts)
        if experts not in (device, HOST, DISK):
            raise ShardwiseError(
                f"The device map puts {unit.name} on {device} and its experts on {experts}.\n"
                "Put the experts with their block, or on cpu or disk."
            )
    if cut := stores.keys() - places.keys() - {name for unit in structure.units for name in unit.experts.modules}:
        raise ShardwiseError(f"The device map cuts {some_of(sorted(cut))} from its block. Give all of it one device.")
    home = places[next(unit.name for unit in structure.units if not unit.loose)].computes
    return places | {unit.name: Place(home, home) for unit in structure.units if unit.loose}
