"""The rough speed of a layout, from round figures for typical hardware. It only ranks plans."""

from dataclasses import dataclass

from shardwise.machine.devices import HOST
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import DISK, Place, Places

_HOST_FLOPS, _ACCELERATOR_FLOPS = 2e11, 5e13
_QUANTISED_A_SECOND = 5e7
REPACKING = 3  # a product of many rows reads its weight, writes it in another order, and reads that
_BLOCK_SECONDS = 3e-4  # of Python, in each pass


def _bytes_per_second(place: Place) -> float:
    if place.stored == DISK:
        return 5e9
    if place.streamed:
        return 1e10
    return 2.5e10 if place.computes == HOST else 1e12


@dataclass(frozen=True)
class Pace:
    """The seconds that a layout takes for each pass and for each token, whatever the work."""

    per_pass: float
    per_token: float
    on_host: bool


def pace_of(facts: ModelFacts, places: Places, *, widen: bool) -> Pace:
    on_host = all(place.computes == HOST for place in places.values())
    read = [unit for unit in facts.structure.units if not unit.lookup_only]
    per_pass = _BLOCK_SECONDS * len(facts.structure.blocks)
    for unit in read:
        place = places[unit.name]
        for weight in unit.weights:
            held = weight.held_bytes(widen and not place.streamed)
            # Without the C kernel, a narrow weight is written out wide and read again in every pass.
            widening = 5 if held < weight.held_bytes(True) and not (on_host and facts.has_kernels) else 1
            per_pass += held * widening / _bytes_per_second(place)
            if place.stored == DISK and weight.packed_bytes and weight.overhead:
                per_pass += weight.count / _QUANTISED_A_SECOND
    flops = 2 * sum(weight.count for unit in read for weight in unit.weights)
    return Pace(per_pass, flops / (_HOST_FLOPS if on_host else _ACCELERATOR_FLOPS), on_host)
