"""Chooses, among the ways to run a job, the fastest that fits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from shardwise.machine.devices import HOST, Hardware
from shardwise.planning.activations import Footprint
from shardwise.planning.advice import shortfall
from shardwise.planning.costs import Costs, ModelFacts
from shardwise.planning.placement import Places, bill, place
from shardwise.planning.plan import Place, Plan, RunSettings
from shardwise.planning.timing import pace_of, rough_seconds
from shardwise.planning.workload import FSDP_OFFLOADED, Generating, Scoring, Training, Workload
from shardwise.runtime.runner import BatchLimit
from shardwise.sizes import MIB

_MOST_TOKENS = 16384
_FEWEST_TOKENS = 8
_MOST_ROWS = 256
_AS_FAST = 1.04  # within this of the fastest plan, the smallest is taken
_WORTH_MOVING = 1.15
_FEW_HOLES, _MARGIN = 32 * MIB, 64 * MIB
_TRANSIENT = ("activations", "logits")


def make_plan(
    facts: ModelFacts,
    footprint: Footprint,
    hardware: Hardware,
    workload: Workload,
    fixed: Places | None = None,
    current: Places | None = None,
) -> Plan:
    """The plan for a job; if none fits, the nearest. `current` places are kept unless moving pays."""
    ways = [Costs(facts, footprint, workload, settings) for settings in _run_settings(facts, hardware, workload)]
    plans = [_plan(costs, hardware, fixed) for costs in ways]
    best = _fastest(plans)
    reasons = tuple(_reasons(best, plans))
    if best is None:
        return replace(min(plans, key=_excess), rejected=reasons)
    if fixed is None and "streamed" in best.strategy and not any(plan.strategy == "resident" for plan in plans):
        device = hardware.compute[0]
        whole = _plan(ways[0], hardware, dict.fromkeys(best.places, Place(device, device)))
        reasons += () if whole.fits else (f"resident: needs {shortfall(whole)}.",)
    if current is not None and any(best.places[name] != spot for name, spot in current.items()):
        kept = _fastest([_plan(costs, hardware, current) for costs in ways])
        best = kept if kept is not None and kept.seconds <= best.seconds * _WORTH_MOVING else best
    return _with_allocator(replace(best, rejected=reasons), hardware, Costs(facts, footprint, workload, best.settings))


def plan_for_places(
    facts: ModelFacts, footprint: Footprint, hardware: Hardware, work: Workload, places: Places
) -> Plan:
    """The fastest way with these places, whether it fits or not. It takes a fraction of the time of `make_plan`."""
    ways = [Costs(facts, footprint, work, settings) for settings in _run_settings(facts, hardware, work)]
    paces = {widen: pace_of(facts, places, widen=widen) for widen in {costs.settings.widen for costs in ways}}
    seconds = [rough_seconds(costs, paces[costs.settings.widen]) for costs in ways]
    best = next(costs for costs, time in zip(ways, seconds, strict=True) if time <= min(seconds) * _AS_FAST)
    return _with_allocator(_plan(best, hardware, places), hardware, best)


def _fastest(plans: list[Plan]) -> Plan | None:
    """The plans come smallest first."""
    fitting = [plan for plan in plans if plan.fits]
    least = min((plan.seconds for plan in fitting), default=0)
    return next((plan for plan in fitting if plan.seconds <= least * _AS_FAST), None)


def _doublings(first: int, last: int) -> list[int]:
    return [*(first << n for n in range(max(math.ceil(math.log2(last / first)), 0))), max(first, last)]


def _run_settings(facts: ModelFacts, hardware: Hardware, work: Workload) -> Iterator[RunSettings]:
    # The C kernel reads narrow weights faster than wide ones. Everything else would widen them in each pass.
    narrow = isinstance(work, Training) or (facts.has_kernels and hardware.compute == [HOST])
    for widen in (False,) if narrow else (True, False):
        if isinstance(work, Generating):
            yield from (RunSettings(limit, widen=widen) for limit in _decoding_limits(facts, work))
        elif isinstance(work, Scoring):
            most = min(work.tokens, work.batch_size * work.length if work.batch_size else _MOST_TOKENS)
            yield from (
                RunSettings(BatchLimit(tokens, length_shares=work.length_shares), widen=widen)
                for tokens in _doublings(work.length, most)
            )
        else:
            sizes = _doublings(work.length, min(work.tokens, _MOST_TOKENS))
            sizes = sorted({*sizes, *(min(size * 3 // 2, sizes[-1]) for size in sizes[:2])})
            if work.micro_batch_tokens:
                sizes = [max(min(work.micro_batch_tokens, work.tokens), work.length)]
            switches = (False, True) if work.checkpointing is None else (work.checkpointing,)
            usable = [each for each in work.shardings if each != FSDP_OFFLOADED or hardware.compute != [HOST]]
            for sharding, checkpointing, tokens in product(usable, switches, sizes):
                yield RunSettings(
                    BatchLimit(tokens, length_shares=work.length_shares), checkpointing, sharding=sharding
                )


def _decoding_limits(facts: ModelFacts, work: Generating) -> Iterator[BatchLimit]:
    structure = facts.structure
    in_chunks = facts.fast.attention and not structure.is_encoder_decoder and work.length <= structure.rope_rescale_from
    for prompts in _doublings(1, min(work.prompts, work.batch_size or max(_MOST_ROWS // work.rows, 1))):
        whole = prompts * work.length
        fewest = min(max(prompts, _FEWEST_TOKENS), whole) if in_chunks else whole
        yield from (BatchLimit(tokens, prompts) for tokens in _doublings(fewest, min(whole, _MOST_TOKENS)))


def _plan(costs: Costs, hardware: Hardware, fixed: Places | None) -> Plan:
    places = place(costs, hardware) if fixed is None else fixed
    facts = costs.facts
    notes = []
    if hardware.compute == [HOST] and not facts.has_kernels:
        notes.append("The C kernels are not in use, so decoding is slower. Reinstall with a C compiler present.")
    if not facts.fast.attention:
        notes.append("This architecture takes the plain path: transformers' own attention and cache.")
    return Plan(
        parameters=facts.structure.parameters,
        places={module: places[unit.name] for unit in facts.structure.units for module in unit.modules},
        settings=costs.settings,
        memory_by_use=bill(costs, hardware, places),
        budgets=hardware.budgets,
        seconds=rough_seconds(costs, pace_of(facts, places, widen=costs.settings.widen)),
        traced=costs.footprint.traced,
        notes=tuple(notes),
    )


def _with_allocator(plan: Plan, hardware: Hardware, costs: Costs) -> Plan:
    """Where there is room, let the host's allocator keep freed pages, which is faster than faulting them in."""
    host = plan.memory_by_use[HOST]
    passing = sum(host.get(item, 0) for item in _TRANSIENT)
    holes = (costs.holes() if hardware.compute == [HOST] else _FEW_HOLES) * hardware.processes
    # Sharding is chosen to save memory, and its large passing buffers would leave the heap full of holes.
    if (
        plan.settings.sharding.stage
        or plan.peak_bytes[HOST] + holes + passing + _MARGIN * hardware.processes > plan.budgets[HOST]
    ):
        return plan
    return replace(plan, memory_by_use={**plan.memory_by_use, HOST: {**host, "allocator": holes}}, frugal=False)


def _reasons(best: Plan | None, plans: list[Plan]) -> Iterator[str]:
    """Why the best of each other kind of plan lost."""
    kinds: dict[str, list[Plan]] = {}
    for plan in plans:
        kinds.setdefault(plan.kind, []).append(plan)
    for kind, members in kinds.items():
        fastest = _fastest(members)
        if fastest is None:
            yield f"{kind}: needs {shortfall(min(members, key=_excess))}."
        elif best is not None and kind != best.kind:
            ratio = fastest.seconds / best.seconds
            yield f"{kind}: " + (f"about {ratio:.1f} times as slow." if ratio > _AS_FAST else "no faster.")


def _excess(plan: Plan) -> int:
    return sum(max(peak - plan.budgets[device], 0) for device, peak in plan.peak_bytes.items())
