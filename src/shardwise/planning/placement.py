"""Puts units on devices: what fits stays, and the rest is streamed from the host or from disk."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardwise.machine.devices import HOST, Hardware
from shardwise.model.structure import Structure, Unit
from shardwise.planning.costs import Costs
from shardwise.planning.plan import DISK, Place, Places

_FRAGMENTATION = 1.08  # an accelerator's budget is for what its allocator reserves, not what tensors use
_Limit = tuple[Sequence[float], Sequence[float]]
"""Says what each run of units needs of something, and how much of it each device has."""


def memory_by_use(costs: Costs, hardware: Hardware, places: Places) -> dict[str, Counter[str]]:
    """Each device's peak bytes, by what they are used for."""
    computing = {place.computes for place in places.values()}
    uses = {device: costs.of_device(device) if device in computing else Counter() for device in hardware.budgets}
    for device in {place.computes for place in places.values() if place.streamed} - {HOST}:
        uses[device].update(costs.of_streaming())
    uses[HOST].update(costs.of_host(hardware.runtime, computing))
    for unit in costs.facts.structure.units:
        place = places[unit.name]
        uses[place.computes].update(costs.of_units[unit.name])
        for use, size in costs.sharded(unit).items():
            uses[HOST if use in costs.settings.sharding.offloaded else place.computes][use] += size
        for part, spot in ((unit.dense, place.of_dense), (unit.experts, place.of_experts)):
            if spot.stored != DISK:
                size = costs.matrices(part, spot.stored, resident=not spot.streamed)
                uses[spot.stored]["weights"] += size - int(spot.kept * size)
        uses[place.computes]["draft"] += costs.draft(unit) * place.of_dense.streamed
    for device, size in cache_bytes(costs.facts.structure, places).items():
        uses[device]["experts"] = size
    for device, stored in costs.of_stores(places).items():
        uses[device].update(stored)
    for device, size in hardware.held.items():
        uses[device]["inputs"] = size
    for device in computing - {HOST}:
        uses[device]["allocator"] = int(uses[device].total() * (_FRAGMENTATION - 1))
    for device in hardware.compute if hardware.compute != [HOST] else ():
        uses |= dict.fromkeys(hardware.counterparts(device), uses[device])
    uses[HOST] = Counter({item: size * hardware.processes for item, size in uses[HOST].items()})
    uses[HOST]["runtime"] += hardware.launcher
    return {device: +items for device, items in uses.items()}


def room_left(costs: Costs, hardware: Hardware, places: Places) -> dict[str, int]:
    uses = memory_by_use(costs, hardware, places).items()
    return {device: _usable(hardware, device) - items.total() + items["allocator"] for device, items in uses}


def place(costs: Costs, hardware: Hardware) -> Places:
    if costs.settings.limit.in_flight > 1:
        costs = costs.with_structure(costs.facts.structure.untied)
    units = costs.facts.structure.units
    computes = _assign_devices(costs, hardware)
    places = {unit.name: Place(DISK, computes[unit.name]) for unit in units}
    room = room_left(costs, hardware, places)
    for device in set(computes.values()) - {HOST}:
        weights = sum(costs.matrices(unit, device) for unit in units if computes[unit.name] == device)
        drafts = sum(costs.draft(unit) for unit in units if computes[unit.name] == device)
        if weights - drafts <= room[device] + (unneeded := costs.of_streaming().total()):  # nothing will be streamed
            room[device] += unneeded

    def keep(unit: Unit) -> None:
        device = computes[unit.name]
        for store in dict.fromkeys((device, HOST)):
            size = costs.matrices(unit, store, resident=store == device) - (costs.draft(unit) if store == device else 0)
            size *= hardware.processes if store == HOST else 1
            if size <= max(room[store], 0):
                room[store] -= size
                places[unit.name] = Place(store, device)
                break

    # Every token uses a dense matrix, only some use an expert, and each reads one row of an embedding.
    for unit in (unit for unit in units if not unit.lookup_only):
        keep(unit.dense)
    places.update(_place_experts(costs, places, room, hardware.processes))
    for unit in (unit for unit in units if unit.lookup_only):
        keep(unit)
    return costs.with_stores(places, room)


def _held_bytes(unit: Unit) -> int:
    return sum(weight.held_bytes(widen=False) for weight in unit.experts.weights)


def cache_bytes(structure: Structure, places: Places) -> Counter[str]:
    """The size of each device's cache of streamed experts. The host's always has a tile, for its reads to arrive in."""
    sizes = Counter[str]()
    for unit in structure.units:
        if unit.experts.weights and (place := places[unit.name].of_experts).streamed:
            sizes[place.computes] += int(place.kept * _held_bytes(unit))
    return sizes + Counter({HOST: structure.tile_bytes} if HOST in sizes else {})


def _place_experts(costs: Costs, places: Places, room: dict[str, int], processes: int) -> dict[str, Place]:
    """New places for the units that have experts. It takes what they use out of `room`.

    If a device cannot hold all of its blocks' experts, it keeps a share of each block's, because a few
    favourites in every block serve more tokens than all the experts of a few blocks.
    """
    mixtures = [unit for unit in costs.facts.structure.units if unit.experts.weights]
    found: dict[str, Place] = {}
    for device in dict.fromkeys(places[unit.name].computes for unit in mixtures):
        units = [unit for unit in mixtures if places[unit.name].computes == device]
        copies = processes if device == HOST else 1
        whole = copies * sum(costs.matrices(unit.experts, device) for unit in units)
        unneeded = copies * costs.facts.structure.tile_bytes if device == HOST else 0  # the smallest cache
        if whole <= max(room[device] + unneeded, 0):
            room[device] -= whole - unneeded
            found |= {unit.name: places[unit.name].with_experts(device) for unit in units}
            continue
        left = sum(map(_held_bytes, units))
        for unit in units:
            kept, count = min(max(room[device], 0) // copies / left, 1), unit.experts.weights[0].shape[0]
            kept = kept if device == HOST else int(kept * count) / count  # An accelerator keeps whole experts.
            room[device] -= copies * int(kept * _held_bytes(unit))
            left, size = left - _held_bytes(unit), costs.matrices(unit.experts, HOST, resident=False)
            size = processes * (size - int(kept * size))
            on_host = device != HOST and size <= max(room[HOST], 0)
            room[HOST] -= size * on_host
            found[unit.name] = replace(places[unit.name].with_experts(HOST if on_host else DISK), kept=kept)
    return found


def _usable(hardware: Hardware, device: str) -> int:
    if device == HOST:
        return hardware.budgets[HOST]
    return int(min(hardware.budgets[each] for each in hardware.counterparts(device)) / _FRAGMENTATION)


def _assign_devices(costs: Costs, hardware: Hardware) -> dict[str, str]:
    """Gives each device a range of consecutive blocks.

    Devices that take turns are filled one after another. With micro-batches in flight, each gets as much time's work.
    If not everything fits, each gets blocks in proportion to its free memory, so that all of that is used.
    """
    structure, devices, limit = costs.facts.structure, [*hardware.speeds] or hardware.compute, costs.settings.limit
    if len(devices) == 1 or costs.settings.sharding.stage:
        return {unit.name: devices[0] for unit in structure.units}
    head = [unit for unit in structure.units if unit.modules == (structure.head,)]
    around = [unit for unit in structure.units if unit.stack is None and unit not in head]
    runs = [around, *([unit] for unit in (*structure.blocks, *head))]
    room = [max(_usable(hardware, device) - costs.of_device(device).total(), 0) for device in devices]
    least = [sum(costs.of_units[unit.name].total() for unit in run) for run in runs]
    whole = [own + sum(costs.matrices(unit, devices[0]) for unit in run) for own, run in zip(least, runs, strict=True)]
    shares, alone = limit.length_shares if structure.encoder else (1, 1), (*structure.blocks, *head)
    work = [0, *(shares[not structure.in_encoder(unit)] * sum(w.active_count for w in unit.weights) for unit in alone)]
    chosen = _evenly(work, [*hardware.speeds.values()], (whole, room)) if limit.in_flight > 1 else _fill((whole, room))
    chosen = chosen or _evenly(whole, room, (least, room)) or [0] * len(runs)
    return {unit.name: devices[index] for run, index in zip(runs, chosen, strict=True) for unit in run}


def _fill(*limits: _Limit) -> list[int] | None:
    """Returns the index of the device for each run, filling one after another. None means that they do not fit."""
    chosen, device, first = list[int](), 0, 0
    for run in range(len(limits[0][0])):
        while any(sum(needs[first : run + 1]) > room[device] for needs, room in limits):
            device, first = device + 1, run
            if device == len(limits[0][1]):
                return None
        chosen.append(device)
    return chosen


def _evenly(loads: Sequence[float], shares: Sequence[float], limit: _Limit) -> list[int] | None:
    """Finds by bisection the placement within the `limit` in which the greatest load for a device's share is least."""
    low, high, best = 0.0, 2 * sum(loads) / min(filter(None, shares), default=1), _fill(limit)
    while best and high - low > high / 256:
        middle = (low + high) / 2
        if found := _fill(limit, (loads, [middle * share for share in shares])):
            high, best = middle, found
        else:
            low = middle
    return best
