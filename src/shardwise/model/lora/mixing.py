"""Puts many adapters beside one base, unmerged, so that each row of a batch can have its own."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardwise import compat
from shardwise.errors import ShardwiseError
from shardwise.model.lora.files import Adapter, factors_of, names_in_base
from shardwise.model.spec import ModelSpec
from shardwise.weights.experts import Concatenated
from shardwise.weights.sources import MemoryTensor, TensorSource, same_numbers


class LoraStack(nn.Module):
    """Holds the adapters of one linear layer, with their ranks one after another.

    They are buffers, so a plan counts them, and a layout keeps them on the device where their block computes.
    """

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [ranks, outputs]
    owners: Tensor  # [ranks]: the number of each rank's adapter
    scales: Tensor  # [ranks]


class _Update(NamedTuple):
    number: int
    down: TensorSource
    up: TensorSource
    scale: float


def with_adapters(base: ModelSpec, adapters: Mapping[str, Adapter], can_mix: Callable[[str], bool]) -> ModelSpec:
    """`can_mix` says whether the layer of this name can give each token its own adapter."""
    model, updates = base.skeleton(), defaultdict[str, list[_Update]](list)
    for number, adapter in enumerate(adapters.values(), 1):
        for layer, update in _updates(model, base, adapter, number):
            if not can_mix(layer):
                raise _unmixable(adapter, f"adapts {layer}, which cannot take an adapter for each row of a batch")
            # Each dtype has a stack of its own, so that no adapter takes more memory than its file.
            updates[f"{layer}.lora_{str(update.down.dtype).removeprefix('torch.')}"].append(update)
    sources = {f"{stack}.{name}": source for stack, each in updates.items() for name, source in _stacked(each).items()}

    def adapt(model: compat.Model) -> None:
        for name in updates:
            compat.replace_member(model, name, LoraStack())
        for name, source in sources.items():
            stack, _, buffer = name.rpartition(".")
            is_too_wide = len(source.shape) == 2 and source.dtype.itemsize > model.dtype.itemsize
            empty = torch.empty(source.shape, dtype=model.dtype if is_too_wide else source.dtype, device="meta")
            model.get_submodule(stack).register_buffer(buffer, empty)

    whole = base.from_adapter.union(sources)
    return replace(base, sources={**base.sources, **sources}, adapt=adapt, from_adapter=whole, adapters=tuple(adapters))


def _updates(model: compat.Model, base: ModelSpec, adapter: Adapter, number: int) -> Iterator[tuple[str, _Update]]:
    """Yields each layer that the adapter changes, with its update."""
    if adapter.settings.target_parameters or any(".experts." in key for key in adapter.tensors):
        raise _unmixable(adapter, "adapts a mixture's experts or its router's matrix")
    replaced, adapted = names_in_base(model, base, adapter, adapter.tensors)
    for key, name in replaced.items():
        if name not in base.sources or not same_numbers(adapter.tensors[key], base.sources[name]):
            raise _unmixable(adapter, f"has its own {name}, as after training it in full or adding tokens")
    if not adapted:
        raise ShardwiseError(f"{adapter.name} has no LoRA matrices for {base.name}. Save the adapter again.")
    for key, name in adapted.items():
        down, up, scale = factors_of(model, base, adapter, key, name)
        if not all(each.read().isfinite().all() for each in (down, up)):  # it would spoil the other adapters' rows
            raise ShardwiseError(f"{adapter.name} has NaN or infinity in its update of {name}. Train it again.")
        yield name.removesuffix(".weight"), _Update(number, down, up, scale)


def _stacked(updates: Sequence[_Update]) -> dict[str, TensorSource]:
    """Returns the sources of a `LoraStack`."""
    numbers, downs, ups, scales = zip(*updates, strict=True)
    ranks = torch.tensor([each.length for each in downs])
    return {
        "down": Concatenated(downs),
        "up": Concatenated([each.transposed() for each in ups]),
        "owners": MemoryTensor(torch.tensor(numbers).repeat_interleave(ranks)),
        "scales": MemoryTensor(torch.tensor(scales, dtype=torch.float32).repeat_interleave(ranks)),
    }


def _unmixable(adapter: Adapter, cause: str) -> ShardwiseError:
    return ShardwiseError(
        f"{adapter.name} {cause}, so it cannot share its base.\nGive it as the model, and not in --lora-modules."
    )
