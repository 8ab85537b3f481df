"""Finds the build of the C kernels that suits this CPU, and calls them."""

import ctypes
import logging
import os
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.kernels.replay.cpu_graph import recording

logger = logging.getLogger(__name__)

Argument: TypeAlias = "Tensor | ctypes.Structure | ctypes.Array[Any] | float | None"

_POOL_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
# How many pointers, integers and floats each kernel takes, in that order.
_SIGNATURES = {
    "use_thread_pool": (3, 0, 0),
    "product": (5, 5, 0),
    "mixture": (11, 7, 0),
    "find_activation": (3, 2, 0),
    "by_inputs": (7, 9, 0),
    "widen": (2, 3, 0),
    "to_four_bits": (5, 4, 0),
    "step_attention": (8, 11, 2),
    "prompt_attention": (7, 9, 1),
    "dropout": (2, 4, 1),
    "norm": (4, 4, 1),
    "lora_rows": (7, 7, 0),
    "gelu": (3, 2, 0),
    "log_sum_exp": (2, 3, 0),
    "elementwise": (4, 2, 0),
    "store_rows": (4, 10, 0),
    "in_turn": (1, 1, 0),
    "cache_buffers": (4, 1, 0),
}


def _runnable_variants() -> list[str]:
    wide = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    return [*wide, "baseline"]


def usable_variants() -> list[str]:
    """The builds that are installed and that this CPU can run, fastest first."""
    return [name for name in _runnable_variants() if _file(name).exists()]


def _file(name: str) -> Path:
    return Path(__file__).with_name(f"_{name}.abi3.so")


@cache
def variant() -> str | None:
    """The build in use. SHARDWISE_KERNELS can name a slower one, or `off`."""
    runnable = _runnable_variants()
    wanted = os.environ.get("SHARDWISE_KERNELS") or runnable[0]
    if wanted == "off":
        return None
    if wanted not in runnable:
        choices = ", ".join([*runnable, "off"])
        raise ShardwiseError(f"SHARDWISE_KERNELS is '{wanted}'. On this CPU it can be one of: {choices}.")
    installed = usable_variants()
    if wanted not in installed:
        logger.warning(
            "The %s build of the C kernels failed when shardwise was installed, so the CPU is slower. Install gcc or "
            "clang, and reinstall with `pip install --verbose` to see any error. SHARDWISE_KERNELS=off hides this.",
            wanted,
        )
    return next((name for name in runnable[runnable.index(wanted) :] if name in installed and _open(name)), None)


@cache
def _open(name: str) -> ctypes.CDLL | None:
    # A lookup in torch's own library also searches the OpenMP runtime that it links.
    torch_library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(torch_library, each) for each in _POOL_FUNCTIONS):
        return None
    kernels = ctypes.CDLL(str(_file(name)))
    if not all(hasattr(kernels, symbol) for symbol in _SIGNATURES):
        raise ShardwiseError(f"{_file(name)} is left from another version of shardwise. Delete it, and reinstall.")
    for symbol, (pointers, integers, floats) in _SIGNATURES.items():
        kernel = getattr(kernels, symbol)
        kernel.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_float] * floats
        kernel.restype = None
    kernels.use_thread_pool(*(getattr(torch_library, each) for each in _POOL_FUNCTIONS))
    return kernels


@cache
def formats_of(build: str | None) -> list[str]:
    """The formats of matrix that a build reads, in the order in which it numbers them."""
    kernels = _open(build) if build else None
    return (ctypes.c_char_p.in_dll(kernels, "format_names").value or b"").decode().split() if kernels else []


def takes(*tensors: Tensor) -> bool:
    """Whether the C kernels are available and accept these tensors, which must be float32 and on the CPU."""
    return variant() is not None and all(each.is_cpu and each.dtype is torch.float32 for each in tensors)


class KernelCall:
    """A C kernel with its arguments. Nothing is checked here, so the caller must have checked every size and stride."""

    def __init__(self, kernel: str, *arguments: Argument, calls: Sequence["KernelCall"] = ()) -> None:
        self.name, self.function = kernel, getattr(_open(variant()), kernel)
        self.raw = list(map(_raw, arguments))
        # A replay uses raw pointers, so the tensors must stay alive, and so must those of the calls that this makes.
        self._arguments, self.calls = arguments, calls

    def __call__(self) -> None:
        self.function(*self.raw)


def _raw(argument: Argument) -> float:
    if isinstance(argument, int | float):
        return argument
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return 0 if argument is None else ctypes.addressof(argument)


def launch(kernel: str, *arguments: Argument) -> None:
    """Call a C kernel, and add the call to the step that is being recorded, if any."""
    call = KernelCall(kernel, *arguments)
    call()
    if graph := recording.get():
        graph.add(call)


def in_turn(calls: Sequence[KernelCall]) -> KernelCall:
    """One call that makes all of these."""
    packed = b"".join(
        _layout(call.name).pack(ctypes.c_void_p.from_buffer(call.function).value, *call.raw) for call in calls
    )
    table = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)
    return KernelCall("in_turn", table, len(calls), calls=calls)


@cache
def _layout(kernel: str) -> struct.Struct:
    """`struct call` of in_turn.c: the function, 24 words and 4 floats."""
    pointers, integers, floats = _SIGNATURES[kernel]
    return struct.Struct(f"={1 + pointers}Q{integers}q{8 * (24 - pointers - integers)}x{floats}f{4 * (4 - floats)}x")
