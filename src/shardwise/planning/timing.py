"""The rough speed of a layout, from round figures for typical hardware. It only ranks plans."""

from dataclasses import dataclass
from functools import cache, partial

from shardwise.machine.devices import HOST
from shardwise.machine.rates import TYPICAL, Rates
from shardwise.model.structure import Weight
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import DISK, Place, Places

_QUANTISED_A_SECOND = 5e7
REPACKING = 3  # a product of many rows reads its weight, writes it in another order, and reads that
_BLOCK_SECONDS = 3e-4  # of Python, in each pass
_EXPERT_SECONDS = 3e-5  # of Python, for each expert's matrix


def _bytes_per_second(place: Place, rates: Rates, on_disk: int) -> float:
    if not place.streamed:
        return rates.memory(place.computes)
    stages = [rates.storage(on_disk)] if place.stored == DISK else []
    return min(stages + ([] if place.computes == HOST else [rates.link(place.computes)]))


def streamed_bytes(facts: ModelFacts, places: Places, store: str | None = None) -> int:
    """What a pass of many tokens reads from this store, or from any but the device that computes."""
    read = ((unit, weight) for unit in facts.structure.units if not unit.lookup_only for weight in unit.weights)
    return sum(
        weight.held_bytes(widen=False)
        for unit, weight in read
        if (place := places[unit.name].of(weight)).streamed and store in (None, place.stored)
    )


@dataclass(frozen=True)
class Pace:
    """The seconds that a layout takes for each pass and for each token, whatever the work."""

    per_pass: float
    """With enough tokens to use every expert."""
    per_token: float
    on_host: bool
    of_experts: float = 0
    """The part of `per_pass` that experts take."""
    active_share: float = 1
    """The share of the experts that one token uses."""

    def pass_of(self, tokens: int) -> float:
        """A pass of few tokens reads only the experts that they choose."""
        return self.per_pass - self.of_experts * (1 - self.active_share) ** tokens


def pace_of(facts: ModelFacts, places: Places, *, widen: bool, rates: Rates = TYPICAL) -> Pace:
    rate_of = cache(
        partial(_bytes_per_second, rates=rates, on_disk=0 if rates is TYPICAL else streamed_bytes(facts, places, DISK))
    )
    on_host = all(place.computes == HOST for place in places.values())
    read = [unit for unit in facts.structure.units if not unit.lookup_only]

    def reading(weight: Weight, place: Place, *, widened: bool) -> float:
        held = weight.held_bytes(widened)
        # Without the C kernel, a narrow weight is written out wide and read again in every pass.
        widening = 5 if held < weight.held_bytes(True) and not (on_host and facts.has_kernels) else 1
        quantising = place.stored == DISK and bool(weight.packed_bytes and weight.overhead)
        return held * widening / rate_of(place) + quantising * weight.count / _QUANTISED_A_SECOND

    dense, of_experts, active_share = _BLOCK_SECONDS * len(facts.structure.blocks), 0.0, 1.0
    for unit in read:
        for weight in unit.weights:
            place = places[unit.name].of(weight)
            seconds = reading(weight, place, widened=widen and not place.streamed)
            if weight.active_experts:
                experts, cached = weight.shape[0], reading(weight, Place(place.computes, place.computes), widened=False)
                of_experts += seconds + (cached - seconds) * place.kept / experts + _EXPERT_SECONDS * experts
                active_share = weight.active_experts / experts
            else:
                dense += seconds
    flops = 2 * sum(weight.active_count for unit in read for weight in unit.weights)
    per_token = flops / rates.arithmetic(places[read[-1].name].computes, facts.dtype)
    return Pace(dense + of_experts, per_token, on_host, of_experts, active_share)
