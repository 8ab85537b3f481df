"""What to tell a user whose job does not fit. Every change offered has been planned, and fits."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from shardwise.machine.devices import HOST, Hardware
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import Plan
from shardwise.planning.workloads.base import FOUR_BITS, Workload
from shardwise.sizes import KIB, MIB, format_size
from shardwise.weights.bitsandbytes import Scheme

Replan = Callable[[ModelFacts, Hardware, Workload], Plan]

_BITSANDBYTES_CODE = 16 * MIB
_PEFT_CODE = 96 * MIB
_VARIATION = 16 * MIB  # of the runtime's size, from one start to the next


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
    quantised = work.in_four_bits(facts)
    bitsandbytes = _BITSANDBYTES_CODE * Scheme("nf4").needs_bitsandbytes(hardware.compute)
    for kind in (*work.smaller(facts), [quantised] if quantised else []):
        for flags, changed, workload in kind:
            extra = _VARIATION + _PEFT_CODE * ("--lora-rank" in flags) + bitsandbytes * (FOUR_BITS in flags)
            plan = replan(changed, replace(hardware, runtime=hardware.runtime + extra), workload)
            if plan.fits:
                yield flags, plan
                break
