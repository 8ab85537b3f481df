"""Gives each weight the storage that the plan says: its device, host memory or the checkpoint's files."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise.checkpoint.sources import MemoryTensor, TensorSource, transposed
from shardwise.model.anatomy import Weight
from shardwise.model.internals import Model
from shardwise.model.lazy_weight import LazyWeight
from shardwise.planning.plan import DISK, Place


def assign(model: Model, weight: Weight, tensor: Tensor) -> None:
    for name in weight.names:
        owner, _, attribute = name.rpartition(".")
        model.get_submodule(owner)._parameters[attribute] = tensor


def fetch(model: Model, weight: Weight, source: TensorSource, place: Place, *, widen: bool) -> Tensor:
    """The tensor that stands in the model for this weight."""
    if not weight.streamable:
        return nn.Parameter(source.read(weight.dtype, place.computes), weight.trained)
    if place.stored == DISK:
        return LazyWeight(source, weight.dtype, place.computes)
    dtype = weight.held_dtype(widen and not place.streamed)
    if isinstance(source, MemoryTensor) and (source.dtype, source.tensor.device) == (
        dtype,
        torch.device(place.stored),
    ):
        held = source.tensor
    elif isinstance(model.get_submodule(weight.names[0].rpartition(".")[0]), Conv1D):
        held = transposed(source).read(dtype, place.stored).T  # [out, in] is the faster order to read
    else:
        held = source.read(dtype, place.stored)
    if dtype == weight.dtype and not place.streamed:
        return nn.Parameter(held, requires_grad=False)
    flipped = held.ndim == 2 and not held.is_contiguous()
    in_memory = transposed(MemoryTensor(held.T)) if flipped else MemoryTensor(held)
    return LazyWeight(in_memory, weight.dtype, place.computes)
