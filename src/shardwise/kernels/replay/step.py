"""Replays a decoding step without its Python overhead, which rivals the arithmetic of a small model or of a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.kernels.replay.cpu_graph import Replay, Work
from shardwise.machine.capabilities import capabilities

Recorder = Callable[[Work, Tensor], tuple[Tensor, Replay | None]]


class ReplayedStep:
    """A step whose calls differ only in their input's values. It runs eagerly once, is recorded, then is replayed."""

    def __init__(self) -> None:
        self.forget()

    def forget(self, *, warm: bool = False) -> None:
        """Drop the recording, and its references to buffers and weights. A `warm` step is next recorded at once."""
        self._warm, self.was_replayed = warm, False
        self._recorded: tuple[Tensor, Tensor, Replay] | None = None
        self._hopeless = False

    @property
    def records_next(self) -> bool:
        return self._warm and self._recorded is None and not self._hopeless

    def __call__(self, work: Work, given: Tensor, device: torch.device, record: Recorder | None) -> Tensor:
        """Run the step on `given`. The next call may overwrite the result."""
        queued = capabilities(device).streams
        if self._recorded is not None:
            fixed, result, replay = self._recorded
            fixed.copy_(given, non_blocking=queued)
            with torch.no_grad():
                replay()
            self.was_replayed = True
            return result
        fixed = given.to(device, copy=True, non_blocking=queued)
        if record is None or self._hopeless or not self._warm:
            self._warm = True
            return work(fixed)
        result, again = record(work, fixed)
        self._recorded, self._hopeless = again and (fixed, result, again), again is None
        return result
