"""Records what passes through a model's blocks, forward and back, and compares two such records."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

SAMPLE_TEXT = "The keeper of the lighthouse climbed the stair at dusk, and lit the lamp."


@dataclass(frozen=True)
class Observation:
    outputs: Mapping[str, Tensor]
    """Holds each block's output, in the order in which the blocks ran."""
    gradients: Mapping[str, Tensor]
    """Holds the loss's gradient with respect to each block's input, last block first."""
    logits: Tensor
    beams: Sequence[Sequence[int]]
    beam_scores: Tensor


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    difference: float
    """This is the largest difference, relative to the norm of the reference run's tensor."""
    first_block: str | None = None


def watch_blocks(
    model: nn.Module, blocks: Sequence[str], loss: Callable[[], Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    outputs: dict[str, Tensor] = {}
    gradients: dict[str, Tensor] = {}

    def keep(store: dict[str, Tensor], name: str, tensor: Tensor) -> None:
        store[name] = tensor.detach().to("cpu", torch.float32)

    def before(name: str, _module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden = args[0].clone().requires_grad_()
        hidden.register_hook(partial(keep, gradients, name))
        return hidden, *args[1:]

    def after(name: str, _module: nn.Module, _args: object, output: Any) -> None:
        keep(outputs, name, output if isinstance(output, Tensor) else output[0])

    with ExitStack() as hooks, torch.enable_grad():
        for name in blocks:
            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(partial(before, name)))
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(after, name)))
        loss().backward()
    return outputs, gradients


def _difference(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:
        return float("inf")
    return float(((found - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def _by_block(name: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> Check:
    differences = {block: _difference(found[block], tensor) for block, tensor in expected.items()}
    first = next((block for block, difference in differences.items() if difference > tolerance), None)
    return Check(name, bool(differences) and first is None, max(differences.values(), default=float("inf")), first)


def compare(found: Observation, expected: Observation, tolerance: float, *, exact_beams: bool) -> list[Check]:
    """In half precision, rounding may swap beams of nearly equal score, so only the scores must agree."""
    logits, scores = _difference(found.logits, expected.logits), _difference(found.beam_scores, expected.beam_scores)
    return [
        _by_block("block outputs", found.outputs, expected.outputs, tolerance),
        Check("logits", logits <= tolerance, logits),
        Check("beams", scores <= tolerance and (found.beams == expected.beams or not exact_beams), scores),
        _by_block("gradient", found.gradients, expected.gradients, 5 * tolerance),
    ]
