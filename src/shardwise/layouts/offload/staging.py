"""Host buffers that are used in turn, so that threads can read and write some while another is computed on."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from torch import Tensor

from shardwise.layouts.device_buffers import DeviceBuffer, device_buffers
from shardwise.machine.devices import HOST
from shardwise.weights.stores import Store


class StagingBuffer:
    """Room for a tile on the host. Its `twin` is the same on the device that computes, unless that is the host."""

    def __init__(self, numbers: Tensor, twin: DeviceBuffer | None, threads: Executor) -> None:
        self.numbers, self.twin, self._threads = numbers, twin, threads
        self.last_tile: tuple[Store, int] | None = None
        """The store and the place of what it last held, which may still be on its way back."""
        self._jobs: list[Future[None]] = []

    def start(self, job: Callable[..., None], *arguments: Any) -> None:
        """Reads into this buffer, or writes out of it, in another thread."""
        self._jobs.append(self._threads.submit(job, *arguments))

    def wait(self) -> None:
        """Raises the error of a job that failed."""
        while self._jobs:
            self._jobs.pop().result()

    def wait_for_device(self) -> None:
        if self.twin:
            self.twin.released.synchronize()


class Staging:
    def __init__(self, memory: Tensor, device: str, threads: Executor) -> None:
        """`memory` is [buffers, numbers]."""
        twins = [None] * len(memory) if device == HOST else device_buffers(device, len(memory), memory[0].nbytes)
        self.buffers = [StagingBuffer(row, twin, threads) for row, twin in zip(memory, twins, strict=True)]
        self.size = memory.shape[1]
        self._turn = 0

    def next(self) -> StagingBuffer:
        """The buffer that has rested longest, once its jobs have finished."""
        self._turn = (self._turn + 1) % len(self.buffers)
        self.buffers[self._turn].wait()
        return self.buffers[self._turn]

    def wait(self) -> None:
        for buffer in self.buffers:
            buffer.wait_for_device()
            buffer.wait()
