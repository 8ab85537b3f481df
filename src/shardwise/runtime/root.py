"""Every pass enters through `Root`, because distributed trainers hook nothing else."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from shardwise import compat
from shardwise.compat import Model
from shardwise.errors import ShardwiseError, first_line
from shardwise.machine.capabilities import is_out_of_memory
from shardwise.model.structure import Structure
from shardwise.runtime.layers.adapters import hook_adapters
from shardwise.runtime.layers.linear import autocast_input
from shardwise.runtime.layers.loss import TailKind


@dataclass(frozen=True)
class FastPaths:
    """Says which fast paths the probe found correct for this architecture. By default none is on."""

    attention: bool = False
    """Our attention works, as does the shared cache unless `own_cache`."""
    packing: bool = False
    """Sequences can share a row."""
    head: bool = False
    """The logits are one linear layer's output, after `head_tail`, so the loss can work in chunks."""
    replay: bool = False
    """Decoding steps can have one shape and read no number in Python, so that one can be recorded and run again."""
    experts: bool = False
    """It has stacked experts, and they can be computed one at a time by our linear layer."""
    head_tail: TailKind = "none"
    joining: bool = False
    """Rows at different positions can share a step, so a prompt can join a running batch."""
    trees: bool = False
    """Prompts can be read packed, after a prefix that is cached, and one pass can check a tree of draft tokens."""
    own_cache: bool = False
    """Our attention suits it, but decoding needs the model's own cache."""
    own_padding: bool = False
    """Over the model's own cache, a prompt that is padded on the left gives what it gives alone."""
    whole_prompts: bool = False
    """A recurrent block cannot go on from its state with several tokens, so a prompt is read in one pass."""
    tiles: bool = False
    """All of a block but its one attention works on each token alone, so a packed row can run in tiles."""
    parts: bool = False
    """A chunk of a prompt can attend to the cache a part at a time."""

    @property
    def shared_cache(self) -> bool:
        return self.attention and not self.own_cache

    @property
    def prompt_chunks(self) -> bool:
        return self.shared_cache and not self.whole_prompts


class Autocast(NamedTuple):
    """Holds the arguments of `torch.autocast`, for mixed precision."""

    device_type: str
    dtype: torch.dtype


def _narrowed(_rotary: nn.Module, _inputs: object, output: object) -> object:
    """Float32 cosines and sines would widen the queries and keys, which attention then narrows again."""
    if isinstance(output, tuple) and all(
        isinstance(each, torch.Tensor) and each.is_floating_point() for each in output
    ):
        return tuple(map(autocast_input, output))
    return output


class Root(nn.Module):
    """Layouts and trainers replace the model's weights. Nothing else here changes once it is built."""

    def __init__(
        self,
        model: Model,
        structure: Structure,
        fast: FastPaths,
        autocast: Autocast | None = None,
        router_aux_loss_coef: float = 0,
        undropped: Collection[str] = (),
    ) -> None:
        """A module that has one of the dropout rates named in `undropped` stays in evaluation mode."""
        super().__init__()
        self._steady = [module for module in model.modules() if any(name in vars(module) for name in undropped)]
        self.router_aux_loss_coef = router_aux_loss_coef
        self.model, self.structure, self.fast, self.autocast = model, structure, fast, autocast
        self.autocast_dtype = autocast and autocast.dtype
        self._rotaries = compat.rotary_modules(model)
        for rotary in self._rotaries if autocast else ():
            rotary.register_forward_hook(_narrowed)
        self.has_adapters = hook_adapters(model)
        self.recurrent = any(map(compat.holds_state, compat.cache_layers(model.config)))
        self.scan_chunk = max(compat.scan_chunks(model), default=1)
        self.longest_shared_row = compat.longest_shared_row(model)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._steady:
            module.training = False
        return self

    def forward(self, work: Callable[["Root"], Any]) -> Any:
        try:
            if self.autocast is None:
                return work(self)
            with torch.autocast(*self.autocast, cache_enabled=False):  # the cache keeps a copy of each weight it casts
                return work(self)
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
            if self.fast.attention or self.fast.head or is_out_of_memory(error):
                raise
            raise ShardwiseError(
                f"{type(self.model).__name__} cannot run on text with this config: {first_line(error)}.\n"
                "Check that transformers itself generates with it. --debug shows where it failed."
            ) from error

    @property
    def balances_experts(self) -> bool:
        """Only training passes add the load-balancing loss."""
        return self.training and self.router_aux_loss_coef > 0

    def forget_lengths(self) -> None:
        """Resets dynamic rotary scaling, which remembers the longest sequence so far."""
        for rotary in self._rotaries:
            compat.reset_rotary(rotary)
