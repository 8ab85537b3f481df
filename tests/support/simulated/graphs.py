"""CUDA graphs: a capture fixes the operations, their buffers and all of Python's numbers, and may not synchronise."""

import torch

from tests.support.simulated import streams
from tests.support.simulated.clock import CLOCK


class _Pool:
    """Graphs that share memory have one of these, and the memory stays reserved while it lives."""


class Graph:
    def __init__(self):
        self._steps, self._work, self._valid = [], [], True
        self.overwritten = []
        """Pairs each tensor that was changed in place during the capture with its numbers before that."""

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        (self._stream,) = [stream for stream in streams.current if stream not in streams.DEFAULTS]
        self._stream.capture, self._pool = self, pool or _Pool()
        streams.counts.captures += 1

    def add(self, run, results, work):
        """`results` are the new host tensors that `run` gave, and `work` is its operations and bytes."""
        self._work.append(work)
        self._steps.append((run, results))

    def invalidate(self):
        self._valid = False
        raise RuntimeError("operation not permitted when stream is capturing")

    def capture_end(self):
        self._stream.capture = None
        while self.overwritten:  # or the first replay would add a second time to what an earlier graph made
            tensor, before = self.overwritten.pop()
            tensor.data.copy_(before)
        if not self._valid:
            raise RuntimeError("operation failed due to a previous error during capture")
        for result in (result for _, results in self._steps for result in results if result.is_floating_point()):
            result.data.fill_(torch.nan)  # a real capture computes nothing

    def replay(self):
        streams.counts.replays += 1
        index = self._stream.index
        CLOCK.queue(streams.current[index], sum(CLOCK.seconds(index, *work) for work in self._work))
        for run, results in self._steps:
            for result, fresh in zip(results, run(), strict=True):
                result.data.copy_(fresh)
