"""Picks the fastest kernel for each matrix product. Autograd tracks none of them."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.gpu.products import DeviceMatrix, described
from shardwise.kernels.library import launch, variant
from shardwise.kernels.matrix import FLOAT_FORMATS, Matrix, PackedMatrix, Stored, format_of, is_readable, is_transposed
from shardwise.kernels.replay.cpu_graph import recording


def _is_intel() -> bool:
    with suppress(OSError), Path("/proc/cpuinfo").open() as facts:
        return "GenuineIntel" in facts.read(256)
    return False


FEW_ROWS = 32
STACK_BYTES = 400 << 10
"""A product takes this much stack per thread."""
_SOME_ROWS, _SLAB_ROWS = 64, 256
_BAND_NUMBERS, _DEVICE_BAND_NUMBERS = 1 << 20, 1 << 25
_CAPABILITY = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
# torch's default, MKL, is slow for a wide head, and leaves AVX-512 unused on AMD processors. Elsewhere it is up to
# twice as fast as oneDNN if a matrix is transposed.
_ONEDNN_IF_CONTIGUOUS = _CAPABILITY in ("AVX2", "AVX512")
_ONEDNN_ALWAYS = _CAPABILITY == "AVX512" and not _is_intel()


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + bias` in x's dtype. The weight is [out, in], of any strides and dtype."""
    outputs, inputs = weight.shape
    if x.shape[-1] != inputs or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"cannot multiply {tuple(x.shape)} by a weight of {tuple(weight.shape)}")
    if reads_in_place(x, weight):
        return _c_linear(x, weight, bias)
    if matrix := _for_triton(x, weight):
        return matrix.linear(x, bias)
    if x.is_cpu and x.dtype is torch.float32 and x.numel() and outputs:
        weight = weight.to(x.dtype)
        if _ONEDNN_ALWAYS or (_ONEDNN_IF_CONTIGUOUS and x.is_contiguous() and weight.is_contiguous()):
            dense = weight if weight.T.is_contiguous() else weight.contiguous()
            bias = None if bias is None else bias.float().contiguous()
            y: Tensor = torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")
            return y
    return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def _for_triton(x: Tensor, weight: Matrix) -> DeviceMatrix | None:
    return described(weight) if isinstance(weight, PackedMatrix) and x.numel() and not x.is_cpu else None


def needs_no_copy(x: Tensor, weight: Matrix) -> bool:
    """Says whether `linear` takes this weight whole. If not, a large one is multiplied in tiles."""
    is_alike = isinstance(weight, Tensor) and (weight.dtype, weight.device) == (x.dtype, x.device)
    return is_alike or reads_in_place(x, weight) or _for_triton(x, weight) is not None


def rough_linear(x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
    """Multiplies by a draft in NF4 that is read in place. Its values may be rounded to integers, which is 1% off."""
    return _c_linear(x, weight, bias, "draft")


def reads_in_place(x: Tensor, weight: Matrix) -> bool:
    """Says whether a C kernel computes this product without a float32 copy of the weight."""
    if not (x.is_cpu and x.numel() and is_readable(weight)):
        return False
    rows = x.numel() // x.shape[-1]
    if x.dtype is not torch.float32:
        return rows <= FEW_ROWS and (isinstance(weight, PackedMatrix) or x.dtype is weight.dtype)
    if rows <= FEW_ROWS or is_transposed(weight) or variant() == "baseline":
        return rows <= FEW_ROWS  # for more, BLAS is faster
    return rows <= _SOME_ROWS or (isinstance(weight, PackedMatrix) and format_of(weight) not in FLOAT_FORMATS)


def add_product(total: Tensor, left: Tensor, right: Tensor, factor: float = 1.0) -> None:
    """Adds `factor * left @ right.T` to `total`, without a temporary of that size."""
    if left.dtype is total.dtype and not (total.is_cpu and _ONEDNN_ALWAYS):
        total.addmm_(left, right.T, alpha=factor)
        return
    rows = max((_BAND_NUMBERS if total.is_cpu else _DEVICE_BAND_NUMBERS) // total.shape[1], 1)
    for first in range(0, len(total), rows):
        total[first : first + rows].add_(linear(left[first : first + rows], right), alpha=factor)


def prepared_bytes(rows: int, inputs: int) -> int:
    """The room that product.h needs for the rounded inputs of a product."""
    return (rows if rows < 4 else rows + -rows % 16) * (inputs + -inputs % 256) * 4


def _c_linear(x: Tensor, weight: Matrix, bias: Tensor | None, read_as: str | None = None) -> Tensor:
    (outputs, inputs), stored, wide = weight.shape, Stored(weight, read_as), x.float().contiguous()
    rows, y = x.numel() // inputs, wide.new_empty((*x.shape[:-1], outputs))
    bias = None if bias is None else bias.float().contiguous()
    rounds = isinstance(weight, PackedMatrix) and stored.format not in FLOAT_FORMATS and not stored.transposed
    room = graph.scratch if (graph := recording.get()) else wide.new_empty
    scratch = room(prepared_bytes(min(rows, _SLAB_ROWS), inputs) // 4) if rounds else None
    launch("product", wide, stored, bias, y, scratch, rows, inputs, outputs, stored.transposed, torch.get_num_threads())
    return y.to(x.dtype)
