"""Chooses, among the ways to run a job, the fastest that fits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shardwise.machine.devices import HOST, Hardware
from shardwise.machine.rates import TYPICAL, Rates, Resource
from shardwise.planning.activations import Footprint
from shardwise.planning.costs import HEAP_MARGIN, Costs
from shardwise.planning.facts import ModelFacts
from shardwise.planning.passes import Passes, overlaps
from shardwise.planning.placement import memory_by_use, place
from shardwise.planning.plan import Place, Places, Plan, RunSettings, as_placed, shortfall
from shardwise.planning.spilling import spilling_least
from shardwise.planning.workloads.base import AS_FAST, Workload
from shardwise.sizes import MIB

QUICK = 1
"""A job of fewer seconds than this on typical hardware is not worth a search among the devices."""
_WORTH_MOVING = 1.15
_LEAST_FRAGMENTATION = 32 * MIB


def make_plan(
    facts: ModelFacts,
    footprint: Footprint,
    hardware: Hardware,
    workload: Workload,
    fixed: Places | None = None,
    current: Places | None = None,
    rates: Rates = TYPICAL,
) -> Plan:
    """The plan for a job; if none fits, the nearest. `current` places are kept unless moving pays.

    Where memory is short or there are several devices, the machine's own `rates` rank the plans. They choose the size
    of a training pass only if passes are in flight.
    """
    candidates, plans, nominal = list[Costs](), list[Plan](), workload.nominal

    def ranked(plan: Plan, rates: Rates) -> Plan:
        passes = replace(Passes.of(facts, plan), release_freed=False)
        if rows := passes.best_host_rows(rates, workload.trains):
            passes = replace(passes, host_rows=rows)
        return replace(plan, cost=nominal.demand(passes, plan).seconds(rates))

    for choices in workload.preferences(facts, footprint, fixed):
        candidates += choices
        plans += [ranked(plan_of(costs, hardware, fixed), TYPICAL) for costs in candidates[len(plans) :]]
        if any(plan.fits and (plan.holds_all or not plan.settings.limit.cache) for plan in plans):
            break
    best = fastest(plans, workload.tolerance(facts))
    if best is None:
        return replace(min(plans, key=_excess), rejected=tuple(_reasons(None, plans)))
    chosen, limit = candidates[plans.index(best)], best.settings.limit
    spreads = bool(hardware.speeds) and (workload.trains or best.cost > QUICK)
    plans += _spread(chosen, candidates, workload, hardware, fixed, rates) if spreads else ()
    is_roomy = best.strategy == "resident" and not (best.settings.checkpointing or best.spills or spreads)
    if is_roomy or sum(plan.fits for plan in plans) == 1:
        rates = TYPICAL
    else:
        plans = [ranked(plan, rates) if plan.fits else plan for plan in plans]
        free = [plan for plan in plans if plan.settings.limit == limit or plan.settings.limit.in_flight > 1]
        best = fastest(free if workload.trains else plans) or best
    reasons = tuple(_reasons(best, plans))
    if fixed is None and "streamed" in best.strategy and not any(plan.strategy == "resident" for plan in plans):
        device = hardware.compute[0]
        whole = plan_of(candidates[0], hardware, dict.fromkeys(best.places, Place(device, device)))
        reasons += () if whole.fits else (f"resident: needs {shortfall(whole)}.",)
    if current is not None and any(best.places[name] != spot for name, spot in current.items()):
        unmoved = [plan_of(costs, hardware, current) for costs in candidates]
        unmoved += _spread(chosen, candidates, workload, hardware, current, rates) if spreads else ()
        kept = fastest([ranked(plan, rates if spreads else TYPICAL) for plan in unmoved], workload.tolerance(facts))
        reading = facts.structure.parameters * facts.dtype.itemsize / TYPICAL.of(Resource("weight files"))
        if kept and ranked(kept, rates).cost <= best.cost * _WORTH_MOVING + (reading if hardware.speeds else 0):
            best = kept
    chosen = next((costs for costs in candidates if costs.settings == best.settings), chosen)
    return _with_allocator(replace(best, rejected=reasons), hardware, chosen)


def _spread(
    best: Costs, ways: list[Costs], work: Workload, hardware: Hardware, fixed: Places | None, rates: Rates
) -> Iterator[Plan]:
    """On the fastest device, the fastest two and so on, tries the `best` way, and all `ways` with passes in flight."""
    facts, speeds, widen = best.facts, [*hardware.speeds.items()], best.settings.widen
    # A trainer that shards or offloads has room for one pass only.
    ways = [way for way in ways if way.settings == RunSettings(way.settings.limit, way.settings.checkpointing, widen)]
    for count in [len({each.computes for each in fixed.values()})] if fixed else range(1, len(speeds) + 1):
        some = replace(hardware, speeds=dict(speeds[:count]))
        yield plan_of(best, some, fixed)
        varied = [way.with_limit(limit) for way in ways for limit in work.in_flight(way.settings.limit, count)]
        if varied and overlaps(facts, ideal := fixed or place(varied[0], some)):
            for way in sorted(varied, key=partial(_sketched, work, Passes(facts, ideal, widen), rates)):
                if (plan := plan_of(way, some, fixed)).fits and overlaps(facts, plan.places):
                    yield plan
                    if ideal.items() <= plan.places.items():  # The others are slower even where memory is no limit.
                        break


def _sketched(work: Workload, passes: Passes, rates: Rates, costs: Costs) -> float:
    """Times a way to run a job without working out its memory."""
    return work.nominal.demand(passes, Plan(0, passes.places, costs.settings, {}, {})).seconds(rates)


def plan_for_places(
    facts: ModelFacts, footprint: Footprint, hardware: Hardware, work: Workload, places: Places
) -> Plan:
    """The fastest plan with these places, whether it fits or not. It takes a fraction of the time of `make_plan`."""
    passes = {widen: Passes(facts, places, widen) for widen in (False, True)}
    ways = list(work.candidates(facts, footprint))
    times = [_sketched(work, passes[each.settings.widen], TYPICAL, each) for each in ways]
    enough = min(times) * work.tolerance(facts)
    best = next(costs for costs, time in zip(ways, times, strict=True) if time <= enough)
    return _with_allocator(replace(plan_of(best, hardware, places), cost=min(times)), hardware, best)


def fastest(plans: list[Plan], tolerance: float = AS_FAST) -> Plan | None:
    """Returns the first plan that fits and is about as fast as any. The plans come smallest first."""
    fitting = [plan for plan in plans if plan.fits]
    least = min((plan.cost for plan in fitting), default=0)
    resident = [plan for plan in fitting if plan.holds_all and plan.cost <= least * _margin(plan)]
    fitting, least = resident or fitting, min((plan.cost for plan in resident), default=least)
    return next((plan for plan in fitting if plan.cost <= least * tolerance), None)


def _margin(plan: Plan) -> float:
    """How much faster streaming must look to be chosen. An accelerator's forecast assumes that copies overlap."""
    return 1.15 if plan.first_device == HOST else 2


def plan_of(costs: Costs, hardware: Hardware, fixed: Places | None) -> Plan:
    places = place(costs, hardware) if fixed is None else fixed
    costs = costs.with_structure(as_placed(costs.facts.structure, places))
    costs, facts, notes = spilling_least(costs, hardware, places), costs.facts, []
    if hardware.compute == [HOST] and not facts.has_kernels:
        notes.append("The C kernels are not in use, so decoding is slower. Reinstall with a C compiler present.")
    if not facts.fast.attention:
        notes.append("This architecture takes the fallback path: transformers' own attention and cache.")
    elif not facts.fast.shared_cache:
        notes.append("This architecture generates with transformers' own cache, which is slower.")
    plan = Plan(
        parameters=facts.structure.parameters,
        places={module: places[unit.name] for unit in facts.structure.units for module in unit.modules},
        settings=costs.settings,
        memory_by_use=memory_by_use(costs, hardware, places),
        budgets=hardware.budgets,
        traced=costs.footprint.traced,
        notes=tuple(notes),
        expert_modules={unit.name: unit.experts.modules for unit in facts.structure.units if unit.experts.weights},
        active_parameters=facts.structure.active_parameters,
    )
    plan = costs.amended(plan)
    if plan.disk.working_bytes:
        return replace(plan, disk=replace(plan.disk, processes=hardware.processes, budget=hardware.disk))
    return plan


def _with_allocator(plan: Plan, hardware: Hardware, costs: Costs) -> Plan:
    """Where there is room, let the host's allocator keep freed pages, which is faster than faulting them in."""
    host = plan.memory_by_use[HOST]
    transient = host.get("activations", 0) + host.get("logits", 0)
    fragmentation = (costs.fragmentation() if hardware.compute == [HOST] else _LEAST_FRAGMENTATION) * hardware.processes
    needed = plan.peak_bytes[HOST] + fragmentation + transient + HEAP_MARGIN * hardware.processes
    # Sharding is chosen to save memory, and its large temporary buffers would fragment the heap.
    if plan.settings.sharding.stage or plan.spills or needed > plan.budgets[HOST]:
        return plan
    memory = {**plan.memory_by_use, HOST: {**host, "allocator": fragmentation}}
    return replace(plan, memory_by_use=memory, release_freed=False)


def _reasons(best: Plan | None, plans: list[Plan]) -> Iterator[str]:
    """Why the best of each other kind of plan lost."""
    kinds: dict[str, list[Plan]] = {}
    for plan in plans:
        kinds.setdefault(plan.kind, []).append(plan)
    for kind, members in kinds.items():
        first = fastest(members)
        if first is None:
            yield f"{kind}: needs {shortfall(min(members, key=_excess))}."
        elif best is not None and kind != best.kind:
            yield f"{kind}: {_comparison(first, best)}."


def _comparison(other: Plan, best: Plan) -> str:
    ratio = other.cost / best.cost
    if round(ratio, 1) > 1:
        return f"about {ratio:.1f} times as slow"
    if ratio * _margin(best) * AS_FAST < 1:
        return f"about {1 / ratio:.1f} times as fast, with --micro-batch-tokens {other.settings.limit.tokens}"
    return "faster, but not by enough to count on" if ratio < 1 / AS_FAST else "no faster"


def _excess(plan: Plan) -> int:
    return sum(need - budget for need, budget in plan.over_budget.values())
