"""The weights that products take: plain tensors, and quantised matrices that stay packed."""

import ctypes
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from shardwise.kernels.library import formats_of, launch, variant

RUN = 32
"""Codes that the kernels decode together. They read a packed matrix only if its rows are whole runs."""
PLAIN_DTYPES = torch.float32, torch.float16, torch.bfloat16
FLOAT_FORMATS = "four_bits", "fp8"
"""The packed formats whose numbers are not small integers. Products with any other round their inputs to 16 bits."""


@dataclass(frozen=True)
class Packing:
    """What kernels need to know of a packed matrix, beside its codes. Its tensors are the matrix's own."""

    format: str
    stride: int
    """Bytes from one row of codes to the next."""
    scales: Tensor | None = None
    table: Tensor | None = None
    block_bits: int = 0
    """A scale serves `2 ** block_bits` columns of `block_rows` rows."""
    block_rows: int = 1


@dataclass(frozen=True)
class PackedMatrix(ABC):
    """A quantised matrix. A format gives `stored_shape` and `torch_widened`, and a `packing` if kernels read it."""

    codes: Tensor
    transposed: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def stored_shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def torch_widened(self) -> Tensor:
        """The dequantised matrix in float32 and `stored_shape`, by torch alone, on the device of the codes."""

    @property
    def packing(self) -> Packing | None:
        return None

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    @property
    def T(self) -> Self:
        return replace(self, transposed=not self.transposed)

    def to(self, dtype: torch.dtype) -> Tensor:
        return self.widened(dtype).T if self.transposed else self.widened(dtype)

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The dequantised matrix in `stored_shape`, whether or not it is marked as transposed."""
        if not is_readable(self):
            return self.torch_widened().to(dtype)
        matrix = self.codes.new_empty(self.stored_shape, dtype=torch.float32)
        launch("widen", Stored(self), matrix, *self.stored_shape, torch.get_num_threads())
        return matrix.to(dtype)


Matrix = Tensor | PackedMatrix


def has_dense_rows(*parts: Tensor) -> bool:
    """Whether each row of these matrices is contiguous. The rows may be any distance apart."""
    return all(each.stride(1) == 1 or each.shape[1] == 1 for each in parts)


def format_of(matrix: Matrix) -> str | None:
    if isinstance(matrix, Tensor):
        return str(matrix.dtype)
    return packing.format if (packing := matrix.packing) else None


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
            self.packing = packing = matrix.packing
            assert packing is not None
            super().__init__(matrix.codes.data_ptr(), stride=packing.stride)
            if packing.table is not None:
                self.table = packing.table.data_ptr()
            if (scales := packing.scales) is not None:
                self.scales, self.scales_stride = scales.data_ptr(), scales.stride(0) * scales.itemsize
                self.block_bits, self.block_rows = packing.block_bits, packing.block_rows
        else:
            matrix = matrix if self.transposed or matrix.stride(1) == 1 else matrix.contiguous()
            super().__init__(matrix.data_ptr(), stride=matrix.stride(1 if self.transposed else 0))
        self.matrix, self.dtype = matrix, formats_of(variant()).index(self.format)
