"""The 4-bit floats of MXFP4 and NVFP4, and the method in which gpt-oss has its stacked experts."""

import torch

from shardwise.formats.method import Layer, Method, Settings, Tensors
from shardwise.formats.stored_parts import EXPONENTS, FLOATS, FP8, as_grid, checked, matrix_shape, one_or_stacked
from shardwise.weights.packed import PackedSource, Part
from shardwise.weights.sources import Declared, TensorSource

_BLOCK_BYTES = {"MXFP4": 16, "NVFP4": 8}


def fp4_matrix(codes: TensorSource, scales: TensorSource, divisor: TensorSource | None = None) -> PackedSource:
    """MXFP4 has a power of two for each 32 codes. NVFP4 has an FP8 scale for each 16, and a `divisor` of them all."""
    name, (rows, size) = "NVFP4" if divisor else "MXFP4", matrix_shape(codes)
    blocks = -(-size // _BLOCK_BYTES[name])
    parts = {"codes": Part(checked(codes, "codes", [torch.uint8], (rows, blocks * _BLOCK_BYTES[name])))}
    if divisor is None:
        parts["scales"] = Part(checked(scales, "scales", EXPONENTS, (rows, blocks)).viewed((rows, blocks), torch.uint8))
    else:
        parts["scales"] = Part(checked(scales, "scales", (FP8, *FLOATS), (rows, blocks)))
        parts["divisor"] = Part(checked(as_grid(divisor, (1, 1)), "global scales", FLOATS, (1, 1)), None, widened=True)
    return PackedSource(name, name.lower(), (rows, 2 * size), parts, (1, 2 * _BLOCK_BYTES[name]))


def declared_fp4(shape: tuple[int, int], name: str) -> PackedSource:
    rows, blocks = shape[0], -(-shape[1] // (2 * _BLOCK_BYTES[name]))
    codes = Declared((rows, blocks * _BLOCK_BYTES[name]), torch.uint8)
    if name == "MXFP4":
        return fp4_matrix(codes, Declared((rows, blocks), torch.uint8))
    return fp4_matrix(codes, Declared((rows, blocks), FP8), Declared((1,), torch.float32))


class Mxfp4Experts(Method):
    name, endings = "MXFP4", {"_blocks": ""}

    def __init__(self, settings: Settings) -> None:
        self._skipped = settings.get("modules_to_not_convert")

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        blocks, scales = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
        if len(blocks.shape) != 4 or blocks.shape[3] != _BLOCK_BYTES[self.name]:
            raise ValueError(f"its blocks have the shape {list(blocks.shape)}, and not [experts, out, in / 32, 16]")
        codes = blocks.viewed((*blocks.shape[:2], blocks.shape[2] * blocks.shape[3]))
        return one_or_stacked(fp4_matrix, codes, scales).transposed()  # the model has each expert as [in, out]

    def declared(self, layer: Layer) -> TensorSource | None:
        is_quantised = layer.kind == "experts" and not layer.is_listed(self._skipped)
        return declared_fp4(layer.shape, self.name) if is_quantised else None
