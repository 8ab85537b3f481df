"""FP8 and int8 codes, with a scale for the whole matrix, for each row or for each block.

DeepSeek, Qwen, Mistral and Meta publish FP8 as E4M3 codes under the weight's own key, with the scales beside them.
"""

from collections.abc import Sequence
from functools import partial

import torch

from shardwise.formats.fp4 import declared_fp4, fp4_matrix
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported, whole_number
from shardwise.formats.stored_parts import EXPONENTS, FLOATS, FP8, as_grid, checked, matrix_shape, one_or_stacked
from shardwise.weights.packed import Block, PackedSource, Part
from shardwise.weights.sources import Declared, TensorSource

WHOLE: Block = (None, None)
ROW: Block = (1, None)
COLUMN: Block = (None, 1)
"""For the channels of Llama 4's stacked experts, which are [in, out]."""
_USUAL_BLOCKS: dict[str, Block] = {"fp8": (128, 128), "mxfp8": (1, 32), "fbgemm_fp8": ROW}


def eight_bit_matrix(codes: TensorSource, scales: TensorSource, block: Block) -> PackedSource:
    shape, name = matrix_shape(codes), "FP8" if codes.dtype == FP8 else "INT8"
    if scales.dtype == torch.uint8:
        scales = scales.viewed(scales.shape, torch.float8_e8m0fnu)
    scales = checked(as_grid(scales, grid(shape, block)), "scales", (*FLOATS, *EXPONENTS), grid(shape, block))
    codes = checked(codes, "codes", (FP8, torch.int8), shape)
    parts = {"codes": Part(codes), "scales": Part(scales, block[0], widened=True)}
    return PackedSource(name, name.lower(), shape, parts, block)


def grid(shape: Sequence[int], block: Block) -> tuple[int, int]:
    """The shape of a matrix's scales."""
    return -(-shape[0] // (block[0] or shape[0])), -(-shape[1] // (block[1] or shape[1]))


def declared_eight_bits(shape: tuple[int, int], dtype: torch.dtype, block: Block) -> PackedSource:
    return eight_bit_matrix(Declared(shape, dtype), Declared(grid(shape, block), torch.float32), block)


def fp8_matrix(blocks: list[Block], codes: TensorSource, scales: TensorSource) -> TensorSource:
    shape = matrix_shape(codes)
    if codes.dtype == torch.int8:  # DeepSeek-V4's experts, which are MXFP4 in all but name
        return fp4_matrix(codes.viewed(shape, torch.uint8), scales)
    # A few layers may differ from the config, with a single scale or with MXFP8's.
    others: list[Block] = [WHOLE] if len(scales.shape) < 2 else [(1, 32)] if scales.dtype in EXPONENTS else []
    fitting = (each for each in blocks + others if as_grid(scales, grid(shape, each)).shape == grid(shape, each))
    return eight_bit_matrix(codes, scales, next(fitting, blocks[-1]))


class Fp8(Method):
    name = "FP8"
    rounds_activations = True

    def __init__(self, settings: Settings) -> None:
        if settings.get("fmt", "e4m3") != "e4m3":
            raise Unsupported(f"{settings['fmt']} codes")
        self._settings, self.rounds_cache = settings, bool(settings.get("kv_cache_scheme"))
        self._by_row = settings["quant_method"] == "fbgemm_fp8"
        self._blocks = [WHOLE, ROW, _USUAL_BLOCKS[settings["quant_method"]]]
        if block := settings.get("weight_block_size"):
            height, width = (whole_number(size, "weight_block_size") for size in block)
            self._blocks = [(height, width)]

    def weight_key(self, key: str, source: TensorSource) -> str | None:
        is_fp4 = source.dtype == torch.int8 and len(source.shape) > 1
        return key if source.dtype == FP8 or is_fp4 else None

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        module = key.removesuffix(".weight")
        # Despite its name, `scale_inv` multiplies the codes, as the others do.
        keys = f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight"
        codes, scales = tensors.pop(key), tensors.pop(next((each for each in keys if each in tensors), keys[0]))
        if self._by_row and len(codes.shape) == 3:  # Llama 4's experts, whose scales may be stored either way round
            if sorted(scales.shape[1:]) != [1, codes.shape[2]]:
                raise Unsupported("fbgemm's stacked experts, other than Llama 4's")
            by_column = scales.viewed((scales.length, 1, codes.shape[2]))
            return one_or_stacked(partial(fp8_matrix, [COLUMN]), codes, by_column)
        return one_or_stacked(partial(fp8_matrix, self._blocks), codes, scales)

    def declared(self, layer: Layer) -> TensorSource | None:
        settings = self._settings
        if layer.kind == "embedding" and layer.is_listed(settings.get("modules_to_convert")):
            return declared_eight_bits(layer.shape, FP8, WHOLE)
        skipped = settings.get("modules_to_not_convert") or settings.get("ignored_layers")
        if layer.kind not in ("linear", "experts") or layer.is_listed(skipped):
            return None
        if layer.kind == "experts" and settings.get("expert_dtype") == "fp4":
            return declared_fp4(layer.shape, "MXFP4")
        unblocked = settings["quant_method"] == "fp8" and not settings.get("weight_block_size")
        return declared_eight_bits(layer.shape, FP8, WHOLE if unblocked else self._blocks[-1])
