"""The weights that kernels read in place: plain tensors, and matrices of 4-bit codes."""

import ctypes
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import launch, variant

_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_FOUR_BITS = 3
_RUN = 32  # codes that the kernels look up together


@dataclass(frozen=True)
class FourBits:
    """A 4-bit matrix in bitsandbytes' row-major layout. Each value is `table[code] * scales[its block]`."""

    codes: Tensor
    """Two in each byte, the first in its high half."""
    table: Tensor
    scales: Tensor
    block: int
    stored_shape: tuple[int, int]
    transposed: bool = False

    def __post_init__(self) -> None:
        count = self.stored_shape[0] * self.stored_shape[1]
        sizes = [(len(each), each.dtype, each.is_contiguous()) for each in (self.codes, self.table, self.scales)]
        wanted = [(-(-count // 2), torch.uint8), (16, torch.float32), (-(-count // self.block), torch.float32)]
        if sizes != [(*each, True) for each in wanted] or self.block.bit_count() != 1 or self.block < _RUN:
            raise ValueError(f"{sizes} is not a 4-bit matrix of {self.stored_shape} in blocks of {self.block}")

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    @property
    def T(self) -> "FourBits":
        return replace(self, transposed=not self.transposed)

    def to(self, dtype: torch.dtype) -> Tensor:
        return self.widened(dtype).T if self.transposed else self.widened(dtype)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ self.T + bias` through a dequantised copy, for products that no C kernel takes."""
        return functional.linear(x, self.to(x.dtype), bias)

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The dequantised matrix in `stored_shape`, whether or not it is marked as transposed."""
        if not (variant() and is_readable(self)):
            return self.torch_widened().to(dtype)
        matrix = self.scales.new_empty(self.stored_shape)
        launch("widen", Stored(self), matrix, matrix.numel(), torch.get_num_threads())
        return matrix.to(dtype)

    def torch_widened(self) -> Tensor:
        count = self.stored_shape[0] * self.stored_shape[1]
        pairs = torch.stack([self.table[:, None].expand(16, 16), self.table.expand(16, 16)], 2).view(256, 2)
        numbers = pairs.index_select(0, self.codes.int()).view(-1)[:count]
        whole = count // self.block
        numbers[: whole * self.block].view(whole, self.block).mul_(self.scales[:whole, None])
        numbers[whole * self.block :].mul_(self.scales[-1:])
        return numbers.view(self.stored_shape)


Matrix = Tensor | FourBits


def is_readable(matrix: Matrix) -> bool:
    if isinstance(matrix, FourBits):
        return matrix.codes.is_cpu and matrix.stored_shape[1] % _RUN == 0
    return matrix.is_cpu and matrix.dtype in _DTYPE_CODES


def is_transposed(matrix: Matrix) -> bool:
    """Whether the matrix is stored column by column."""
    return matrix.transposed if isinstance(matrix, FourBits) else matrix.stride(0) == 1 != matrix.stride(1)


class Stored(ctypes.Structure):
    """`struct matrix` of matrix.h. It keeps the tensors alive that it points to."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "table", "scales")),
        *((name, ctypes.c_int64) for name in ("block_bits", "stride", "dtype")),
    )

    def __init__(self, matrix: Matrix) -> None:
        if isinstance(matrix, FourBits):
            pointers = (each.data_ptr() for each in (matrix.codes, matrix.table, matrix.scales))
            super().__init__(*pointers, matrix.block.bit_length() - 1, matrix.stored_shape[1], _FOUR_BITS)
        else:
            matrix = matrix if is_transposed(matrix) or matrix.stride(1) == 1 else matrix.contiguous()
            stride = matrix.stride()[is_transposed(matrix)]
            super().__init__(matrix.data_ptr(), None, None, 0, stride, _DTYPE_CODES[matrix.dtype])
        self.matrix, self.transposed = matrix, is_transposed(matrix)
