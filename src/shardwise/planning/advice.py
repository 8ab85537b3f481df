"""What to tell a user whose job does not fit. Every change offered has been planned, and fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch

from shardwise.machine.devices import HOST, Hardware
from shardwise.model.structure import Structure, Unit, Weight
from shardwise.planning.costs import ModelFacts
from shardwise.planning.plan import Plan
from shardwise.planning.workload import Generating, Scoring, Training, Workload
from shardwise.sizes import KIB, MIB, format_size
from shardwise.weights.bitsandbytes import Scheme
from shardwise.weights.quantised import QUANTISING_BYTES

Replan = Callable[[ModelFacts, Hardware, Workload], Plan]
Cuttable = TypeVar("Cuttable", bound=Scoring | Training)

FOUR_BITS = "--load-in-4bit"
_LORA_RANK = 16
_BITSANDBYTES_CODE = 16 * MIB
_PEFT_CODE = 96 * MIB
_VARIATION = 16 * MIB  # of the runtime's size, from one start to the next
_SHORTEST = 32


def shortfall(plan: Plan) -> str:
    short = [device for device, peak in plan.peak_bytes.items() if peak > plan.budgets[device]]
    alike = [device for device in short if plan.memory_by_use[device] == plan.memory_by_use[short[0]]]
    named = [(short[0], f"each of {len(alike)} accelerators" if alike[1:] else short[0])]
    named += [(device, device) for device in short if device not in alike]
    return "; and ".join(
        f"{format_size(plan.peak_bytes[device])} on {name} for this job, and the budget is "
        f"{format_size(plan.budgets[device])}"
        for device, name in named
    )


def larger_budgets(plan: Plan, replan: Replan, facts: ModelFacts, hardware: Hardware, work: Workload) -> str:
    budgets = dict(hardware.budgets)
    while not plan.fits:
        for device, peak in plan.peak_bytes.items():
            if peak > budgets[device]:
                step = 16 * MIB if peak > 64 * MIB else KIB
                budgets[device] = ((peak + _VARIATION * hardware.processes * (device == HOST)) // step + 1) * step
        plan = replan(facts, replace(hardware, budgets=budgets), work)
    raised = [device for device in budgets if budgets[device] != hardware.budgets[device]]
    if raised != [HOST]:  # naming one accelerator would rule out the others
        raised = [device for device in budgets if device in raised or device != HOST]
    sizes = {device: f"{size // KIB}KiB" if size % MIB else f"{size // MIB}MiB" for device, size in budgets.items()}
    return " ".join(f"--max-memory {device}={sizes[device]}" for device in raised)


def smaller_jobs(replan: Replan, facts: ModelFacts, hardware: Hardware, work: Workload) -> Iterator[tuple[str, Plan]]:
    """For each kind of change, the flags for the least of it that fits."""
    for kind in _changes(facts, work):
        for flags, changed, workload in kind:
            extra = _VARIATION + _PEFT_CODE * ("--lora-rank" in flags) + _BITSANDBYTES_CODE * (FOUR_BITS in flags)
            plan = replan(changed, replace(hardware, runtime=hardware.runtime + extra), workload)
            if plan.fits:
                yield flags, plan
                break


def _halvings(number: int, least: int) -> list[int]:
    return [smaller for shift in range(1, 6) if (smaller := number >> shift) >= least]


def _changes(facts: ModelFacts, work: Workload) -> Iterator[list[tuple[str, ModelFacts, Workload]]]:
    yield from _smaller(facts, work)
    if packed := in_four_bits(facts, work):
        yield [(FOUR_BITS, *packed)]
    elif isinstance(work, Training) and not work.lora:
        adapted = replace(facts, structure=_with_lora(facts.structure))
        if packed := in_four_bits(adapted, replace(work, lora=True)):
            yield [(f"--lora-rank {_LORA_RANK} {FOUR_BITS}", *packed)]


def in_four_bits(facts: ModelFacts, work: Workload) -> tuple[ModelFacts, Workload] | None:
    """The same job on a quantised base, if it can have one and does not."""
    weights = facts.structure.weights
    if any(weight.packed_bytes for weight in weights) or not any(w.quantisable and not w.trained for w in weights):
        return None
    if isinstance(work, Training):
        if not (whole := tuple(each for each in work.shardings if not each.stage)):
            return None
        work = replace(work, shardings=whole)

    def packed(weight: Weight) -> Weight:
        if not weight.quantisable or weight.trained:
            return weight
        size = Scheme("nf4").nbytes(*weight.shape)
        return replace(weight, packed_bytes=size, on_host=False, overhead=QUANTISING_BYTES)

    units = tuple(replace(unit, weights=tuple(map(packed, unit.weights))) for unit in facts.structure.units)
    return replace(facts, structure=replace(facts.structure, units=units)), work


def _smaller(facts: ModelFacts, work: Workload) -> Iterator[list[tuple[str, ModelFacts, Workload]]]:
    if isinstance(work, Generating):
        flag = "--num-beams {0} --num-return-sequences 1"
        yield [(flag.format(rows), facts, replace(work, rows=rows)) for rows in _halvings(work.rows, 1)]
        yield [(f"--max-new-tokens {n}", facts, replace(work, new_tokens=n)) for n in _halvings(work.new_tokens, 8)]
        return
    lengths = [("", work.length)] + [(f" --max-length {n}", n) for n in _halvings(work.length, _SHORTEST)]
    if isinstance(work, Training) and not work.lora:
        adapted = replace(facts, structure=_with_lora(facts.structure))
        yield [(f"--lora-rank {_LORA_RANK}{flag}", adapted, replace(_cut(work, n), lora=True)) for flag, n in lengths]
        if work.optimizer == "adamw" and (whole := tuple(each for each in work.shardings if not each.stage)):
            yield [("--optimizer adafactor", facts, replace(work, optimizer="adafactor", shardings=whole))]
    yield [(flag.strip(), facts, _cut(work, n)) for flag, n in lengths[1:]]


def _cut(work: Cuttable, length: int) -> Cuttable:
    inputs, targets = (min(share * work.length / length, 1) for share in work.length_shares)
    return replace(work, length=length, length_shares=(inputs, targets))


def _with_lora(structure: Structure) -> Structure:
    def adapted(unit: Unit) -> Unit:
        weights = [replace(weight, trained=False) for weight in unit.weights]
        shapes = [(_LORA_RANK, sum(weight.shape)) for weight in weights if unit.stack and len(weight.shape) == 2]
        weights += [Weight(("lora",), shape, torch.float32, torch.float32, True, True, False, 0) for shape in shapes]
        return replace(unit, weights=tuple(weights))

    return replace(structure, units=tuple(map(adapted, structure.units)))
