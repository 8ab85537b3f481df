"""Runs a step again without its Python, which takes as long as a small model's arithmetic, or any GPU's."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.replay.cpu_graph import Replay

Work = Callable[[Tensor], Tensor]
Recorder = Callable[[Work, Tensor], tuple[Tensor, Replay | None]]


class ReplayedStep:
    """Work that differs only in its input's numbers. It is run plainly, then recorded, and from then on replayed."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Let go of the buffers, and of the weights as they are now."""
        self._warm = False
        self._recorded: tuple[Tensor, Tensor, Replay] | None = None
        self._hopeless = False

    def __call__(self, work: Work, given: Tensor, device: torch.device, record: Recorder | None) -> Tensor:
        """The result holds until the next call."""
        if self._recorded is not None:
            fixed, result, replay = self._recorded
            fixed.copy_(given)
            replay()
            return result
        fixed = given.to(device, copy=True)
        if record is None or self._hopeless or not self._warm:
            self._warm = True
            return work(fixed)
        result, again = record(work, fixed)
        self._recorded, self._hopeless = again and (fixed, result, again), again is None
        return result
