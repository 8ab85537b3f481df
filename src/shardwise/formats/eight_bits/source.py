"""A source for FP8 or int8 codes, with a scale for the whole matrix, for each row or for each block."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardwise.formats.eight_bits.matrix import EightBits
from shardwise.formats.fp4.source import Mxfp4Source
from shardwise.formats.stored_parts import EXPONENTS, FLOATS, FP8, as_grid, checked, matrix_shape
from shardwise.kernels.matrix import Matrix
from shardwise.weights.packed import PackedSource, Part
from shardwise.weights.sources import Declared, TensorSource

Block = tuple[int | None, int | None]
"""The rows and columns that share a scale. None stands for all."""
WHOLE: Block = (None, None)
ROW: Block = (1, None)
COLUMN: Block = (None, 1)
"""For the channels of Llama 4's stacked experts, which are [in, out]."""


class EightBitSource(PackedSource):
    is_operand = True

    def __init__(self, codes: TensorSource, scales: TensorSource, block: Block) -> None:
        shape = matrix_shape(codes)
        if scales.dtype == torch.uint8:
            scales = scales.viewed(scales.shape, torch.float8_e8m0fnu)
        scales = checked(as_grid(scales, grid(shape, block)), "scales", (*FLOATS, *EXPONENTS), grid(shape, block))
        codes = checked(codes, "codes", (FP8, torch.int8), shape)
        super().__init__(shape, {"codes": Part(codes), "scales": Part(scales, block[0], widened=True)})
        self.name, self._block = "FP8" if codes.dtype == FP8 else "INT8", block

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        return EightBits(parts["codes"], parts["scales"], (self._block[0] or rows, self._block[1] or self.shape[1]))


def grid(shape: Sequence[int], block: Block) -> tuple[int, int]:
    """The shape of a matrix's scales."""
    return -(-shape[0] // (block[0] or shape[0])), -(-shape[1] // (block[1] or shape[1]))


def declared_eight_bits(shape: tuple[int, int], dtype: torch.dtype, block: Block) -> EightBitSource:
    return EightBitSource(Declared(shape, dtype), Declared(grid(shape, block), torch.float32), block)


def fp8_matrix(blocks: list[Block], codes: TensorSource, scales: TensorSource) -> TensorSource:
    shape = matrix_shape(codes)
    if codes.dtype == torch.int8:  # DeepSeek-V4's experts, which are MXFP4 in all but name
        return Mxfp4Source(codes.viewed(shape, torch.uint8), scales)
    # A few layers may differ from the config, with a single scale or with MXFP8's.
    others: list[Block] = [WHOLE] if len(scales.shape) < 2 else [(1, 32)] if scales.dtype in EXPONENTS else []
    fitting = (each for each in blocks + others if as_grid(scales, grid(shape, each)).shape == grid(shape, each))
    return EightBitSource(codes, scales, next(fitting, blocks[-1]))
