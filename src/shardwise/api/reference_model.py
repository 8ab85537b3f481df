"""transformers' own model on the CPU, with none of our layers, holding one block's weights at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from shardwise import compat
from shardwise.compat import Model
from shardwise.layouts.stream import assign
from shardwise.model.spec import ModelSpec
from shardwise.model.structure import Weight, find_structure
from shardwise.model.towers import drop_towers
from shardwise.weights.sources import TensorSource


def reference_model(spec: ModelSpec, *, whole: bool) -> Model:
    """With `whole`, every weight is read once and stays."""
    model = drop_towers(spec.skeleton())
    model.generation_config = spec.generation_config
    compat.use_attention(model, "eager")
    for name, buffer in model.named_buffers():
        if name in spec.sources:
            buffer.copy_(spec.sources[name].read())

    def visit(weights: Sequence[Weight], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def with_weights(*inputs: Any) -> Any:
            _read(model, spec.sources, weights)
            try:
                return forward(*inputs, **kwargs)
            finally:
                _drop(model, weights)

        # Autograd would keep every block's weights for backward. This reads them again instead.
        return checkpoint(with_weights, *args, use_reentrant=False) if torch.is_grad_enabled() else with_weights(*args)

    for unit in find_structure(model, spec.sources).units:
        visiting = [] if whole or unit.loose else [weight for weight in unit.weights if weight.streamable]
        _read(model, spec.sources, [weight for weight in unit.weights if weight not in visiting])
        _drop(model, visiting)
        for module in {model.get_submodule(name) for name in unit.modules} if visiting else ():
            module.forward = partial(visit, visiting, module.forward)
    return model


def _read(model: Model, sources: Mapping[str, TensorSource], weights: Sequence[Weight]) -> None:
    for weight in weights:
        assign(model, weight, sources[weight.names[0]].read(torch.float32))


def _drop(model: Model, weights: Sequence[Weight]) -> None:
    for weight in weights:
        assign(model, weight, torch.tensor(torch.nan).expand(weight.shape))
