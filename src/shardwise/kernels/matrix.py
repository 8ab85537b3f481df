"""The weights that products take: plain tensors, and quantised matrices that stay packed."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import torch
from torch import Tensor

from shardwise.kernels.encoding import dequantised, unpacked
from shardwise.kernels.library import formats_of, launch, variant

RUN = 32
"""Codes that the kernels decode together. They read a packed matrix only if its rows are whole runs."""
PLAIN_DTYPES = torch.float32, torch.float16, torch.bfloat16
FLOAT_FORMATS = "four_bits", "fp8"
"""The packed formats whose numbers are not small integers. Products with any other round their inputs to 16 bits."""
_UNSIGNED = {*(f"int{bits}" for bits in range(1, 8)), "uint8"}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class PackedMatrix:
    """A quantised matrix in a format of `encodings.toml`. Each value is its code's number times its block's scale."""

    format: str
    codes: Tensor
    """A row of bytes for each row. Those of "four_bits" are flat, as are its scales: blocks run on from row to row."""
    stored_shape: tuple[int, int]
    scales: Tensor | None = None
    """GGUF's formats keep theirs among the codes. The others' are float32, but for MXFP4's and NVFP4's."""
    block: tuple[int, int] = (1, 1)
    """The rows and columns that share a scale. The last blocks may be cut short."""
    table: Tensor | None = None
    """What the codes stand for, or the zero points of unsigned integers, or the divisor of NVFP4's scales."""
    groups: Tensor | None = None
    """Each column's block, where blocks are not runs of columns."""
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    @property
    def stride(self) -> int:
        """Counts the bytes from one row of codes to the next."""
        return self.codes.stride(0) * self.codes.itemsize if self.codes.ndim == 2 else self.stored_shape[1] // 2

    @property
    def kernel_block(self) -> tuple[int, int]:
        """The kernels take a block as its rows, and the power of two that covers its columns."""
        return min(self.block[0], self.stored_shape[0]), (self.block[1] - 1).bit_length()

    @cached_property
    def suits_kernels(self) -> bool:
        """They need contiguous rows, which may be any distance apart, and one scale for each run of codes."""
        if not all(each is None or each.stride(-1) == 1 or each.shape[-1] == 1 for each in (self.codes, self.scales)):
            return False
        if self.scales is None or self.format == "nvfp4":
            return self.scales is None or self.scales.dtype is torch.float8_e4m3fn
        height, width = self.block
        if self.format in _UNSIGNED:  # they find a zero point at its scale's index, which counts on from row to row
            is_dense = all(each is None or each.is_contiguous() for each in (self.scales, self.table))
            if height > 1 or self.groups is not None or not is_dense:
                return False
        return width >= self.stored_shape[1] or (width.bit_count() == 1 and width >= RUN)

    def to(self, dtype: torch.dtype) -> Tensor:
        """Dequantises the matrix."""
        if is_readable(self):
            matrix = self.codes.new_empty(self.stored_shape, dtype=torch.float32)
            launch("widen", Stored(self), matrix, *self.stored_shape, torch.get_num_threads())
        else:
            matrix = self.torch_widened()
        return matrix.to(dtype).T if self.transposed else matrix.to(dtype)

    def torch_widened(self) -> Tensor:
        """The dequantised matrix in float32 and `stored_shape`, by torch alone, on the device of the codes."""
        codes, scales, table, (rows, columns) = self.codes, self.scales, self.table, self.stored_shape
        if scales is None:
            return dequantised(codes, self.format, table).view(rows, columns)
        if self.format in _UNSIGNED:
            numbers = unpacked(codes, bits := int(self.format[-1]))[:, :columns].float()
            # Without zero points, the middle code stands for 0.
            numbers = numbers.sub_(1 << bits - 1) if table is None else self._by_block(Tensor.sub_, numbers, table)
        elif self.format.endswith("fp4"):
            numbers = _e2m1_pairs(codes.device).index_select(0, codes.flatten().int()).view(rows, columns)
            if table is None:  # MXFP4's scales are exponents, of which 0 is a subnormal
                scales = (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)
            else:
                scales = scales.float() / table
        elif table is not None:  # each byte has two 4-bit codes, the first in its high half
            numbers = torch.cartesian_prod(table, table).index_select(0, codes.int()).view(1, -1)[:, : rows * columns]
            scales = scales[None]
        else:
            numbers = codes.float()
        return self._by_block(Tensor.mul_, numbers, scales).view(rows, columns)

    def _by_block(self, change: Callable[[Tensor, Tensor], Tensor], numbers: Tensor, factors: Tensor) -> Tensor:
        """Changes each block of the numbers in place, by its own factor."""
        if self.groups is not None:
            return change(numbers, factors.index_select(1, self.groups))
        (rows, columns), (height, width) = numbers.shape, self.block
        factors, whole = factors[:, None].expand(-1, min(height, rows), -1).flatten(0, 1)[:rows], columns // width
        change(numbers[:, : whole * width].unflatten(1, (whole, width)), factors[:, :whole, None])
        change(numbers[:, whole * width :], factors[:, -1:])
        return numbers


Matrix = Tensor | PackedMatrix


@cache
def _e2m1_pairs(device: torch.device) -> Tensor:
    """The two values that each byte stands for. The first is in its low half."""
    values = torch.tensor([*_E2M1, *(-each for each in _E2M1)], dtype=torch.float32, device=device)
    return torch.cartesian_prod(values, values).flip(1)


def format_of(matrix: Matrix) -> str | None:
    if isinstance(matrix, Tensor):
        return str(matrix.dtype)
    return matrix.format if matrix.suits_kernels else None


def is_readable(matrix: Matrix) -> bool:
    """Whether the C kernels are available and read this matrix in place."""
    suits = matrix.is_cpu if isinstance(matrix, Tensor) else matrix.codes.is_cpu and matrix.stored_shape[1] % RUN == 0
    return suits and format_of(matrix) in formats_of(variant())


def is_transposed(matrix: Matrix) -> bool:
    """Whether the matrix is stored column by column."""
    return matrix.transposed if isinstance(matrix, PackedMatrix) else matrix.stride(0) == 1 != matrix.stride(1)


class Stored(ctypes.Structure):
    """`struct matrix` of matrix.h. It keeps the tensors alive that it points to."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "table", "scales")),
        *((name, ctypes.c_int64) for name in ("block_bits", "block_rows", "scales_stride", "stride", "dtype")),
    )

    def __init__(self, matrix: Matrix, read_as: str | None = None) -> None:
        self.transposed, self.format = is_transposed(matrix), read_as or format_of(matrix) or ""
        if isinstance(matrix, PackedMatrix):
            super().__init__(matrix.codes.data_ptr(), stride=matrix.stride)
            if matrix.table is not None:
                self.table = matrix.table.data_ptr()
            if (scales := matrix.scales) is not None:
                self.scales, self.scales_stride = scales.data_ptr(), scales.stride(0) * scales.itemsize
                self.block_rows, self.block_bits = matrix.kernel_block
        else:
            matrix = matrix if self.transposed or matrix.stride(1) == 1 else matrix.contiguous()
            super().__init__(matrix.data_ptr(), stride=matrix.stride(1 if self.transposed else 0))
        self.matrix, self.dtype = matrix, formats_of(variant()).index(self.format)
