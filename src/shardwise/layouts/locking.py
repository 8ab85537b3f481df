"""Page-locks streamed weights where they lie on the host, so that an accelerator reads them at the link's rate."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.machine.capabilities import capabilities
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Composite
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import MemoryTensor, TensorSource, Transposed

logger = logging.getLogger(__name__)


class PageLock:
    """Of one storage, for as long as this object lives."""

    def __init__(self, tensor: Tensor, device: str) -> None:
        self.readers: set[Any] = set()
        """The streams that have copied from it."""
        stack, whole = ExitStack(), torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        stack.enter_context(capabilities(device).page_locked(whole))
        weakref.finalize(self, _unlock, stack, self.readers).atexit = False


def _unlock(stack: ExitStack, readers: set[Any]) -> None:
    with stack:
        for stream in readers:
            stream.synchronize()


_locks = weakref.WeakValueDictionary[int, PageLock]()


def lock_of(tensor: Tensor) -> PageLock | None:
    return _locks.get(tensor.untyped_storage().data_ptr())


def locked(source: TensorSource, device: str) -> list[PageLock]:
    """What cannot be locked goes on through a staging buffer."""
    locks = []
    for tensor in (each for each in _memory_of(source) if each.is_cpu and each.nbytes):
        try:
            locks.append(
                _locks.setdefault(tensor.untyped_storage().data_ptr(), lock_of(tensor) or PageLock(tensor, device))
            )
        except ShardwiseError as error:
            logger.debug("%s", error)
    return locks


def _memory_of(source: TensorSource) -> Iterator[Tensor]:
    if isinstance(source, MemoryTensor):
        yield source.tensor
    elif isinstance(source, Transposed):
        yield from _memory_of(source.stored)
    elif isinstance(source, PlusProduct):
        yield from _memory_of(source.base)
    elif isinstance(source, PackedSource):
        yield from (tensor for part in source.parts.values() for tensor in _memory_of(part.source))
    elif isinstance(source, Composite):
        yield from (tensor for member in source.members for tensor in _memory_of(member))
