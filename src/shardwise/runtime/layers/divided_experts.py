"""Divides a module's experts between an accelerator, which keeps the most used, and the host or the disk."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.mixture import StoredExpert
from shardwise.machine.capabilities import sent
from shardwise.runtime.layers.block_experts import Experts
from shardwise.weights.experts import SLAB_BYTES, Stacked, for_device, for_kernel, in_slot, slots_on
from shardwise.weights.sources import TensorSource

# Experts are ranked again after this many tokens, and their earlier uses then count for this much.
_PERIOD, _DECAY = 128, 0.75
# An exchange takes about as long as the host does for 16 uses, so a newcomer must be clearly ahead.
_LEAD_FACTOR, _LEAD_USES = 1.25, 16


class DividedExperts(Experts):
    """Each expert is held in one place. For a few rows, the host computes its own while the accelerator does."""

    def __init__(self, module: Any, share: float, lock: Callable[[TensorSource], None] | None) -> None:
        """With `lock`, the host has a copy of each expert that is not kept. Otherwise they stay in their sources."""
        super().__init__(module)
        self._weights = list(zip(*(each.experts for each in self._stacks), strict=True))
        self._originals = [[weight.source for weight in expert] for expert in self._weights]
        self._host_biases = [each if each is None else each[:].cpu() for each in self._biases]
        self._device, self._lock, self.is_resident = self._stacks[0].device, lock, False
        self._uses, self._tokens, self._resident = np.zeros(len(self.numbers)), 0, self._table({})
        self.kept: list[tuple[int, Sequence[Tensor]]] = []
        """Lists the accelerator's experts with their slots, a slab after another."""
        self._is_absent: Tensor | None = None
        """Marks the other experts. It is None until the accelerator's have been described to its kernels."""
        self.resize(share, grow=True)
        for expert in self._absent():
            self._send_home(expert)

    def resize(self, share: float, *, grow: bool) -> None:
        """Keeps this share of the experts, or without `grow` no more than before."""
        room, sizes = round(share * len(self.numbers)), [each.held_bytes for each in self._weights[0]]
        if room == len(self.kept) or (room > len(self.kept) and not grow):
            return
        in_slab = max(SLAB_BYTES // sum(sizes), 1)
        while len(self.kept) > room or len(self.kept) % in_slab:  # Only the last slab may be a short one.
            self._send_home(self.kept.pop()[0])
        while count := min(in_slab, room - len(self.kept)):
            for slots in zip(*(slots_on(self._device, count, size) for size in sizes), strict=True):
                self.kept.append(self._keep(self._absent()[0], slots))

    def note(self, rows: Mapping[int, int], tokens: int) -> None:
        self._uses[[*rows]] += [*rows.values()]
        self._tokens += tokens
        if self._tokens < _PERIOD:
            return
        least_first = sorted(enumerate(self.kept), key=lambda each: self._uses[each[1][0]])
        for (at, (leaving, slots)), arriving in zip(least_first, self._absent(), strict=False):
            if self._uses[arriving] > _LEAD_FACTOR * self._uses[leaving] + _LEAD_USES:
                self._send_home(leaving)
                self.kept[at] = self._keep(arriving, slots)
        self._uses, self._tokens = _DECAY * self._uses, 0

    def _absent(self) -> list[int]:
        """Lists the experts that the accelerator lacks, the most used first."""
        return [each for each in (-self._uses).argsort(kind="stable").tolist() if not self._weights[each][0].cached]

    def _keep(self, expert: int, slots: Sequence[Tensor]) -> tuple[int, Sequence[Tensor]]:
        for weight, original, slot in zip(self._weights[expert], self._originals[expert], slots, strict=True):
            copy = in_slot(slot, weight.held(str(self._device), inputs_first=self._inputs_first))
            weight.source, weight.cached = original, repeat(copy).__next__
        self._resident[expert], self._is_absent = StoredExpert(), None
        return expert, slots

    def _send_home(self, expert: int) -> None:
        self._is_absent, self._on_device = None, []
        for weight in self._weights[expert]:
            if self._lock:
                weight.source = weight.held("cpu", inputs_first=self._inputs_first)
                self._lock(weight.source)
            weight.cached = None
        stored = for_kernel([each.source for each in self._weights[expert]], self._inputs_first)
        self._table({expert: stored}, self._resident)

    def __call__(self, module: Any, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor | None:
        """The host waits once, for the tokens and their choices. Only those and the result cross the link."""
        is_few = 0 < chosen.numel() <= self._stacks[0].host_rows * len(self.numbers)
        if self._activation is None or not (is_few and self._is_readable) or x.requires_grad or gates.requires_grad:
            return None
        if self.kept and self._is_absent is None:  # One of the accelerator's experts stands in for each that it lacks.
            listed = [each if each[0].cached else self._weights[self.kept[0][0]] for each in self._weights]
            stacks = (Stacked([each.in_hand for each in stack]) for stack in zip(*listed, strict=True))
            self._on_device = [matrix for each in stacks if (matrix := for_device(each, self._inputs_first))]
            self._is_absent = sent(torch.tensor([not each[0].cached for each in self._weights]), self._device)
        if self.kept and len(self._on_device) < 2:
            return None
        given = torch.cat([chosen.float(), gates, x], 1).cpu()
        choices, weights, tokens = given.tensor_split([chosen.shape[1], 2 * chosen.shape[1]], 1)
        y = self._grouped(module, x, chosen, gates, self._is_absent) if self.kept else 0
        self._compute(self._host_biases, choices.long(), tokens, weights, None, of_host := torch.empty(x.shape))
        self.note(Counter(choices.long().flatten().tolist()), len(x))
        return (y + sent(of_host, x.device)).to(x.dtype)
