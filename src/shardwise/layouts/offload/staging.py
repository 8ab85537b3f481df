"""Host buffers that are used in turn, so that threads can read and write some while another is computed on."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from torch import Tensor


class StagingBuffer:
    def __init__(self, numbers: Tensor, threads: Executor) -> None:
        self.numbers, self._threads = numbers, threads
        self._jobs: list[Future[None]] = []

    def start(self, job: Callable[..., None], *arguments: Any) -> None:
        """Reads into this buffer, or writes out of it, in another thread."""
        self._jobs.append(self._threads.submit(job, *arguments))

    def wait(self) -> None:
        """Raises the error of a job that failed."""
        while self._jobs:
            self._jobs.pop().result()


class Staging:
    def __init__(self, memory: Tensor, threads: Executor) -> None:
        """`memory` is [buffers, numbers]."""
        self.buffers = [StagingBuffer(row, threads) for row in memory]
        self.size = memory.shape[1]
        self._turn = 0

    def next(self) -> StagingBuffer:
        """The buffer that has rested longest, once its jobs have finished."""
        self._turn = (self._turn + 1) % len(self.buffers)
        self.buffers[self._turn].wait()
        return self.buffers[self._turn]

    def wait(self) -> None:
        for buffer in self.buffers:
            buffer.wait()
