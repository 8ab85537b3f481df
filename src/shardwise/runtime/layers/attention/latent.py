"""A decoding step of multi-head latent attention, as in DeepSeek, computed on the cached latents themselves.

The model would expand every cached latent into each head's key and value, in every step. Both expansions are linear,
so the keys' one is applied to the query instead, and the values' one to the result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.runtime.layers.lazy_weight import LazyWeight
from shardwise.weights.experts import Concatenated
from shardwise.weights.sources import TensorSource


def unless_stand_ins(expand: Callable[..., tuple[Tensor, Tensor]], *states: Tensor) -> tuple[Tensor, ...]:
    """Wraps a model's expansion, so that in a decoding step the cache's stand-ins reach attention as they are."""
    return states if hasattr(states[0], "layer") else expand(*states)


def latent_step(module: Any, query: Tensor, width: int, attend: Callable[[Tensor, int], Tensor]) -> Tensor:
    """The query and the result are [rows, heads, size]. A latent and its rotary key have `width` numbers."""
    projection = module.kv_b_proj
    rank, by_head = projection.in_features, query.transpose(0, 1)
    plain = query.shape[-1] - (width - rank)  # the part of a query that is not rotated
    to_latents, to_values = _expansions(projection, query, plain)
    absorbed = torch.cat([to_latents(by_head[..., :plain]), by_head[..., plain:]], -1)
    mixed = attend(absorbed.transpose(0, 1), width)[..., :rank]
    return to_values(mixed.transpose(0, 1)).transpose(0, 1)


def _expansions(projection: nn.Linear, query: Tensor, plain: int) -> tuple[Callable[[Tensor], Tensor], ...]:
    """Gives the products of [heads, rows, size] with each head's matrix for keys, and with its matrix for values."""
    heads, source = query.shape[1], getattr(getattr(projection, "weight", None), "source", None)
    if isinstance(projection, nn.Linear) and isinstance(source, Concatenated) and len(source.members) == 2 * heads:
        # A GGUF file has these matrices apart, so they are multiplied while they are packed.
        return partial(_by_head, source.members[0::2], True), partial(_by_head, source.members[1::2], False)
    matrix = _matrix(projection, query).reshape(heads, -1, projection.in_features)  # [heads, plain + value size, rank]
    return lambda x: x @ matrix[:, :plain], lambda x: x @ matrix[:, plain:].mT


def _by_head(matrices: Sequence[TensorSource], inputs_first: bool, x: Tensor) -> Tensor:
    move = partial(Tensor.to, device=x.device)
    return torch.stack([each.matmul(own, None, inputs_first, move) for each, own in zip(matrices, x, strict=True)])


def _matrix(projection: nn.Linear, like: Tensor) -> Tensor:
    """[out, in]. Under an adapter that is being trained, or ZeRO-3, only a call to the module shows all of it."""
    if not isinstance(projection, nn.Linear) or not projection.weight.numel():
        transposed: Tensor = projection(torch.eye(projection.in_features, dtype=like.dtype, device=like.device))
        return transposed.T
    if isinstance(weight := projection.weight, LazyWeight):
        return untraced(partial(weight.source.read, like.dtype, like.device))
    return weight.to(like.dtype)
