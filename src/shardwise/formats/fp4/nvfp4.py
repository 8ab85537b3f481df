"""NVFP4: MXFP4's codes, with an FP8 scale for each 16, and one number that divides all of a matrix's scales."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardwise.formats.fp4.matrix import Nvfp4
from shardwise.formats.method import FLOATS, FP8, as_grid, checked, matrix_shape
from shardwise.kernels.matrix import Matrix
from shardwise.weights.packed import PackedSource, Part
from shardwise.weights.sources import Declared, TensorSource

_BLOCK = 16


class Nvfp4Source(PackedSource):
    name = "NVFP4"
    is_operand = True

    def __init__(self, codes: TensorSource, scales: TensorSource, divisor: TensorSource) -> None:
        rows, size = matrix_shape(codes)
        blocks = -(-2 * size // _BLOCK)
        parts = {
            "codes": Part(checked(codes, "codes", [torch.uint8], (rows, blocks * _BLOCK // 2))),
            "scales": Part(checked(scales, "scales", (FP8, *FLOATS), (rows, blocks))),
            "divisor": Part(checked(as_grid(divisor, (1, 1)), "global scales", FLOATS, (1, 1)), None, widened=True),
        }
        super().__init__((rows, 2 * size), parts)

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        return Nvfp4(parts["codes"], parts["scales"], parts["divisor"])


def declared_nvfp4(shape: tuple[int, int]) -> Nvfp4Source:
    rows, blocks = shape[0], -(-shape[1] // _BLOCK)
    codes = Declared((rows, blocks * _BLOCK // 2), torch.uint8)
    return Nvfp4Source(codes, Declared((rows, blocks), FP8), Declared((1,), torch.float32))
