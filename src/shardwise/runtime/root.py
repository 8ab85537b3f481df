"""The one module through which every pass enters, because distributed engines hook nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise import hf_internals
from shardwise.hf_internals import Model
from shardwise.model.structure import Structure


@dataclass(frozen=True)
class FastPaths:
    """What a probe showed this architecture to be right with. The default is the fallback: no fast path."""

    attention: bool = False
    """Our attention, with the shared cache, padded batches and prompts read in chunks."""
    packing: bool = False
    """Many sequences in one row."""
    head: bool = False
    """The logits are one linear layer's output, so the loss can work in chunks."""
    replay: bool = False
    """Decoding steps can have one shape and read no number in Python, so that one can be recorded and run again."""
    experts: bool = False
    """It has stacked experts, and they can be computed one at a time by our linear layer."""


class Autocast(NamedTuple):
    """Mixed precision: the arithmetic on this type of device is narrower than the weights."""

    device_type: str
    dtype: torch.dtype


class Root(nn.Module):
    """Layouts and engines replace the model's weights. Nothing else here changes once it is built."""

    def __init__(self, model: Model, structure: Structure, fast: FastPaths, autocast: Autocast | None = None) -> None:
        super().__init__()
        self.model, self.structure, self.fast, self._autocast = model, structure, fast, autocast
        self.autocast_dtype = autocast and autocast.dtype
        self._rotaries = hf_internals.rotary_modules(model)

    def forward(self, work: Callable[["Root"], Any]) -> Any:
        if self._autocast is None:
            return work(self)
        with torch.autocast(*self._autocast, cache_enabled=False):  # the cache keeps a copy of each weight it casts
            return work(self)

    def forget_lengths(self) -> None:
        """Dynamic rotary scaling remembers the longest sequence so far; make it follow the next one."""
        for rotary in self._rotaries:
            hf_internals.reset_rotary(rotary)
