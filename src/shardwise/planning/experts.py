"""Places a mixture's experts in the room that the weights which every token uses have left."""

from collections import Counter
from dataclasses import replace

from shardwise.machine.devices import HOST
from shardwise.model.structure import Structure, Unit
from shardwise.planning.costs import Costs
from shardwise.planning.plan import DISK, Place, Places


def _held_bytes(unit: Unit) -> int:
    return sum(weight.held_bytes(widen=False) for weight in unit.experts.weights)


def cache_bytes(structure: Structure, places: Places) -> Counter[str]:
    """The size of each device's cache of streamed experts. The host's always has a tile, for its reads to arrive in."""
    sizes = Counter[str]()
    for unit in structure.units:
        if unit.experts.weights and (place := places[unit.name].of_experts).streamed:
            sizes[place.computes] += int(place.kept * _held_bytes(unit))
    return sizes + Counter({HOST: structure.tile_bytes} if HOST in sizes else {})


def place_experts(costs: Costs, places: Places, room: dict[str, int], processes: int) -> dict[str, Place]:
    """New places for the units that have experts. It takes what they use out of `room`.

    If a device cannot hold all of its blocks' experts, it streams them all through one cache, because a few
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
        kept = min(max(room[device], 0) // copies / sum(map(_held_bytes, units)), 1)
        for unit in units:
            room[device] -= copies * int(kept * _held_bytes(unit))
            size = processes * costs.matrices(unit.experts, HOST, resident=False)
            on_host = device != HOST and size <= max(room[HOST], 0)
            room[HOST] -= size * on_host
            found[unit.name] = replace(places[unit.name].with_experts(HOST if on_host else DISK), kept=kept)
    return found
