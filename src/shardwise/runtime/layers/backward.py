"""Decides what backward does for a function: it computes the function again, or it calls a gradient of our own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise.machine.process import setting
from shardwise.machine.random_state import drawing_from, random_states

recomputing = ContextVar("recomputing", default=False)


def recomputed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function so that backward computes it again, with the same dropout masks, and nothing of it is kept.

    torch's `checkpoint` looks for devices only in the arguments by position, and keeps no random state on a Mac.
    So the random states are kept here, and an empty tensor on each device tells it whose autocast to repeat.
    """
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    devices = {each.device for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
    markers, states = [torch.empty(0, device=device) for device in devices], random_states(devices)
    return checkpoint(
        lambda *given: function(*given[len(markers) :], **kwargs),
        *markers,
        *args,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), _again(states)),
    )


@contextmanager
def _again(states: Mapping[torch.device, Tensor]) -> Iterator[None]:
    with drawing_from(states), setting(recomputing, True):
        yield


def with_backward(
    forward: Callable[..., Tensor], backward: Callable[..., Any], *inputs: Tensor | None, saves: bool = False
) -> Tensor:
    """Returns `forward(*inputs)`. `backward` maps its gradient, and the inputs if it `saves` them, to theirs."""
    output: Tensor = _WithBackward.apply(forward, backward, saves, *inputs)  # type: ignore[no-untyped-call]
    return output


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], backward: Any, saves: bool, *inputs: Tensor) -> Tensor:
        ctx.differentiate = backward
        ctx.save_for_backward(*inputs if saves else ())
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.differentiate(grad, *ctx.saved_tensors)
