"""FP8 as DeepSeek, Qwen, Mistral and Meta publish it: E4M3 codes under the weight's own key, and scales beside them."""

from functools import partial

import torch

from shardwise.formats.eight_bits.source import COLUMN, ROW, WHOLE, Block, declared_eight_bits, fp8_matrix
from shardwise.formats.fp4.source import declared_mxfp4
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported, whole_number
from shardwise.formats.stored_parts import FP8, one_or_stacked
from shardwise.weights.sources import TensorSource

_USUAL_BLOCKS: dict[str, Block] = {"fp8": (128, 128), "mxfp8": (1, 32), "fbgemm_fp8": ROW}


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
            return declared_mxfp4(layer.shape)
        unblocked = settings["quant_method"] == "fp8" and not settings.get("weight_block_size")
        return declared_eight_bits(layer.shape, FP8, WHOLE if unblocked else self._blocks[-1])
