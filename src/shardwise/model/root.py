"""The one module through which every pass enters, because distributed engines hook nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from shardwise.model.anatomy import Anatomy
from shardwise.model.internals import Model
from shardwise.model.replay import Recorder, Repeated


@dataclass(frozen=True)
class FastPaths:
    """What a probe showed this architecture to be right with. The default is the plain path."""

    attention: bool = False
    """Our attention, with the shared cache, padded batches and prompts read in chunks."""
    packing: bool = False
    """Many sequences in one row."""
    head: bool = False
    """The logits are one linear layer's output, so the loss can work in chunks."""
    replay: bool = False
    """Decoding steps can have one shape and read no number in Python, so that one can be recorded and run again."""


class Root(nn.Module):
    def __init__(self, model: Model, anatomy: Anatomy, fast: FastPaths) -> None:
        super().__init__()
        self.model, self.anatomy, self.fast = model, anatomy, fast
        self.home = torch.device("cpu")
        """Where inputs go, and where the model's code between its blocks computes."""
        self.autocast: torch.dtype | None = None
        self.head_gradient_factor: float | None = None
        """If set, the loss adds the head's gradient, times this, straight to the sum, and autograd does not."""
        self.replays = WeakSet[Repeated]()
        """Those of decodings in progress, which hold on to weights."""
        self.recorder: Recorder | None = None
        """None if this layout's steps cannot be recorded."""
        self._rotaries = [module for module in model.modules() if hasattr(module, "original_max_seq_len")]

    def forward(self, work: Callable[["Root"], Any]) -> Any:
        if self.autocast is None:
            return work(self)
        with torch.autocast(self.home.type, self.autocast):
            return work(self)

    def forget_lengths(self) -> None:
        """Dynamic rotary scaling remembers the longest sequence so far; make it follow the next one."""
        for rotary in self._rotaries:
            for name in [name for name in vars(rotary) if name.endswith("max_seq_len_cached")]:
                if getattr(rotary, name) > rotary.original_max_seq_len:
                    setattr(rotary, name, rotary.original_max_seq_len)
                    prefix = name.removesuffix("max_seq_len_cached")
                    setattr(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq"))
