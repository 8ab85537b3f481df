"""Reuses the memory of freed tensors on the host, without raising the peak. See csrc/buffer_cache.c."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardwise.kernels.library import KernelCall, variant

_TORCH_FUNCTIONS = (
    "_ZN3c1015GetCPUAllocatorEv",
    "_ZN3c1022GetDefaultCPUAllocatorEv",
    "_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh",
    "_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE",
)


@contextmanager
def reusing_buffers() -> Iterator[None]:
    """Inside this block, a new tensor takes the pages of a freed one of its size. Its end frees all that was kept."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = [getattr(library, name) for name in _TORCH_FUNCTIONS if hasattr(library, name)]
    if variant() is None or len(functions) < len(_TORCH_FUNCTIONS):
        yield
        return
    addresses = [ctypes.c_void_p.from_buffer(function).value for function in functions]
    KernelCall("cache_buffers", *addresses, 1)()
    try:
        yield
    finally:
        KernelCall("cache_buffers", *addresses, -1)()
