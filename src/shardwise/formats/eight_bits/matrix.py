"""Matrices of int8 or FP8 codes, with a scale for the whole, for each row, or for each block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.kernels.matrix import RUN, PackedMatrix, Packing, has_dense_rows

_FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


@dataclass(frozen=True)
class EightBits(PackedMatrix):
    """Each value is `codes[row, column] * scales[row // block[0], column // block[1]]`.

    The codes are int8 or float8_e4m3fn, and the scales float32. One scale for each row has a block of (1, columns),
    and one for the whole matrix a block of its shape. The last blocks may be cut short.
    """

    scales: Tensor
    block: tuple[int, int]

    def __post_init__(self) -> None:
        wanted = tuple(-(-size // block) for size, block in zip(self.codes.shape, self.block, strict=True))
        if self.codes.dtype not in _FORMATS or (self.scales.dtype, self.scales.shape) != (torch.float32, wanted):
            found = [(each.dtype, list(each.shape)) for each in (self.codes, self.scales)]
            raise ValueError(f"{found} is not an 8-bit matrix in blocks of {self.block}")

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    @property
    def packing(self) -> Packing | None:
        (rows, columns), (height, width) = self.stored_shape, self.block
        if not has_dense_rows(self.codes, self.scales) or (width < columns and (width.bit_count() > 1 or width < RUN)):
            return None
        name, block_bits = _FORMATS[self.codes.dtype], (width - 1).bit_length()
        return Packing(name, self.codes.stride(0), self.scales, block_bits=block_bits, block_rows=min(height, rows))

    def torch_widened(self) -> Tensor:
        (rows, columns), (height, width) = self.stored_shape, self.block
        scales = self.scales[:, None].expand(-1, min(height, rows), -1).flatten(0, 1)[:rows]
        numbers, whole = self.codes.float(), columns // width
        numbers[:, : whole * width].unflatten(1, (whole, width)).mul_(scales[:, :whole, None])
        numbers[:, whole * width :].mul_(scales[:, -1:])
        return numbers
