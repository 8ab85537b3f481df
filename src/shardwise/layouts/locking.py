"""Page-locks streamed weights where they lie on the host, so that an accelerator reads them at the link's rate."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import capabilities
from shardwise.weights.sources import MemoryTensor, TensorSource

logger = logging.getLogger(__name__)

_readers: dict[int, set[Any]] = {}


@contextmanager
def page_locked(tensor: Tensor, device: str) -> Iterator[None]:
    """Locks a tensor's whole storage. It is unlocked once the streams that copied from it have finished."""
    storage = tensor.untyped_storage()
    with capabilities(device).page_locked(torch.empty(0, dtype=torch.uint8).set_(storage)):
        _readers[storage.data_ptr()] = set()
        try:
            yield
        finally:
            for stream in _readers.pop(storage.data_ptr()):
                stream.synchronize()


def readers_of(tensor: Tensor) -> set[Any] | None:
    """The streams that have copied from this tensor's storage, or None if it is not locked."""
    return _readers.get(tensor.untyped_storage().data_ptr())


def lock_pages(source: TensorSource, device: str) -> None:
    """Locks a source's host memory until the source is collected. What cannot be locked is staged when it is copied."""
    for each in source.walk():
        if isinstance(each, MemoryTensor) and each.tensor.is_cpu and each.nbytes and readers_of(each.tensor) is None:
            lock = ExitStack()
            try:
                lock.enter_context(page_locked(each.tensor, device))
            except ShardwiseError as error:
                logger.debug("%s", error)
            weakref.finalize(each, lock.close).atexit = False
