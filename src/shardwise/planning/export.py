"""The memory and disk of an export, which converts and writes one tile of one tensor at a time on the host."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from shardwise.errors import ShardwiseError
from shardwise.machine import disks
from shardwise.machine.allocator import HUGE_PAGE
from shardwise.machine.devices import HOST
from shardwise.machine.group import Group
from shardwise.machine.rates import MeasuredRates, Resource
from shardwise.model.quantise import as_stored
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import find_structure
from shardwise.options.model import ModelOptions
from shardwise.planning.demand import Demand
from shardwise.planning.plan import DISK, Place, Plan, RunSettings, shortfall
from shardwise.planning.planner import DoesNotFit
from shardwise.planning.site import Site
from shardwise.runtime.runner import BatchLimit
from shardwise.sizes import MIB, format_size
from shardwise.weights.sources import TILE_BYTES, TensorSource, Transposed

_LIBRARY_CODE = 40 * MIB  # pages of torch's libraries that the first conversion touches
_TOKENIZER_BYTES = 512  # for each token, while the tokenizer is saved
_TILES = 4  # one as read and as converted, the one before it, and a temporary
_PACKED_COPIES = 3  # the last quantised matrix, the next, and the part of it that is being written
_VARIATION = 16 * MIB  # of the runtime's size, from one start to the next


def plan_export(spec: ModelSpec, written: Mapping[str, TensorSource], options: ModelOptions) -> Plan:
    """Call it once the model is open, as it measures what the process holds. It raises DoesNotFit."""
    structure = find_structure(spec.skeleton(), spec.sources)
    hardware = Site(replace(options, device=HOST), None, Group()).survey()
    sources = [*spec.sources.values(), *written.values()]
    held = (each for source in sources for each in source.walk() if as_stored(each) or isinstance(each, Transposed))
    packed = max((each.packed_bytes or 0 for each in held), default=0)  # the others are read by rows
    uses = {
        "runtime": hardware.runtime + _LIBRARY_CODE + _TOKENIZER_BYTES * structure.vocabulary,
        "buffers": max(map(_writing_bytes, sources)) + _PACKED_COPIES * packed + 4 * HUGE_PAGE,
    }
    places = {unit.name: Place(DISK, HOST) for unit in structure.units}
    demand = Demand(({Resource("working file", size=math.inf): 4 * structure.parameters},))
    settings, rates = RunSettings(BatchLimit(tokens=0)), MeasuredRates(hardware.budgets)
    plan = Plan(structure.parameters, places, settings, {HOST: uses}, hardware.budgets, demand=demand, rates=rates)
    if not plan.fits:
        fix = f"--max-memory {HOST}={math.ceil((plan.peak_bytes[HOST] + _VARIATION) / (16 * MIB)) * 16}MiB"
        raise DoesNotFit(f"{spec.name} needs {shortfall(plan)}.\nRaise it with {fix}.", plan, (fix,))
    return plan


def check_room(folder: Path, needed: int, flag: str, with_flag: int, *, merges: bool) -> None:
    """Refuses an export that the disk cannot hold, and offers the `flag` if that makes it smaller."""
    if needed <= (free := disks.free_disk_space(folder)):
        return
    remedy = "Free some space, or name a folder on another disk."
    if with_flag < needed:
        remedy += f" With {flag} it takes {format_size(with_flag)}."
    if merges:
        remedy += " An adapter also works as MODEL without being merged, as `train --no-merge` leaves it."
    raise ShardwiseError(
        f"This export needs {format_size(needed)} of disk in {folder}, and {format_size(free)} is free.\n{remedy}"
    )


def _writing_bytes(source: TensorSource) -> int:
    row = 4 * math.prod(source.shape[1:])
    return source.overhead + _TILES * min(max(TILE_BYTES, row), source.length * row)
