"""Places a mixture's experts in the room that the weights which every token uses have left."""

from collections.abc import Sequence
from dataclasses import replace

from shardwise.machine.devices import HOST
from shardwise.model.structure import Unit
from shardwise.planning.costs import Costs
from shardwise.planning.plan import DISK, Place, Places


def bytes_to_keep(unit: Unit) -> int:
    """For one expert of this block, in the cache."""
    return sum(-(-weight.held_bytes(widen=False) // weight.shape[0]) for weight in unit.experts.weights)


def place_experts(costs: Costs, places: Places, room: dict[str, int], processes: int) -> dict[str, Place]:
    """New places for the units that have experts. It takes what they use out of `room`.

    If a device cannot hold all of its blocks' experts, it keeps about as many of each block, because a few
    favourites in every block serve more tokens than all the experts of a few blocks.
    """
    mixtures = [unit for unit in costs.facts.structure.units if unit.experts.weights]
    found: dict[str, Place] = {}
    for device in dict.fromkeys(places[unit.name].computes for unit in mixtures):
        units = [unit for unit in mixtures if places[unit.name].computes == device]
        copies = processes if device == HOST else 1
        whole = copies * sum(costs.matrices(unit.experts, device) for unit in units)
        if whole <= max(room[device], 0):
            room[device] -= whole
            found |= {unit.name: places[unit.name].with_experts(device) for unit in units}
            continue
        for unit, kept in zip(units, _shares(units, max(room[device], 0) // copies), strict=True):
            room[device] -= copies * kept * bytes_to_keep(unit)
            size = processes * costs.matrices(unit.experts, HOST, resident=False)
            on_host = device != HOST and size <= max(room[HOST], 0)
            room[HOST] -= size * on_host
            found[unit.name] = replace(places[unit.name].with_experts(HOST if on_host else DISK), kept=kept)
    return found


def _shares(units: Sequence[Unit], room: int) -> list[int]:
    sizes = [bytes_to_keep(unit) for unit in units]
    even, left = divmod(room, sum(sizes))
    shares = []
    for unit, size in zip(units, sizes, strict=True):
        left -= size
        shares.append(min(even + (left >= 0), unit.experts.weights[0].shape[0]))
    return shares
