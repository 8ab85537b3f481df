"""transformers' own model on the CPU, with none of our layers, holding one block's weights at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from shardwise.checkpoint.sources import TensorSource
from shardwise.layouts.stream import assign
from shardwise.model import internals
from shardwise.model.anatomy import Weight, find_anatomy
from shardwise.model.blueprint import Blueprint
from shardwise.model.internals import Model


def plain_model(blueprint: Blueprint, *, whole: bool) -> Model:
    """With `whole`, every weight is read once and stays."""
    model = blueprint.skeleton()
    model.generation_config = blueprint.generation_config
    internals.use_attention(model, "eager")
    for name, buffer in model.named_buffers():
        if name in blueprint.sources:
            buffer.copy_(blueprint.sources[name].read())
    for unit in find_anatomy(model, blueprint.sources).units:
        visiting = [] if whole or unit.loose else [weight for weight in unit.weights if weight.streamable]
        _read(model, blueprint.sources, [weight for weight in unit.weights if weight not in visiting])
        _drop(model, visiting)
        for module in {model.get_submodule(name) for name in unit.modules} if visiting else ():
            module.forward = partial(_visit, model, blueprint.sources, visiting, module.forward)
    return model


def _read(model: Model, sources: Mapping[str, TensorSource], weights: Sequence[Weight]) -> None:
    for weight in weights:
        assign(model, weight, sources[weight.names[0]].read(torch.float32))


def _drop(model: Model, weights: Sequence[Weight]) -> None:
    for weight in weights:
        assign(model, weight, torch.tensor(torch.nan).expand(weight.shape))


def _visit(
    model: Model,
    sources: Mapping[str, TensorSource],
    weights: Sequence[Weight],
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    def with_weights(*inputs: Any) -> Any:
        _read(model, sources, weights)
        try:
            return forward(*inputs, **kwargs)
        finally:
            _drop(model, weights)

    # Autograd would keep every block's weights for backward. This reads them again instead.
    return checkpoint(with_weights, *args, use_reentrant=False) if torch.is_grad_enabled() else with_weights(*args)
