"""Decides where each block's keys and values lie, in a plan that gives the weights their room first."""

from dataclasses import replace
from pathlib import Path

from shardwise.machine.devices import HOST, Hardware
from shardwise.planning.costs import Costs
from shardwise.planning.placement import room_left
from shardwise.planning.plan import Places


def spilling_least(costs: Costs, hardware: Hardware, places: Places) -> Costs:
    """Takes the costs with everything on disk, and keeps what fits on its device or else on the host.

    The first blocks spill, so that a cache that is resized frees memory before it takes more. What the disk has no
    room for counts against the host.
    """
    facts, limit = costs.facts, costs.settings.limit
    if limit.cache is None or not limit.cache.spilled:
        return costs
    room, on_disk, spilled = room_left(costs, hardware, places), 0, dict[int, Path | None]()
    for unit in reversed(facts.structure.blocks):
        for cache in (each for each in facts.caches_of(unit) if each.layer in limit.cache.spilled):
            device, size = places[unit.name].computes, facts.paged_bytes(cache, limit.cache)
            of_all = size * hardware.processes
            if device != HOST and size <= room[device]:
                room[device] -= size
            elif of_all > room[HOST] and on_disk + of_all <= facts.disk_room:
                spilled[cache.layer], on_disk = facts.spill_folder, on_disk + of_all
            else:
                room[HOST] -= of_all
                spilled |= {} if device == HOST else {cache.layer: None}
    return costs.with_limit(replace(limit, cache=limit.cache._replace(spilled=spilled)))
