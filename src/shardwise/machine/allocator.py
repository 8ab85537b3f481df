"""Host memory for tensors: huge pages, glibc's malloc thresholds, and giving memory back to the system."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from shardwise.sizes import KIB, MIB

HUGE_PAGE = 2 * MIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def release_memory() -> None:
    """Hands back what the allocators hold and no tensor uses."""
    if trim := _glibc("malloc_trim"):
        trim(0)
    with suppress(RuntimeError, NotImplementedError):
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()


def tune_allocator(*, release_freed: bool, training: bool = False) -> None:
    """With `release_freed`, freed tensors go back to the system at once. Keeping their pages is faster."""
    largest = 18 * MIB if training else 32 * MIB  # chunks of logits between saved activations would fragment the heap
    _set_thresholds(*((128 * KIB, MIB) if release_freed else (largest, 256 * MIB)))


def restore_allocator() -> None:
    """Restores the thresholds that the environment names, or else the highest that glibc adjusts its own to.

    glibc can neither report its thresholds, nor go back to adjusting them once they have been set.
    """
    tunables = dict(each.partition("=")[::2] for each in os.environ.get("GLIBC_TUNABLES", "").split(":"))

    def threshold(kind: str, usual: int) -> int:
        variable = os.environ.get(f"MALLOC_{kind.upper()}_THRESHOLD_", "")
        given = tunables.get(f"glibc.malloc.{kind}_threshold") or variable
        return min(int(given), 2**31 - 1) if given.isdecimal() else usual

    _set_thresholds(threshold("mmap", 32 * MIB), threshold("trim", 64 * MIB))


def _set_thresholds(mmap_from: int, trim_from: int) -> None:
    if mallopt := _glibc("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, mmap_from)
        mallopt(_M_TRIM_THRESHOLD, trim_from)


@cache
def _glibc(function: str) -> "ctypes._NamedFuncPointer | None":
    return getattr(ctypes.CDLL(None), function, None) if sys.platform == "linux" else None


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
