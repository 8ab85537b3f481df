"""bitsandbytes' own kernels for NF4 and FP4 matrices, on the accelerators that have them."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.errors import import_extra
from shardwise.kernels.matrix import PackedMatrix
from shardwise.machine.capabilities import capabilities


def has_kernels(device: str | torch.device) -> bool:
    """Whether bitsandbytes quantises and multiplies there. If not, we quantise on the host and torch dequantises."""
    return capabilities(device).bitsandbytes and _is_installed()


@cache
def _is_installed() -> bool:
    return find_spec("bitsandbytes") is not None


def takes(_: Tensor, weight: PackedMatrix) -> bool:
    return has_kernels(weight.codes.device)


def linear(x: Tensor, weight: PackedMatrix, bias: Tensor | None) -> Tensor:
    state, bias = _state(weight, x.dtype), None if bias is None else bias.to(x.dtype)
    if weight.transposed or weight.stored_shape[1] % state.blocksize:
        return functional.linear(x, weight.to(x.dtype), bias)
    y: Tensor = _library().matmul_4bit(x, weight.codes, state, bias=bias)
    return y


def widened(weight: PackedMatrix, dtype: torch.dtype) -> Tensor:
    matrix: Tensor = _library().functional.dequantize_4bit(weight.codes[:, None], _state(weight, dtype))
    return matrix


def _state(weight: PackedMatrix, dtype: torch.dtype) -> Any:
    packing, shape = weight.packing, torch.Size(weight.stored_shape)
    assert packing is not None
    block = 1 << packing.block_bits
    return _library().functional.QuantState(packing.scales, shape, packing.table, block, packing.kind, dtype)


def _library() -> Any:
    return import_extra("bitsandbytes", "bitsandbytes")
