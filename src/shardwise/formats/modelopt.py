"""FP8 and NVFP4 as NVIDIA's Model Optimizer saves them. The dtype of a matrix's codes says which of the two it is."""

from fnmatch import fnmatchcase
from functools import partial

import torch

from shardwise.formats.eight_bits import ROW, WHOLE, declared_eight_bits, fp8_matrix
from shardwise.formats.fp4 import declared_fp4, fp4_matrix
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported
from shardwise.formats.stored_parts import FP8, one_or_stacked
from shardwise.weights.experts import Concatenated
from shardwise.weights.packed import Block
from shardwise.weights.sources import MemoryTensor, TensorSource

_BLOCKS: dict[str, Block] = {"FP8": WHOLE, "FP8_PER_CHANNEL_PER_TOKEN": ROW, "FP8_PB_WO": (128, 128), "MXFP8": (1, 32)}
_NVFP4, _WEIGHTS_ONLY = ("NVFP4", "W4A16_NVFP4"), ("FP8_PB_WO", "W4A16_NVFP4")


class Modelopt(Method):
    name = "modelopt"

    def __init__(self, settings: Settings) -> None:
        layers = settings.get("quantized_layers") or {"*": settings}
        self._kinds = {name: str(own["quant_algo"]).upper() for name, own in layers.items() if own["quant_algo"]}
        if unknown := {*self._kinds.values()} - {*_BLOCKS, *_NVFP4}:
            raise Unsupported(f"the {min(unknown)} algorithm")
        self._excluded = settings.get("exclude_modules") or settings.get("ignore") or ()
        self.rounds_activations = any(kind not in _WEIGHTS_ONLY for kind in self._kinds.values())
        self.rounds_cache = bool(settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme"))

    def weight_key(self, key: str, source: TensorSource) -> str | None:
        return key if source.dtype in (FP8, torch.uint8) and key.endswith((".weight", "_proj")) else None

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        codes, own = tensors.pop(key), f"{key}_scale" if key.endswith(".weight") else f"{key}_weight_scale"
        scales = tensors.pop(f"{own}_inv" if f"{own}_inv" in tensors else own)
        if codes.dtype == torch.uint8:
            return one_or_stacked(_nvfp4, codes, scales, _for_each(codes, tensors.pop(f"{own}_2")))
        if len(scales.shape) == 4:  # the blocks' scales are shaped for broadcasting
            scales = scales.viewed(scales.shape[::2])
        return one_or_stacked(partial(fp8_matrix, list(_BLOCKS.values())), codes, _for_each(codes, scales))

    def declared(self, layer: Layer) -> TensorSource | None:
        def covers(pattern: str) -> bool:
            return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in layer.names)

        kind = next((self._kinds[name] for name in (*layer.names, "*") if name in self._kinds), None)
        if kind is None or layer.kind == "embedding" or any(map(covers, self._excluded)):
            return None
        block = _BLOCKS.get(kind)
        return declared_eight_bits(layer.shape, FP8, block) if block else declared_fp4(layer.shape, "NVFP4")


def _for_each(codes: TensorSource, scales: TensorSource) -> TensorSource:
    """One number may serve a whole stack of experts."""
    is_shared = len(codes.shape) == 3 and scales.nbytes == scales.dtype.itemsize
    return MemoryTensor(scales.read().view(1).repeat(codes.length)) if is_shared else scales


def _nvfp4(codes: TensorSource, scales: TensorSource, factors: TensorSource) -> TensorSource:
    """The factor multiplies the scales. An expert's gate and up projections may have one each."""
    if codes.shape[1:] == scales.shape[1:]:  # Llama 4's experts are [in, out]
        codes, scales = codes.transposed(), scales.transposed()
    divisors = [MemoryTensor(each) for each in 1 / factors.read(torch.float32).view(-1, 1)]
    if len(divisors) != 2:
        return fp4_matrix(codes, scales, divisors[0] if len(divisors) == 1 else factors)
    halves = zip([(0, codes.length // 2), (codes.length // 2, codes.length)], divisors, strict=True)
    return Concatenated([fp4_matrix(codes.part(*rows), scales.part(*rows), divisor) for rows, divisor in halves])
