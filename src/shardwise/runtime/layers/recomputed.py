"""Calls a function so that backward computes it again, with the same dropout masks, and nothing of it is kept."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwise.machine.random_state import drawing_from, random_states


def recomputed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's `checkpoint` looks for devices only in the arguments by position, and keeps no random state on a Mac.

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
        context_fn=lambda: (nullcontext(), drawing_from(states)),
    )
