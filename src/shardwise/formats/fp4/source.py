"""Sources for 4-bit floats, and the method in which gpt-oss has its stacked experts."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardwise.formats.fp4.matrix import Mxfp4, Nvfp4
from shardwise.formats.method import Layer, Method, Settings, Tensors
from shardwise.formats.stored_parts import EXPONENTS, FLOATS, FP8, as_grid, checked, matrix_shape, one_or_stacked
from shardwise.kernels.matrix import Matrix
from shardwise.weights.packed import PackedSource, Part
from shardwise.weights.sources import Declared, TensorSource

_BLOCK_BYTES = 16  # of MXFP4
_NVFP4_BLOCK = 16  # numbers


class Mxfp4Source(PackedSource):
    """It has a power of two for each 32 codes."""

    name = "MXFP4"
    is_operand = True

    def __init__(self, codes: TensorSource, scales: TensorSource) -> None:
        rows, size = matrix_shape(codes)
        blocks = -(-size // _BLOCK_BYTES)
        codes = checked(codes, "codes", [torch.uint8], (rows, blocks * _BLOCK_BYTES))
        scales = checked(scales, "scales", EXPONENTS, (rows, blocks)).viewed((rows, blocks), torch.uint8)
        super().__init__((rows, 2 * size), {"codes": Part(codes), "scales": Part(scales)})

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        return Mxfp4(parts["codes"], parts["scales"])


def declared_mxfp4(shape: tuple[int, int]) -> Mxfp4Source:
    rows, blocks = shape[0], -(-shape[1] // (2 * _BLOCK_BYTES))
    return Mxfp4Source(Declared((rows, blocks * _BLOCK_BYTES), torch.uint8), Declared((rows, blocks), torch.uint8))


class Nvfp4Source(PackedSource):
    """It has MXFP4's codes, an FP8 scale for each 16, and one number that divides all of a matrix's scales."""

    name = "NVFP4"
    is_operand = True

    def __init__(self, codes: TensorSource, scales: TensorSource, divisor: TensorSource) -> None:
        rows, size = matrix_shape(codes)
        blocks = -(-2 * size // _NVFP4_BLOCK)
        parts = {
            "codes": Part(checked(codes, "codes", [torch.uint8], (rows, blocks * _NVFP4_BLOCK // 2))),
            "scales": Part(checked(scales, "scales", (FP8, *FLOATS), (rows, blocks))),
            "divisor": Part(checked(as_grid(divisor, (1, 1)), "global scales", FLOATS, (1, 1)), None, widened=True),
        }
        super().__init__((rows, 2 * size), parts)

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        return Nvfp4(parts["codes"], parts["scales"], parts["divisor"])


def declared_nvfp4(shape: tuple[int, int]) -> Nvfp4Source:
    rows, blocks = shape[0], -(-shape[1] // _NVFP4_BLOCK)
    codes = Declared((rows, blocks * _NVFP4_BLOCK // 2), torch.uint8)
    return Nvfp4Source(codes, Declared((rows, blocks), FP8), Declared((1,), torch.float32))


class Mxfp4Experts(Method):
    name = "MXFP4"

    def __init__(self, settings: Settings) -> None:
        self._skipped = settings.get("modules_to_not_convert")

    def weight_key(self, key: str, source: TensorSource) -> str | None:
        return key.removesuffix("_blocks") if key.endswith("_blocks") else None

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        blocks, scales = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
        if len(blocks.shape) != 4 or blocks.shape[3] != _BLOCK_BYTES:
            raise ValueError(f"its blocks have the shape {list(blocks.shape)}, and not [experts, out, in / 32, 16]")
        codes = blocks.viewed((*blocks.shape[:2], blocks.shape[2] * _BLOCK_BYTES))
        return one_or_stacked(Mxfp4Source, codes, scales).transposed()  # the model has each expert as [in, out]

    def declared(self, layer: Layer) -> TensorSource | None:
        return declared_mxfp4(layer.shape) if layer.kind == "experts" and not layer.is_listed(self._skipped) else None
