"""Plans a model's jobs on a site, tracing it when that matters, and refuses those that do not fit."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch

from shardwise.errors import ShardwiseError
from shardwise.formats.bitsandbytes.source import Quantising, Scheme
from shardwise.kernels.library import variant
from shardwise.kernels.linear import linear
from shardwise.machine.allocator import tune_allocator
from shardwise.machine.devices import HOST, UNLIMITED, Hardware
from shardwise.machine.rates import TYPICAL, CardRates, MeasuredRates, Rates, Resource
from shardwise.model.quantise import quantised_part
from shardwise.model.spec import ModelSpec
from shardwise.planning import activations
from shardwise.planning.activations import Footprint
from shardwise.planning.facts import ModelFacts, packed_sample
from shardwise.planning.passes import Passes
from shardwise.planning.plan import DISK, Place, Places, Plan, shortfall
from shardwise.planning.search import QUICK, make_plan, plan_for_places, plan_of
from shardwise.planning.site import Site, places_of
from shardwise.planning.workloads.base import Alternative, Workload
from shardwise.runtime.assembly import assemble
from shardwise.runtime.cache.layers import cache_sizes
from shardwise.runtime.root import Root
from shardwise.sizes import GIB, KIB, MIB, format_duration
from shardwise.weights.open_file import largest_open_file

_AFTER_RUNNING_OUT = 0.8
_WORTH_ADVISING = 0.85
_BITSANDBYTES_CODE = 16 * MIB
_PEFT_CODE = 96 * MIB
_VARIATION = 16 * MIB  # of the runtime's size, from one start to the next


class DoesNotFit(ShardwiseError):
    def __init__(self, message: str, plan: Plan, fixes: tuple[str, ...]) -> None:
        super().__init__(message)
        self.plan, self.fixes = plan, fixes

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.plan, self.fixes), vars(self)


class Planner:
    """Make it once all else is in memory, as it measures what the process holds."""

    def __init__(
        self, spec: ModelSpec, root: Root, dtype: torch.dtype, site: Site, beside: "Planner | None" = None
    ) -> None:
        """A model `beside` another is held whole on that one's first device, in the same budgets."""
        self._hardware: Hardware = beside._hardware if beside else site.survey()
        self.structure, self._always_trace, self._advises = root.structure, site.always_trace, site.advises
        self._notes = () if beside else tuple(site.notes_on_cards(self._hardware))
        self.devices = [] if site.cards else self._hardware.compute
        group, given = site.group, self._hardware.budgets
        used = tuple(each for own in self._hardware.compute for each in self._hardware.counterparts(own))
        budgets = {each: given[each] for each in used} | {HOST: given[HOST] // group.local_size}
        sharing = group.local_size if group.handle is None else 1  # Ranks that are running measure side by side.
        on_reading = any(isinstance(quantised_part(source), Quantising) for source in spec.sources.values())
        packed = None if on_reading else packed_sample(spec.sources.values())
        measured = MeasuredRates(budgets, 2 * root.structure.parameters, largest_open_file, linear, sharing, packed)
        self._rates = CardRates(site.cards, used if group.size > 1 else (), site.nodes) if site.cards else measured
        self._ranks_by_time = group.size == 1 or bool(site.cards)  # several processes must all choose the same plan
        if (devices := self._hardware.compute)[1:]:
            speeds = Counter({each: self._ranking.of(Resource("arithmetic", each, dtype)) for each in devices})
            self._hardware = replace(self._hardware, speeds=dict(speeds.most_common()))
        host = variant() is not None, torch.get_num_threads(), self._hardware.compute == [HOST]
        caches = cache_sizes(root.model, root.structure)
        self._facts = ModelFacts(
            spec.name,
            root.structure,
            root.fast,
            dtype,
            *host,
            caches,
            root.scan_chunk,
            stored_quantised=not on_reading,
            processes=group.size,
            has_packed_sample=packed is not None,
            **({} if beside else site.for_cache()),
        )
        if self._facts.quantised_cache and not self._facts.pages_keys:
            raise ShardwiseError(
                f"--kv-cache-dtype has no effect on {spec.name}, which keeps no keys in our KV cache. Leave it out."
            )
        self._sources = spec.sources
        self._build = partial(assemble, spec, dtype, root.fast)
        self._fixed = None if site.stores is None else places_of(site.stores, root.structure, self._hardware.compute)
        if beside:
            device = self._hardware.compute[0]
            self._fixed = {unit.name: Place(device, device) for unit in root.structure.units}
        self._router_bytes = activations.router_bytes(root.structure) if spec.router_aux_loss_coef else 0
        self._footprints: dict[object, Footprint] = {}
        self._lowered: dict[str, int] = {}
        """The budgets of accelerators that ran out of memory."""
        self._calls_since_lowered = self._calls_to_wait = 0

    def plan(self, work: Workload, current: Places | None = None, held: Mapping[str, int] | None = None) -> Plan:
        """`held` is memory that inputs and unfinished work have on each device."""
        plan = self.nearest(work, current, held := held or {})
        if not plan.fits and self._lowered and self._calls_since_lowered:  # an earlier call's shortage may be over
            self._lowered = {}
            plan = self.nearest(work, current, held)
        machine = self._machine(held)
        if not plan.fits:
            raise self._refusal(plan, machine, work)
        if current is None and self._fixed is None and "streamed" in plan.strategy:
            plan = replace(plan, notes=(*plan.notes, *self._instead_of_streaming(plan, machine, work)))
        plan = self._final(self._facts, machine, work, plan, current)
        counted = {name: getattr(self.structure, name) for name in ("parameters", "active_parameters")}
        plan = replace(plan, notes=plan.notes + self._notes, **counted)  # A tied head's copy is not counted.
        if self._advises:
            return replace(plan, advice=_fastest_change(plan, self._changes(plan, work, machine)))
        return plan

    def _final(
        self, facts: ModelFacts, machine: Hardware, work: Workload, plan: Plan, current: Places | None = None
    ) -> Plan:
        """Lets the workload choose among its variants, each of which is planned only if it is looked at."""

        def rated(plan: Plan) -> Plan:
            rows = Passes.of(facts, plan).best_host_rows(self._rates, work.trains)
            return replace(plan, rates=self._rates, host_rows=rows)

        chosen = work.final(facts, rated(plan), lambda other: rated(self._replan(facts, machine, other, current)))
        return self._with_demand(facts, work, chosen)

    def _with_demand(self, facts: ModelFacts, work: Workload, plan: Plan) -> Plan:
        demand = work.demand(Passes.of(facts, plan), plan)
        return replace(plan, demand=demand, rates=self._rates, seconds=demand.seconds(TYPICAL))

    def _changes(self, plan: Plan, work: Workload, machine: Hardware) -> Iterator[tuple[Alternative, Plan]]:
        """Each change that may save time, with its plan."""

        def planned(facts: ModelFacts, machine: Hardware, work: Workload) -> Plan:
            first = self._replan(facts, machine, work)
            return self._final(facts, machine, work, first) if first.fits else first

        for job in work.cheaper(self._facts, plan):
            yield job, planned(job.facts, machine, job.workload)
        uses_disk = plan.disk.working_bytes or any(place.stored == DISK for place in plan.places.values())
        if self._fixed is None and (machine.compute == [HOST] or uses_disk):
            roomy = planned(self._facts, replace(machine, budgets={**machine.budgets, HOST: UNLIMITED}), work)
            if roomy.peak_bytes[HOST] > plan.budgets[HOST]:
                flags = f"--max-memory cpu={math.ceil(roomy.peak_bytes[HOST] * 1.1 / GIB)}GiB"
                yield Alternative(flags, self._facts, work, exact=True), roomy

    def least(self, work: Workload) -> Plan:
        """The plan that takes the least memory, whether it fits or not."""
        return self._replan(self._facts, self._machine(self._hardware.budgets), work)

    def variants(self, work: Workload, places: Places) -> list[Plan]:
        """Every way to run a job on weights that are laid out already, the smallest first."""
        ways = work.candidates(self._facts, self._footprint(work))
        plans = (plan_of(costs, self._hardware, places) for costs in ways if not costs.settings.widen)
        return [self._with_demand(self._facts, work, plan) for plan in plans]

    def on_disk(self, plan: Plan) -> int:
        """The bytes that a pass of many tokens reads from files."""
        return 0 if plan.strategy == "resident" else Passes.of(self._facts, plan).streamed_bytes(DISK)

    def note_cache(self, *, missed: bool) -> None:
        """Later plans are timed by whether the latest job's passes `missed` the page cache."""
        if isinstance(self._rates, MeasuredRates):
            self._rates = replace(self._rates, missed_cache=missed)

    def _machine(self, held: Mapping[str, int]) -> Hardware:
        return replace(self._hardware, budgets={**self._hardware.budgets, **self._lowered}, held=held)

    def nearest(self, work: Workload, current: Places | None, held: Mapping[str, int]) -> Plan:
        """The fastest plan that fits, or else the one that comes nearest. It has no notes, forecast or draft."""
        facts, machine = self._facts, self._machine(held)
        is_recurrent = any(cache.per_row for cache in facts.caches.values())  # the bound knows nothing of a scan
        if not (self._always_trace or work.trains or is_recurrent):
            rough = activations.bound(facts.structure, work.length, training=False)
            if current and len(spots := set(current.values())) == 1 and not spots.pop().streamed:
                plan = plan_for_places(facts, rough, machine, work, current)
                if plan.has_room_to_spare and (plan.cost <= QUICK or not machine.speeds):
                    return plan
            rates = self._ranking if machine.speeds else TYPICAL
            plan = make_plan(facts, rough, machine, work, self._fixed, current, rates)
            if plan.has_room_to_spare and (plan.strategy == "resident" or self._fixed is not None):
                return plan
        return self._replan(facts, machine, work, current)

    def _instead_of_streaming(self, plan: Plan, machine: Hardware, work: Workload) -> Iterator[str]:
        if packed := work.in_four_bits(self._facts):
            other = self._replan(packed.facts, machine, packed.workload)
            if other.fits and not any(other.places[unit.name].streamed for unit in packed.facts.structure.blocks):
                yield f"With {packed.flags} no block would be streamed. That changes the answers a little."
        again = [
            weight
            for unit in self._facts.structure.blocks
            for weight in unit.weights
            if plan.places[unit.name].of(weight).stored == DISK
            if isinstance(part := quantised_part(self._sources[weight.names[0]]), Quantising) and part.has_numbers
        ]
        if any(not weight.active_experts for weight in again):
            yield "Blocks on disk are quantised again in every pass. It is faster to quantise them once, with export."
        if any(weight.active_experts for weight in again):
            yield "Experts on disk are quantised again whenever they are read. A larger budget would keep more of them."

    def tighten(self, plan: Plan) -> None:
        """An accelerator ran out of memory under this plan, so it has less than it seemed to."""
        peaks = {device: peak for device, peak in plan.peak_bytes.items() if device != HOST and peak}
        self._lowered |= {device: int(peak * _AFTER_RUNNING_OUT) for device, peak in peaks.items()}
        self._calls_since_lowered = 0

    def begin_call(self) -> None:
        """A shortage may pass, so the whole budgets are tried again, after twice as many calls each time."""
        self._calls_since_lowered += 1
        if self._lowered and self._calls_since_lowered > self._calls_to_wait:
            self._lowered, self._calls_to_wait = {}, 2 * self._calls_to_wait + 1

    def _replan(self, facts: ModelFacts, machine: Hardware, work: Workload, current: Places | None = None) -> Plan:
        return make_plan(facts, self._footprint(work), machine, work, self._fixed, current, self._ranking)

    @property
    def _ranking(self) -> Rates:
        return self._rates if self._ranks_by_time else TYPICAL

    def _footprint(self, work: Workload) -> Footprint:
        structure, training = self._facts.structure, work.trains
        step = max(1 << work.length.bit_length() >> 4, 16)  # similar lengths share a trace
        length = min(-(-work.length // step) * step, structure.context or 1 << 30)
        chunk = self._facts.scan_chunk
        length = -(-length // chunk) * chunk
        if (key := (length, work.length_shares, training)) not in self._footprints:
            tune_allocator(release_freed=True)  # as when the model was opened; the layout sets it again
            kind = torch.device(self._hardware.compute[0]).type
            traced = activations.trace(self._build, length, work.length_shares, kind, training=training)
            found = traced or activations.bound(structure, length, training=training)
            routers = self._router_bytes if training else 0
            self._footprints[key] = replace(found, passing=found.passing + routers, whole=found.whole + routers)
        # A recurrent block takes the memory of whole chunks, however few tokens share it.
        return self._footprints[key].scaled(length / work.length) if chunk > 1 else self._footprints[key]

    def _refusal(self, plan: Plan, machine: Hardware, work: Workload) -> DoesNotFit:
        """Every change that it offers has been planned, and fits."""
        budgets, smaller = self._larger_budgets(plan, machine, work), list(self._smaller_jobs(machine, work))
        options = [job.flags + job.caveat for job in smaller]
        if self._fixed is not None:
            options.append("a device map with more blocks on disk")
        others = f", or use {' or '.join(options)}" if options else ""
        message = f"{self._facts.name} needs {shortfall(plan)}.\nRaise it with {budgets}{others}."
        message += work.why_not_tiled(self._facts, plan)
        fixes = (*(job.flags for job in smaller), budgets)
        return DoesNotFit(message, self._with_demand(self._facts, work, plan), fixes)

    def _larger_budgets(self, plan: Plan, machine: Hardware, work: Workload) -> str:
        raised: dict[str, int] = {}
        while not plan.fits:
            for device, (need, _) in plan.over_budget.items():
                step = 16 * MIB if need > 64 * MIB else KIB
                raised[device] = ((need + _VARIATION * machine.processes * (device == HOST)) // step + 1) * step
            budgets = {device: raised.get(device, size) for device, size in machine.budgets.items()}
            larger = replace(machine, budgets=budgets, disk=raised.get(DISK, machine.disk))
            plan = self._replan(self._facts, larger, work)
        others = raised.keys() - {HOST, DISK}  # naming one accelerator would rule out the others
        named = {
            device: size for device, size in machine.budgets.items() if device in raised or (others and device != HOST)
        }
        return " ".join(
            f"--max-memory {device}=" + (f"{size // KIB}KiB" if size % MIB else f"{size // MIB}MiB")
            for device, size in (named | raised).items()
        )

    def _smaller_jobs(self, machine: Hardware, work: Workload) -> Iterator[Alternative]:
        """For each kind of change, the least of it that fits."""
        quantised = work.in_four_bits(self._facts)
        for kind in (*work.smaller(self._facts), [quantised] if quantised else []):
            for job in kind:
                adds_lora = "--lora-rank" in job.flags
                runtime = machine.runtime + _VARIATION + (_PEFT_CODE if adds_lora else 0)
                if "--load-in-4bit" in job.flags and Scheme("nf4").needs_bitsandbytes(machine.compute):
                    runtime += _BITSANDBYTES_CODE
                plan = self._replan(job.facts, replace(machine, runtime=runtime), job.workload)
                if plan.fits:
                    yield job._replace(caveat=f" ({plan.strategy})") if adds_lora else job
                    break


def _fastest_change(plan: Plan, changes: Iterable[tuple[Alternative, Plan]]) -> str | None:
    """Names the change that saves most time for each token, if it saves enough."""
    times = [
        (other.timed().seconds * plan.demand.tokens / other.demand.tokens, job)
        for job, other in changes
        if other.fits and other.demand.tokens
    ]
    time, best = min(times, key=lambda each: each[0], default=(0, None))
    if best is None or time > _WORTH_ADVISING * plan.timed().seconds:
        return None
    caveat = "" if best.exact else " That changes the result."
    return f"With {best.flags} it would take {format_duration(time)}.{caveat}"
