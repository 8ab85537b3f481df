"""Divides a module's experts between an accelerator, which keeps the most used, and the host or the disk."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise import compat
from shardwise.machine.capabilities import sent
from shardwise.runtime.layers.block_experts import Experts
from shardwise.weights.experts import Stacked, for_device, for_kernel
from shardwise.weights.sources import TensorSource

# Experts are ranked again after this many tokens, and their earlier uses then count for this much.
_PERIOD, _DECAY = 128, 0.75
# An exchange takes about as long as the host does for 16 uses, so a newcomer must be clearly ahead.
_LEAD_FACTOR, _LEAD_USES = 1.25, 16


class DividedExperts(Experts):
    """Each expert is held in one place. For a few rows, the host computes its own while the accelerator does."""

    def __init__(self, module: Any, home: str | None, lock: Callable[[TensorSource], None]) -> None:
        """The experts that are not kept are copied to `home` and locked there, or else stay where their sources are."""
        super().__init__(module)
        stacks = {name: getattr(module, name) for name in compat.expert_stacks(module)}
        self._weights = list(zip(*(each.experts for each in stacks.values()), strict=True))
        self._originals = [[weight.source for weight in expert] for expert in self._weights]
        self._device, self._home, self._lock = self._weights[0][0].device, home, lock
        self.stores: list[str | None] = [None] * len(self.numbers)
        self.is_resident, self._uses = False, np.zeros(len(self.numbers))
        self._room = self._tokens = self._host_rows = 0
        self._resident = self._table({})
        self._is_kept: Tensor | None = None
        """Marks the experts that the accelerator has. It is None until they are described, and while they move."""
        has_bias = self._activation is not None and module.has_bias
        self._biases = [getattr(module, f"{name}_bias")[:].cpu() if has_bias else None for name in stacks]

    def resize(self, share: float, host_rows: int, *, grow: bool) -> None:
        """Keeps this share of the experts, or without `grow` no more than before."""
        room = int(share * len(self.numbers) + 1e-6)
        self._room, self._host_rows = room if grow else min(room, self._room), host_rows
        if grow or str(self._device) in self.stores:
            self._rank()

    def note(self, experts: Sequence[int], rows: Sequence[int], tokens: int) -> None:
        if tokens:
            self._uses[experts] += rows
            self._tokens += tokens
        if self._tokens >= _PERIOD:
            self._rank()
            self._uses *= _DECAY ** min(self._tokens / _PERIOD, 4)
            self._tokens = 0

    def _rank(self) -> None:
        """Moves the experts that must leave the accelerator first, so that it never holds more than it has room for."""
        device = str(self._device)
        claims = np.where([each == device for each in self.stores], _LEAD_FACTOR * self._uses + _LEAD_USES, self._uses)
        ranked = (-claims).argsort(kind="stable").tolist()
        leaving, arriving = ([each for each in ranked if self.stores[each] == store] for store in (device, self._home))
        for at in reversed(range(len(ranked))):
            self._put(ranked[at], device if at < self._room else self._home)

    def _put(self, expert: int, store: str | None) -> None:
        weights, is_kept = self._weights[expert], store != self._home
        if self.stores[expert] != store:
            self._is_kept, self._on_device, self._resident = None, [], self._table({})
            copies = [each.held(store, inputs_first=self._inputs_first) for each in weights if store]
            for weight, source in zip(weights, copies or self._originals[expert], strict=True):
                weight.source = source
            self.stores[expert] = store
            for each in copies:
                self._lock(each)
        for weight in weights:
            weight.host_rows = 0 if is_kept else self._host_rows

    def _describe(self) -> Tensor:
        """In the accelerator's stacks, one of its own experts stands in for each that it lacks."""
        sources = [[weight.source for weight in expert] for expert in self._weights]
        is_kept, self._is_readable = [each != self._home for each in self.stores], True
        others = {at: for_kernel(each, self._inputs_first) for at, each in enumerate(sources) if not is_kept[at]}
        self._resident = self._table(others)
        if any(is_kept):
            listed = [each if here else sources[is_kept.index(True)] for each, here in zip(sources, is_kept, strict=True)]
            stacks = (for_device(Stacked(stack), self._inputs_first) for stack in zip(*listed, strict=True))
            self._on_device = [each for each in stacks if each]
            self._is_readable &= len(self._on_device) == 2
        return sent(torch.tensor(is_kept), self._device)

    def __call__(self, module: Any, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor | None:
        """The host waits once, for the tokens and their choices. Only those and the result cross the link."""
        is_few = 0 < chosen.numel() <= self._host_rows * len(self.numbers)
        if self._activation is None or not is_few or x.requires_grad or gates.requires_grad:
            return None
        self._is_kept = self._describe() if self._is_kept is None else self._is_kept
        if not self._is_readable:
            return None
        tokens, weights, choices = torch.cat([x, gates, chosen.float()], 1).cpu().split([x.shape[1], *[len(gates[0])] * 2], 1)
        y, choices = 0 * x.new_zeros(()), choices.long()
