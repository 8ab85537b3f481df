"""The weights that products take: plain tensors, and quantised matrices that stay packed."""

import ctypes
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import launch, variant

RUN = 32
"""Codes that the kernels decode together. They read a packed matrix only if its rows are whole runs."""
# In the order of `enum dtype` in vector.h.
_FORMATS = (torch.float32, torch.float16, torch.bfloat16, "four_bits")


@dataclass(frozen=True)
class Layout:
    """What the C kernels need to know of a packed matrix, beside its codes. See `struct matrix` in matrix.h."""

    format: str
    stride: int
    scales: Tensor | None = None
    table: Tensor | None = None
    block_bits: int = 0


@dataclass(frozen=True)
class PackedMatrix(ABC):
    """A quantised matrix. A format gives `stored_shape` and `torch_widened`, and a `layout` if C kernels read it."""

    codes: Tensor
    transposed: bool = field(default=False, kw_only=True)

    @property
    @abstractmethod
    def stored_shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def torch_widened(self) -> Tensor:
        """The dequantised matrix in float32 and `stored_shape`, by torch alone, on the device of the codes."""

    @property
    def layout(self) -> Layout | None:
        return None

    @property
    def has_device_kernels(self) -> bool:
        """Whether `product` is an accelerator's own kernel, which needs no dequantised copy."""
        return False

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored_shape[::-1] if self.transposed else self.stored_shape

    @property
    def T(self) -> Self:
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
        matrix = self.codes.new_empty(self.stored_shape, dtype=torch.float32)
        launch("widen", Stored(self), matrix, matrix.numel(), torch.get_num_threads())
        return matrix.to(dtype)


Matrix = Tensor | PackedMatrix


def is_readable(matrix: Matrix) -> bool:
    if isinstance(matrix, PackedMatrix):
        return matrix.codes.is_cpu and matrix.stored_shape[1] % RUN == 0 and matrix.layout is not None
    return matrix.is_cpu and matrix.dtype in _FORMATS


def is_transposed(matrix: Matrix) -> bool:
    """Whether the matrix is stored column by column."""
    return matrix.transposed if isinstance(matrix, PackedMatrix) else matrix.stride(0) == 1 != matrix.stride(1)


class Stored(ctypes.Structure):
    """`struct matrix` of matrix.h. It keeps the tensors alive that it points to."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "table", "scales")),
        *((name, ctypes.c_int64) for name in ("block_bits", "stride", "dtype")),
    )

    def __init__(self, matrix: Matrix) -> None:
        if isinstance(matrix, PackedMatrix):
            layout = self.layout = matrix.layout
            assert layout is not None
            pointers = (
                each if each is None else each.data_ptr() for each in (matrix.codes, layout.table, layout.scales)
            )
            super().__init__(*pointers, layout.block_bits, layout.stride, _FORMATS.index(layout.format))
        else:
            matrix = matrix if is_transposed(matrix) or matrix.stride(1) == 1 else matrix.contiguous()
            stride = matrix.stride()[is_transposed(matrix)]
            super().__init__(matrix.data_ptr(), None, None, 0, stride, _FORMATS.index(matrix.dtype))
        self.matrix, self.transposed = matrix, is_transposed(matrix)
