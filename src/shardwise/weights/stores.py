"""Sources that can be written too. Training keeps float32 weights, gradients and optimizer state in them."""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from shardwise.errors import explaining
from shardwise.sizes import format_size
from shardwise.weights.open_file import OpenFile
from shardwise.weights.sources import FileTensor, MemoryTensor, TensorSource

_FLOAT = 4


class WorkingFile(OpenFile):
    """A file of zeros that has no name, so that the system frees it however the process ends.

    Its space is reserved at the start. Written pages count against a container's memory until they reach the disk, so
    a writer waits when `dirty_limit` bytes of them are outstanding.
    """

    def __init__(self, folder: Path, size: int, dirty_limit: int) -> None:
        self.path, self._dirty_limit = folder, dirty_limit
        with self._reporting(f"A working file of {format_size(size)} cannot be made"):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                file.truncate(size)
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size)
                super().__init__(folder, os.dup(file.fileno()))
        self._lock, self._flusher = threading.Lock(), ThreadPoolExecutor(1)
        self._flushing: Future[None] | None = None
        self._dirty = set[int]()
        """The offsets written since the last flush began. Writing one again dirties no more pages."""
        self._dirty_bytes = 0

    def check_unchanged(self) -> None:
        """No other program can reach it."""

    def read(self, offset: int, buffer: memoryview) -> None:
        with self._reporting("The working file cannot be read"):
            while buffer:
                if not (count := os.preadv(self.descriptor, [buffer], offset)):
                    raise OSError("it ends early")
                offset, buffer = offset + count, buffer[count:]

    def write(self, offset: int, buffer: memoryview) -> None:
        with self._reporting("The working file cannot be written"):
            first, size = offset, len(buffer)
            while buffer:
                count = os.pwrite(self.descriptor, buffer, offset)
                offset, buffer = offset + count, buffer[count:]
            self._bound_dirty_pages(first, size)

    def _bound_dirty_pages(self, offset: int, size: int) -> None:
        """One half of the limit is flushed while the other is written."""
        with self._lock:
            self._dirty_bytes += 0 if offset in self._dirty else size
            self._dirty.add(offset)
            if self._dirty_bytes >= self._dirty_limit // 2:
                if self._flushing is not None:
                    self._flushing.result()
                self._flushing = self._flusher.submit(os.fsync, self.descriptor)
                self._dirty, self._dirty_bytes = set(), 0

    def close(self) -> None:
        self._flusher.shutdown()
        self._reader.shutdown(cancel_futures=True)
        self.drop_descriptor()

    @contextmanager
    def _reporting(self, failure: str) -> Iterator[None]:
        remedy = "Free some space or give another --offload-folder. With --resume, a job goes on from what it saved."
        with explaining(f"{failure} in {self.path}", remedy, OSError):
            yield


class FileStore(FileTensor):
    """A tensor in the working file. `first` counts numbers, as in the flattened tensor."""

    file: WorkingFile

    def __init__(self, file: WorkingFile, offset: int, shape: Sequence[int]) -> None:
        super().__init__(file, offset, shape, torch.float32)

    def load(self, first: int, target: Tensor) -> None:
        self.file.read(self.offset + first * _FLOAT, target.numpy().data.cast("B"))

    def save(self, first: int, values: Tensor) -> None:
        self.file.write(self.offset + first * _FLOAT, values.numpy().data.cast("B"))


class MemoryStore(MemoryTensor):
    """A contiguous tensor on the host or on a device."""

    def numbers(self, first: int, count: int) -> Tensor:
        return self.tensor.view(-1)[first : first + count]

    def load(self, first: int, target: Tensor) -> None:
        target.copy_(self.numbers(first, len(target)))

    def save(self, first: int, values: Tensor) -> None:
        self.numbers(first, len(values)).copy_(values)


Store = FileStore | MemoryStore


def fill(store: Store, source: TensorSource) -> None:
    """Copies a tensor into a store, a tile at a time."""
    for start, tile in source.tiles():
        store.save(start * store.row_bytes // _FLOAT, tile.to("cpu", torch.float32).contiguous().view(-1))
