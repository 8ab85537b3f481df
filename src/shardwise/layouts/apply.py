"""Lays a model out in one process: resident, split over devices, streamed, or a mixture of those."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from shardwise.kernels import lowering
from shardwise.kernels.replay.cuda_graph import CudaGraphs
from shardwise.layouts import stream
from shardwise.layouts.self_check import check_device_kernels, check_products
from shardwise.layouts.stages import connect_stages
from shardwise.machine.allocator import release_memory, tune_allocator
from shardwise.machine.devices import HOST, check_links
from shardwise.machine.process import cap_allocator
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Structure, Unit, Weight
from shardwise.planning.passes import graphs_in_a_step
from shardwise.planning.placement import cache_bytes
from shardwise.planning.plan import Place, Plan, as_placed
from shardwise.planning.planner import Planner
from shardwise.planning.site import Site
from shardwise.progress import tracked
from shardwise.runtime.assembly import assemble
from shardwise.runtime.context import DeviceContext
from shardwise.runtime.layers.expert_cache import ExpertCache
from shardwise.runtime.root import Autocast, FastPaths
from shardwise.runtime.runner import Runner

Offload = Callable[[Weight, Place], torch.Tensor]
"""Gives a trained matrix its storage, in a run that offloads."""


class LoadedModel:
    """Reads a model's weights when a plan is first applied. A later plan moves only those that it must."""

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, fast: FastPaths | None = None, autocast: Autocast | None = None
    ) -> None:
        self.spec, self.root = spec, assemble(spec, dtype, fast, autocast)
        self.dtype = autocast.dtype if autocast else dtype
        """Arithmetic runs in this dtype."""
        self.context = DeviceContext()
        self.places: dict[str, Place] = {}
        self.expert_cache: ExpertCache | None = None
        self._widened = self._release_freed = False
        self._host_rows: int | None = None
        """The layers are connected for this setting. It stays None if a move of the weights was interrupted."""
        self.calls_without_draft = 1  # It includes the next call, and is 0 while there is a self draft.
        self._hooks = ExitStack()
        self._graphs = CudaGraphs()
        self._uses: Mapping[str, Mapping[str, int]] = {}
        """The last plan gave each device these bytes, by use. Its buffers include CUDA graphs."""

    def new_planner(self, site: Site, beside: Planner | None = None) -> Planner:
        """A planner measures what the process holds, so it is made once everything else is in memory."""
        planner = Planner(self.spec, self.root, self.dtype, site, beside)
        grouped = any(weight.grouped for weight in self.root.structure.weights)
        for device in planner.devices:  # Its plans count on the kernels that pass.
            check_products(device, self.spec.sources.values(), self.dtype, grouped=grouped)
        return planner

    def apply(self, plan: Plan, offload: Offload | None = None) -> Runner:
        """Moves the weights to the plan's places, resizes the prefix cache, and makes or drops the self draft."""
        model, structure, limit = self.root.model, as_placed(self.root.structure, plan.places), plan.settings.limit
        drafts = limit.draft is not None and limit.draft.kind == "self"
        if drafts == bool(self.calls_without_draft):
            self.context.drop_recordings()
            stream.drop_drafts(model)
            self.context.cache = None if drafts else self.context.cache
            release_memory()
        self.calls_without_draft = 0 if drafts else self.calls_without_draft + 1
        for unit in structure.blocks:  # One kind of memory must shrink before another grows.
            if self.places.get(unit.name) == plan.places[unit.name]:
                stream.divide_experts(model, unit, plan.places[unit.name], grow=False)
        self._move(plan, structure, offload)
        if self.expert_cache:
            self.expert_cache.resize(cache_bytes(structure, plan.places)[HOST])
        self.context.fit_cache(limit.cache)
        for unit in structure.blocks:
            stream.divide_experts(model, unit, plan.places[unit.name])
        if drafts:
            stream.make_drafts(model, structure, self.places)
        self._uses = plan.memory_by_use
        return Runner(self.root, self.context, limit)

    def enforce(self, plan: Plan) -> None:
        """Holds each accelerator to its budget until the call ends. Other tensors in the process do not count."""
        pools = self.context.cache.pools if self.context.cache else ()
        for device in {place.computes for place in plan.places.values()}:
            held = sum(self._uses.get(device, {}).get(use, 0) for use in ("weights", "experts", "draft"))
            held += sum(each.nbytes for pool in pools for each in pool.tensors.values() if str(each.device) == device)
            cap_allocator(device, self, plan.budgets[device] - held)

    @contextmanager
    def temporarily(self, plan: Plan) -> Iterator[Runner]:
        """Loads the weights for a `with` block, within another model's budget."""
        try:
            yield self.apply(replace(plan, release_freed=True))
        finally:
            self.release()

    def _move(self, plan: Plan, structure: Structure, offload: Offload | None) -> None:
        model, widen = self.root.model, plan.settings.widen
        if widen != self._widened:
            self.places, self._widened = {}, widen
        moving = [
            unit for unit in structure.units if any(self.places.get(name) != plan.places[name] for name in unit.modules)
        ]
        before, after = (uses.get(plan.first_device, {}).get("buffers") for uses in (self._uses, plan.memory_by_use))
        if self._graphs.latest and (moving or before != after):
            self.context.drop_recordings()
            self._graphs.release()
        tune_allocator(release_freed=plan.release_freed or bool(moving))
        if plan.release_freed and not self._release_freed:
            release_memory()  # the last plan let malloc keep freed pages
        self._release_freed = plan.release_freed
        self.places |= {name: plan.places[name] for name, place in self.places.items() if place == plan.places[name]}
        if not moving and self._host_rows == plan.host_rows:
            return
        self._host_rows = None
        devices = {name: torch.device(place.computes) for name, place in plan.places.items()}
        check_links(computing := sorted({place.computes for place in plan.places.values()}))
        for device in computing:
            check_device_kernels(device)
        self.release(moving)  # free all before reading any
        for unit in tracked("Loading", moving):
            place = plan.places[unit.name]
            for weight in unit.weights:
                if offload and weight.offloadable:
                    stream.assign(model, weight, offload(weight, place.of(weight)))
                else:
                    source = self.spec.sources[weight.names[0]]
                    stream.assign(model, weight, stream.fetch(model, weight, source, place.of(weight), widen=widen))
            stream.divide_experts(model, unit, place)
            self.places |= dict.fromkeys(unit.modules, place)
        self.expert_cache = stream.connect_experts(model, self.root.structure, plan.places)
        stream.overlap(model, structure, plan.places, plan.host_rows)
        self.settle(devices)
        graphs = graphs_in_a_step(self.root.structure, plan.places, widen, plan.host_rows)
        self.context.recorder = lowering.record if computing == [HOST] else self._graphs.record if graphs else None
        self._hooks.close()
        self._hooks = connect_stages(self.root, devices, self.context.input_device)
        self._host_rows = plan.host_rows
        tune_allocator(release_freed=plan.release_freed)

    def release(self, units: Sequence[Unit] | None = None) -> None:
        """Frees the weights of these units, or of all, without waiting for the garbage collector."""
        self.context.drop_recordings()
        self.context.cache, self._uses = None, {}
        if self.expert_cache:
            self.expert_cache.resize(0)
        for unit in self.root.structure.units if units is None else units:
            self.places = {name: place for name, place in self.places.items() if name not in unit.modules}
            for weight in unit.weights:
                stream.assign(self.root.model, weight, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        release_memory()

    def settle(self, devices: Mapping[str, torch.device]) -> None:
        """Puts the buffers and the inputs on the `devices` of their units. A sharded trainer places the weights."""
        model, sources = self.root.model, self.spec.sources
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            device = next(device for part, device in devices.items() if f"{name}.".startswith(f"{part}."))
            owner, _, attribute = name.rpartition(".")
            settled = sources[name].read(buffer.dtype, device) if name in sources else buffer.to(device)
            model.get_submodule(owner)._buffers[attribute] = settled
        self.context.input_device = devices[next(unit.name for unit in self.root.structure.units if not unit.loose)]
