"""Matrix products by the fastest route for their size. None of them records a gradient."""

import os

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import library

FEW_ROWS = 32
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

# oneDNN keeps about 400 KiB of generated code for each of the last 1024 shapes, and passes seldom repeat their
# number of rows. One pass has fewer shapes than this. Both caches read their limit at their first use.
for _cache in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "48")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in x's dtype. The weight is [out, in], stored in any order and dtype."""
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"cannot multiply {tuple(x.shape)} by a weight of {tuple(weight.shape)}")
    if reads_in_place(x, weight):
        if x.dtype is torch.float32:
            return _few_rows(x, weight, bias)
        return _few_rows(x.float(), weight, bias).to(x.dtype)
    if _HAS_ONEDNN and x.is_cpu and x.dtype is torch.float32 and x.numel() and outputs:
        # torch's default, MKL, leaves AVX-512 unused on AMD processors and is half as fast there.
        bias = None if bias is None else bias.float().contiguous()
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, _dense(weight.float()), bias, "none", [], "")
        return y
    return plain_linear(x, weight, bias)


def reads_in_place(x: Tensor, weight: Tensor) -> bool:
    """Whether the C kernel takes this product, and so makes no widened copy of the weight."""
    return (
        x.is_cpu
        and weight.is_cpu
        and 0 < x.numel() <= FEW_ROWS * x.shape[-1]
        and weight.dtype in _DTYPE_CODES
        and x.dtype in (torch.float32, weight.dtype)
        and library() is not None
    )


def plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _dense(weight: Tensor) -> Tensor:
    return weight if weight.is_contiguous() or weight.T.is_contiguous() else weight.contiguous()


def _few_rows(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    kernels = library()
    assert kernels is not None
    outputs, inputs = weight.shape
    x, weight = x.contiguous(), _dense(weight)
    bias = None if bias is None else bias.float().contiguous()
    y = x.new_empty((*x.shape[:-1], outputs))
    kernels.few_rows(
        x.data_ptr(),
        weight.data_ptr(),
        None if bias is None else bias.data_ptr(),
        y.data_ptr(),
        x.numel() // inputs,
        inputs,
        outputs,
        _DTYPE_CODES[weight.dtype],
        not weight.is_contiguous(),
        torch.get_num_threads(),
    )
    return y
