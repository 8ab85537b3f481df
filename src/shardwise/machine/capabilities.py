"""What each kind of device can do. Code asks this table, and never tests a device's type itself.

The tests' simulated devices have a row too, so every branch that a GPU takes also runs without one.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.sizes import MIB, format_size

GPU = "cuda"
"""This is the kind that a bare index means where there is no accelerator, and that `--hardware` describes."""
_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable
# Only torch's own allocator for GPUs raises `OutOfMemoryError`. Drivers and libraries say so in a plain error.
_OUT_OF_MEMORY = re.compile(r"(MPS backend|CUDA( driver)? error:|Triton Error \S+) out of memory|.*_ALLOC_FAILED")


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


@contextmanager
def _registered(tensor: Tensor) -> Iterator[None]:
    runtime = torch.cuda.cudart()
    if error := int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _FOR_ALL_DEVICES)):
        with suppress(RuntimeError):  # the next launch reports the same error, and so clears it
            torch.zeros(1, device=GPU)
        raise ShardwiseError(
            f"The GPU's driver could not page-lock {format_size(tensor.nbytes)} more of host memory (error {error}).\n"
            "Lower --max-memory for cpu, so that more goes to disk."
        )
    try:
        yield
    finally:
        runtime.cudaHostUnregister(tensor.data_ptr())


@dataclass(frozen=True)
class Capabilities:
    """The defaults suit an accelerator of which nothing is known."""

    complete: bool = False
    """torch has every operation and dtype there. Any other device is a default only for a model that it can run."""
    streams: bool = False
    """Copies can overlap arithmetic, through streams, events and pinned host memory."""
    allocate_pinned: Callable[[int], Tensor] = _pinned
    """Allocates this many bytes of page-locked host memory, if it has streams."""
    page_locked: Callable[[Tensor], AbstractContextManager[None]] = _registered
    """Locks a host tensor's pages where they lie, for as long as the context lasts, if it has streams."""
    graphs: bool = False
    """Its torch module can capture and replay a `CUDAGraph`."""
    fused_attention: bool = False
    """torch has fused attention kernels for it that support dropout."""
    grouped_attention: bool = False
    """Its fused attention takes grouped heads as they are. On a GPU they could get the kernel that keeps all scores."""
    varlen_attention: bool = False
    """One call attends within each of many packed sequences, in half precision."""
    step_attention: bool = False
    """Our Triton kernels attend to the paged cache in place."""
    packed_products: bool = False
    """Our Triton kernels multiply by packed matrices and by stacks of experts, and dequantise."""
    fused_norm: bool = False
    fused_optimizer: bool = False
    fast_dropout: bool = True
    """torch draws dropout's masks quickly. Where it does not, we compute them from a seed."""
    sparse_gradients: bool = False
    """Adding an embedding's sparse gradient is faster than adding a dense one."""
    bitsandbytes: bool = False
    """bitsandbytes has kernels that quantise there."""
    bfloat16: bool = False
    """Its torch module can say whether the current device computes in bfloat16."""
    selectable: bool = False
    """One of several devices is current, for the collectives and kernels that name none."""
    collectives: str | None = None
    """This is the back end of torch.distributed, if gloo does not serve it."""
    shares_host_memory: bool = False
    capped: bool = False
    """Its torch module can hold the allocator to a share of the device."""
    workspace_bytes: int = 0
    """Its BLAS library takes this much, with the allocator's partly used segments."""
    graph_bytes: int = 0
    """A captured graph takes this much, besides its tensors."""
    host_library_bytes: int = 0
    """This is what its libraries take on the host."""


TABLE = {
    "cpu": Capabilities(
        complete=True, grouped_attention=True, fused_optimizer=True, fast_dropout=False, sparse_gradients=True
    ),
    GPU: Capabilities(
        complete=True,
        streams=True,
        graphs=True,
        fused_attention=True,
        varlen_attention=True,
        step_attention=True,
        packed_products=True,
        fused_norm=True,
        fused_optimizer=True,
        bitsandbytes=True,
        bfloat16=True,
        selectable=True,
        capped=True,
        collectives="nccl",
        workspace_bytes=128 * MIB,
        graph_bytes=64 * MIB,
        host_library_bytes=1024 * MIB,
    ),
    "mps": Capabilities(shares_host_memory=True),
    "xpu": Capabilities(bfloat16=True),
}
_UNKNOWN = Capabilities()
traced_for = ContextVar("traced_for", default="cpu")
"""The planner traces a pass on meta tensors, which take the paths of this type of device."""
sender = ContextVar[Callable[[Tensor, torch.device], Tensor] | None]("sender", default=None)
"""During a pass of a split model, this does the work of `sent`."""


def capabilities(device: str | torch.device) -> Capabilities:
    return TABLE.get(device.partition(":")[0] if isinstance(device, str) else device.type, _UNKNOWN)


def capabilities_for(tensor: Tensor) -> Capabilities:
    return capabilities(traced_for.get() if tensor.is_meta else tensor.device)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns the tensor on the device. A copy from the host does not wait for the work that is queued there."""
    if tensor.device == device:
        return tensor
    if send := sender.get():
        return send(tensor, device)
    return tensor.to(device, non_blocking=tensor.is_cpu and capabilities(device).streams)


@cache
def side_stream(device: torch.device, *_purpose: object) -> Any:
    """Returns the same stream each time, because the allocator keeps separate memory for each."""
    return torch.get_device_module(device).Stream(device)


def is_out_of_memory(error: BaseException) -> bool:
    says_so = isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.match(str(error)))
    return isinstance(error, torch.OutOfMemoryError) or says_so


def current_device(name: str | torch.device) -> AbstractContextManager[None]:
    """Collectives, kernels and queries that name no device use this one."""
    device = torch.device(name)
    return torch.get_device_module(device).device(device) if capabilities(device).selectable else nullcontext()
