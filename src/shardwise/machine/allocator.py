"""Every setting of the whole process that shardwise changes."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from shardwise.sizes import KIB, MIB


def release_memory() -> None:
    """Hand back what the allocators hold and no tensor uses."""
    if trim := _glibc("malloc_trim"):
        trim(0)
    with suppress(RuntimeError, NotImplementedError):
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()


def tune_allocator(*, frugal: bool, training: bool = False) -> None:
    """Make glibc return freed tensors to the system at once, or keep their pages, which is faster."""
    if mallopt := _glibc("mallopt"):
        trim_threshold, mmap_threshold = -1, -3
        largest = 18 * MIB if training else 32 * MIB  # among kept activations, chunks of logits would leave holes
        mallopt(mmap_threshold, 128 * KIB if frugal else largest)
        mallopt(trim_threshold, MIB if frugal else 256 * MIB)


def _glibc(function: str) -> "ctypes._NamedFuncPointer | None":
    return getattr(ctypes.CDLL(None), function, None) if sys.platform == "linux" else None


HUGE_PAGE = 2 * MIB


def host_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros on huge pages, which cost nothing until written and go back to the system when dropped."""
    count = math.prod(shape)
    if count * dtype.itemsize < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype)
    # The kernel aligns a mapping only if its length is whole huge pages. The spare end is never touched.
    size = count * dtype.itemsize
    memory = mmap.mmap(-1, size + -size % HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size - size % HUGE_PAGE)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(*shape)
