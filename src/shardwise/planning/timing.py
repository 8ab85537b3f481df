"""A rough time for a job, from round figures for typical hardware. It only ranks plans."""

import math
from dataclasses import dataclass

from shardwise.machine.devices import HOST
from shardwise.planning.costs import Costs, ModelFacts
from shardwise.planning.placement import Places
from shardwise.planning.plan import DISK, Place
from shardwise.planning.workload import Generating, Training

_HOST_FLOPS, _ACCELERATOR_FLOPS = 2e11, 5e13
_HOST_LINK, _ACCELERATOR_LINK = 1e9, 4e10  # bytes a second between processes
_QUANTISED_A_SECOND = 5e7
_PACKING = 3  # a product of many rows reads its weight, writes it in another order, and reads that
_BLOCK_SECONDS = 3e-4  # of Python, in each pass


def _bytes_per_second(place: Place) -> float:
    if place.stored == DISK:
        return 5e9
    if place.streamed:
        return 1e10
    return 2.5e10 if place.computes == HOST else 1e12


@dataclass(frozen=True)
class Pace:
    """Of a layout, in seconds, whatever the work."""

    a_pass: float
    a_token: float
    on_host: bool


def pace_of(facts: ModelFacts, places: Places, *, widen: bool) -> Pace:
    on_host = all(place.computes == HOST for place in places.values())
    read = [unit for unit in facts.structure.units if not unit.lookup_only]
    a_pass = _BLOCK_SECONDS * len(facts.structure.blocks)
    for unit in read:
        place = places[unit.name]
        for weight in unit.weights:
            held = weight.held_bytes(widen and not place.streamed)
            # Without the C kernel, a narrow weight is written out wide and read again in every pass.
            widening = 5 if held < weight.held_bytes(True) and not (on_host and facts.has_kernels) else 1
            a_pass += held * widening / _bytes_per_second(place)
            if place.stored == DISK and weight.packed_bytes and weight.overhead:
                a_pass += weight.count / _QUANTISED_A_SECOND
    flops = 2 * sum(weight.count for unit in read for weight in unit.weights)
    return Pace(a_pass, flops / (_HOST_FLOPS if on_host else _ACCELERATOR_FLOPS), on_host)


def rough_seconds(costs: Costs, pace: Pace) -> float:
    work, settings, structure = costs.workload, costs.settings, costs.facts.structure
    a_pass, a_token = pace.a_pass, pace.a_token
    if isinstance(work, Generating):
        batches = math.ceil(work.prompts / settings.limit.prompts)
        chunks = math.ceil(settings.limit.prompts * work.length / settings.limit.tokens)
        tokens = work.prompts * (work.length + work.rows * work.new_tokens)
        return batches * (_PACKING * chunks + work.new_tokens) * a_pass + tokens * a_token
    passes = math.ceil(work.tokens / settings.limit.tokens)
    if not isinstance(work, Training):
        return _PACKING * passes * a_pass + work.tokens * a_token
    sharding = settings.sharding
    trained = sum(4 * weight.count for weight in structure.weights if weight.trained)
    sent = 2 * trained * (work.processes > 1)
    if sharding.stage == 3:  # the weights travel for forward and for backward, and the gradients once
        sent = passes * (8 * structure.parameters + trained) * (1 + 3 * sharding.offload)
    link = _HOST_LINK if pace.on_host else _ACCELERATOR_LINK
    return (3 + settings.checkpointing) * (passes * a_pass + work.tokens * a_token) + sent / link
