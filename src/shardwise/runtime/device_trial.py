"""Tries what a model needs on a kind of device that is not known to have it, before that becomes the default."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardwise.errors import first_line
from shardwise.model.quantise import quantised_part
from shardwise.model.spec import ModelSpec
from shardwise.runtime.layers.experts import use_sourced_experts
from shardwise.runtime.miniature import TOKENS, build_miniature, own_logits

_TOLERANCE = 0.01  # of the norm


def fault_on(device: str, spec: ModelSpec, *, trains: bool) -> str | None:
    """Says how the device fails with this model's stored dtypes or its miniature. Returns None if it passes."""
    packed = filter(None, map(quantised_part, spec.sources.values()))
    dtypes = {part.dtype for source in packed for part in source.parts.values()}
    trials: dict[str, Callable[[str], Tensor]] = {f"{dtype} weights": partial(_widened, dtype) for dtype in dtypes}
    trials[f"a miniature {spec.model_class.__name__}"] = partial(_miniatures_results, spec, trains)
    for name, trial in trials.items():
        try:
            found, expected = trial(device).cpu(), trial("cpu")
        except Exception as error:  # a back end can raise anything for an operation or a dtype that it lacks
            return f"{name} raised {type(error).__name__}: {first_line(error).rstrip('.')}"
        if not (found - expected).norm() <= _TOLERANCE * expected.norm():
            return f"{name} gave other numbers than on the CPU"
    return None


def _widened(dtype: torch.dtype, device: str) -> Tensor:
    return torch.tensor([1.0, 2.0, 4.0]).to(dtype).to(device).float()


def _miniatures_results(spec: ModelSpec, trains: bool, device: str) -> Tensor:
    """Returns the logits, followed by the weights' gradients if the job trains."""
    miniature = build_miniature(spec).eval().to(device)
    use_sourced_experts(miniature)
    with torch.set_grad_enabled(trains):
        logits = own_logits(miniature, TOKENS[:6], TOKENS[6:11])
        if trains:
            logits.square().mean().backward()
    gradients = [weight.grad for weight in miniature.parameters() if weight.grad is not None]
    return torch.cat([each.detach().flatten() for each in (logits, *gradients)])
