"""Dropout whose mask is computed from a seed. It is cheap on a CPU, and need not depend on a pass's tiles."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, wrap_torch_function

from shardwise.kernels.activations import seeded_dropout
from shardwise.kernels.library import variant
from shardwise.machine.capabilities import capabilities_for
from shardwise.runtime.layers.backward import with_backward


@wrap_torch_function(lambda x, p: (x,))
def dropout(x: Tensor, p: float) -> Tensor:
    """On a CPU, torch takes as long to draw a mask as the layers around it take to run."""
    if 0 < p < 1 and not capabilities_for(x).fast_dropout and x.dtype is torch.float32 and variant() is not None:
        return _dropped(x, p, _new_seed())
    return functional.dropout(x, p)


def _new_seed() -> int:
    return int(torch.randint(2**32, ()))


def _dropped(x: Tensor, rate: float, seed: int, first: int = 0) -> Tensor:
    drop = partial(seeded_dropout, rate=rate, seed=seed, first=first)
    return with_backward(drop, lambda grad: [drop(grad)], x)


class CheapDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, p=self.p) if self.training else input


class TileDropout(TorchFunctionMode):
    """Inside it, each dropout takes this tile's part of one mask for all tokens. The first tile draws the `seeds`."""

    def __init__(self, seeds: list[int], start: int, tokens: int) -> None:
        super().__init__()
        self._seeds, self._start, self._tokens, self._calls = seeds, start, tokens, count()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (dropout, functional.dropout) or not (0 < kwargs["p"] < 1 and kwargs.get("training", True)):
            return function(*args, **kwargs or {})
        if (call := next(self._calls)) == len(self._seeds):
            self._seeds.append(_new_seed())
        return _dropped(args[0], kwargs["p"], self._seeds[call], self._start * (args[0].numel() // self._tokens))
