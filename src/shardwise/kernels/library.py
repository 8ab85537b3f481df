"""Finds the build of the C kernels that suits this CPU."""

import ctypes
import os
from functools import cache
from pathlib import Path

import torch

_POOL_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
# How many pointers, integers and floats each kernel takes, in that order.
_SIGNATURES = {"use_thread_pool": (3, 0, 0), "few_rows": (4, 6, 0), "step_attention": (7, 9, 1), "dropout": (2, 4, 1)}


def usable_variants() -> list[str]:
    """The builds that are installed and that this CPU can run, fastest first."""
    runs = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    return [name for name in [*runs, "baseline"] if _file(name).exists()]


def _file(name: str) -> Path:
    return Path(__file__).with_name(f"_{name}.abi3.so")


@cache
def variant() -> str | None:
    """The build in use. SHARDWISE_KERNELS can name a slower one, or `off`."""
    wanted = os.environ.get("SHARDWISE_KERNELS")
    return next((name for name in usable_variants() if wanted in (None, name) and _open(name)), None)


@cache
def _open(name: str) -> ctypes.CDLL | None:
    # A lookup in torch's own library also searches the OpenMP runtime that it links.
    torch_library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(torch_library, function) for function in _POOL_FUNCTIONS):
        return None
    kernels = ctypes.CDLL(str(_file(name)))
    for function, (pointers, integers, floats) in _SIGNATURES.items():
        kernel = getattr(kernels, function)
        kernel.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_float] * floats
        kernel.restype = None
    kernels.use_thread_pool(*(getattr(torch_library, function) for function in _POOL_FUNCTIONS))
    return kernels


def library() -> ctypes.CDLL | None:
    name = variant()
    return _open(name) if name else None
