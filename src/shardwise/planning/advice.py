"""What to tell a user whose job does not fit, or is slow. Every change offered has been planned, and fits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from shardwise.formats.bitsandbytes.scheme import Scheme
from shardwise.machine.devices import HOST, Hardware
from shardwise.planning.facts import ModelFacts
from shardwise.planning.plan import DISK, Plan
from shardwise.planning.workloads.base import Alternative, Workload
from shardwise.sizes import KIB, MIB, format_duration

Replan = Callable[[ModelFacts, Hardware, Workload], Plan]

_WORTH_ADVISING = 0.85
_BITSANDBYTES_CODE = 16 * MIB
_PEFT_CODE = 96 * MIB
_VARIATION = 16 * MIB  # of the runtime's size, from one start to the next


def larger_budgets(plan: Plan, replan: Replan, facts: ModelFacts, hardware: Hardware, work: Workload) -> str:
    raised: dict[str, int] = {}
    while not plan.fits:
        for device, (need, _) in plan.over_budget.items():
            step = 16 * MIB if need > 64 * MIB else KIB
            raised[device] = ((need + _VARIATION * hardware.processes * (device == HOST)) // step + 1) * step
        budgets = {device: raised.get(device, size) for device, size in hardware.budgets.items()}
        plan = replan(facts, replace(hardware, budgets=budgets, disk=raised.get(DISK, hardware.disk)), work)
    others = raised.keys() - {HOST, DISK}  # naming one accelerator would rule out the others
    named = {
        device: size for device, size in hardware.budgets.items() if device in raised or (others and device != HOST)
    }
    return " ".join(
        f"--max-memory {device}=" + (f"{size // KIB}KiB" if size % MIB else f"{size // MIB}MiB")
        for device, size in (named | raised).items()
    )


def smaller_jobs(
    replan: Replan, facts: ModelFacts, hardware: Hardware, work: Workload
) -> Iterator[tuple[Alternative, Plan]]:
    """For each kind of change, the least of it that fits."""
    quantised = work.in_four_bits(facts)
    for kind in (*work.smaller(facts), [quantised] if quantised else []):
        for job in kind:
            runtime = hardware.runtime + _VARIATION + (_PEFT_CODE if job.adds_lora else 0)
            if job.quantises and Scheme("nf4").needs_bitsandbytes(hardware.compute):
                runtime += _BITSANDBYTES_CODE
            plan = replan(job.facts, replace(hardware, runtime=runtime), job.workload)
            if plan.fits:
                yield job, plan
                break


def fastest_change(plan: Plan, changes: Iterable[tuple[Alternative, Plan]]) -> str | None:
    """Names the change that saves most time for each token, if it saves enough."""
    times = [
        (other.timed().seconds * plan.demand.tokens / other.demand.tokens, job)
        for job, other in changes
        if other.fits and other.demand.tokens
    ]
    time, best = min(times, key=lambda each: each[0], default=(0, None))
    if best is None or time > _WORTH_ADVISING * plan.timed().seconds:
        return None
    return f"With {best.flags} it would take {format_duration(time)}." + (
        "" if best.exact else " That changes the result."
    )
