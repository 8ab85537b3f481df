"""Gives each weight the storage that the plan says: its device, host memory or the checkpoint's files."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise import compat
from shardwise.compat import Model
from shardwise.layouts.prefetch import TilePrefetcher, lock_pages
from shardwise.machine.capabilities import capabilities
from shardwise.machine.devices import HOST
from shardwise.model.structure import Structure, Unit, Weight
from shardwise.planning.plan import DISK, Place
from shardwise.progress import tracked
from shardwise.runtime.layers.block_experts import Experts
from shardwise.runtime.layers.divided_experts import DividedExperts
from shardwise.runtime.layers.expert_cache import ExpertCache
from shardwise.runtime.layers.experts import EXPERTS, experts_in
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.weights.sources import MemoryTensor, TensorSource

_WEIGHTS_AHEAD = 3


def assign(model: Model, weight: Weight, tensor: Tensor) -> None:
    for name in weight.names:
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._parameters[attribute] = tensor
        compat.detach(model.get_submodule(owner), EXPERTS)  # They would keep the old weight alive.


def fetch(model: Model, weight: Weight, source: TensorSource, place: Place, *, widen: bool) -> Tensor:
    """The tensor to put in the model for this weight: a real parameter, or a `LazyWeight` that is read on use."""
    if not weight.streamable:
        return nn.Parameter(source.read(weight.dtype, place.computes), weight.trained)
    if place.stored == DISK or (weight.active_experts and place.streamed):  # `DividedExperts` copy their own.
        return LazyWeight(source, weight.dtype, place.computes)
    if weight.packed_bytes:
        return LazyWeight(source.held(place.stored), weight.dtype, place.computes)
    dtype, stored = weight.held_dtype(widen and not place.streamed), torch.device(place.stored)
    if isinstance(source, MemoryTensor) and source.dtype == dtype and source.tensor.device == stored:
        held = source.tensor
    elif _is_inputs_first(model, weight):
        held = source.transposed().read(dtype, place.stored).T  # [out, in] is the faster order to read
    else:
        held = source.read(dtype, place.stored)
    if dtype == weight.dtype and not place.streamed:
        return nn.Parameter(held, requires_grad=False)
    flipped = held.ndim == 2 and not held.is_contiguous()
    in_memory = MemoryTensor(held.T).transposed() if flipped else MemoryTensor(held)
    return LazyWeight(in_memory, weight.dtype, place.computes)


def _is_inputs_first(model: Model, weight: Weight) -> bool:
    return isinstance(model.get_submodule(weight.names[0].rpartition(".")[0]), Conv1D)


def make_drafts(model: Model, structure: Structure, places: Mapping[str, Place]) -> None:
    """Gives each streamed matrix a 4-bit copy on the device where it computes. Together they are the self draft."""
    drafted = (weight for unit in structure.units if places[unit.name].of_dense.streamed for weight in unit.drafted)
    held = ((weight, model.get_parameter(weight.names[0])) for weight in drafted)
    missing = [(weight, lazy) for weight, lazy in held if isinstance(lazy, LazyWeight) and lazy.draft is None]
    for weight, lazy in tracked("Making the draft", missing) if missing else ():
        lazy.make_draft(inputs_first=_is_inputs_first(model, weight))


def drop_drafts(model: Model) -> None:
    for weight in model.parameters():
        if isinstance(weight, LazyWeight):
            weight.draft = None


def _frozen_mixtures(model: Model, unit: Unit) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yields each module whose stacks of experts are all frozen, with its parent."""
    for name in unit.experts.modules:
        stacks = compat.expert_stacks(module := model.get_submodule(name))
        if stacks and not any(getattr(module, each).requires_grad for each in stacks):
            yield module, model.get_submodule(name.rpartition(".")[0])


def divide_experts(model: Model, unit: Unit, place: Place, *, grow: bool = True) -> None:
    """Gives an accelerator its share of the experts that it streams. Without `grow` it only gives some up."""
    place = place.of_experts
    for module, _ in _frozen_mixtures(model, unit) if place.streamed and place.computes != HOST else ():
        if isinstance(experts := experts_in(module), DividedExperts):
            experts.resize(place.kept, grow=grow)
        else:
            is_copied = place.stored == HOST and not unit.experts.weights[0].on_host  # A caller's memory is left alone.
            lock = partial(lock_pages, device=place.computes) if is_copied else None
            compat.attach(module, **{EXPERTS: DividedExperts(module, place.kept, lock)})


def connect_experts(model: Model, structure: Structure, places: Mapping[str, Place]) -> ExpertCache | None:
    """Gives each other module of frozen experts its `Experts`. Returns the host's cache, if it streams any."""
    cache, streamed = ExpertCache(), list[Experts]()
    for unit in structure.units:
        is_streamed = places[unit.name].of_experts.streamed
        for module, parent in _frozen_mixtures(model, unit):
            if not isinstance(experts_in(module), DividedExperts):
                router = compat.router_beside(parent, (unit.experts.weights[0].shape[0], structure.width))
                compat.attach(module, **{EXPERTS: (experts := Experts(module, router, cache if is_streamed else None))})
                streamed += [experts] if is_streamed else []
    for experts, following in pairwise(streamed):
        experts.following = following
    return cache if streamed else None


def overlap(model: Model, structure: Structure, places: Mapping[str, Place], host_rows: int) -> None:
    """Sets up prefetching: streamed weights are read and copied to their device while earlier ones are multiplied."""
    streamed = [
        (lazy, place, weight)
        for unit in structure.units
        if not unit.lookup_only
        for weight in unit.weights
        if (place := places[unit.name].of(weight)).streamed
        if isinstance(lazy := model.get_parameter(weight.names[0]), LazyWeight)
    ]
    devices = {place.computes for _, place, _ in streamed if capabilities(place.computes).streams}
    moves = {device: TilePrefetcher(device, structure.tile_bytes).to_device for device in devices}
    # Experts are read ahead once a router has chosen them.
    on_disk = {
        weight.names: lazy.source
        for lazy, place, weight in streamed
        if place.stored == DISK and not weight.active_experts
    }
    sources = [*on_disk.values()] * 2  # the last weights prefetch the first ones of the next pass
    upcoming = {names: sources[at : at + 1 + _WEIGHTS_AHEAD] for at, names in enumerate(on_disk)}
    for lazy, place, weight in streamed:
        lazy.stream(upcoming.get(weight.names, ()), moves.get(place.computes), host_rows if place.stored == HOST else 0)
        if place.stored != DISK and not (weight.on_host or weight.active_experts):  # a caller's memory is left alone
            lock_pages(lazy.source, place.computes)
