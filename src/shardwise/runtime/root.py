"""The one module through which every pass enters, because distributed engines hook nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from shardwise import hf_internals
from shardwise.hf_internals import Model
from shardwise.model.structure import Structure
from shardwise.replay.step import Recorder, ReplayedStep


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


class Root(nn.Module):
    def __init__(self, model: Model, structure: Structure, fast: FastPaths) -> None:
        super().__init__()
        self.model, self.structure, self.fast = model, structure, fast
        self.input_device = torch.device("cpu")
        """Where inputs go, and where the model's code between its blocks computes."""
        self.autocast: torch.dtype | None = None
        self.head_gradient_factor: float | None = None
        """If set, the loss adds the head's gradient, times this, straight to the sum, and autograd does not."""
        self.replays = WeakSet[ReplayedStep]()
        """Those of decodings in progress, which hold on to weights."""
        self.recorder: Recorder | None = None
        """None if this layout's steps cannot be recorded."""
        self._rotaries = hf_internals.rotary_modules(model)

    def forward(self, work: Callable[["Root"], Any]) -> Any:
        if self.autocast is None:
            return work(self)
        with torch.autocast(self.input_device.type, self.autocast):
            return work(self)

    def forget_lengths(self) -> None:
        """Dynamic rotary scaling remembers the longest sequence so far; make it follow the next one."""
        for rotary in self._rotaries:
            hf_internals.reset_rotary(rotary)
