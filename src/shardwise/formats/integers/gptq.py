"""GPTQ, as AutoGPTQ and GPTQModel save it. Its tensors are [in, out], and each int32 holds codes of several inputs."""

import re

import torch
from torch import Tensor

from shardwise.formats.integers.source import ByInput, Grouping, IntegerSource, Repacked, as_bytes, codes_in, group_size
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported
from shardwise.formats.stored_parts import FLOATS, checked, matrix_shape
from shardwise.weights.sources import TensorSource, Transposed


class Gptq(Method):
    name = "GPTQ"

    def __init__(self, settings: Settings) -> None:
        variant = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        variant = "marlin" if settings.get("is_marlin_format") else variant
        if variant not in ("gptq", "gptq_v2"):
            raise Unsupported(f"the {variant} layout")
        self._settings, self._layout = settings, variant
        for pattern, own in (settings.get("dynamic") or {}).items():
            re.compile(_without_sign(pattern))
            _grouping({**settings, **own}, 1, 1)
        _grouping(settings, 1, 1)

    def weight_key(self, key: str, source: TensorSource) -> str | None:
        return key.removesuffix("qweight") + "weight" if key.endswith(".qweight") else None

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        module = key.removesuffix(".weight")
        codes, zeros, scales = (tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        settings, indices = self._settings_of(module) or self._settings, tensors.get(f"{module}.g_idx")
        if indices is not None or settings.get("desc_act"):
            indices = tensors.pop(f"{module}.g_idx")
        words, rows = matrix_shape(codes)
        grouping = _grouping(settings, rows, indices.length if indices else words * 32 // settings["bits"])
        checked(codes, "codes", [torch.int32], (grouping.words(grouping.columns), rows))
        checked(zeros, "zero points", [torch.int32], (grouping.groups, grouping.words(rows)))
        stored = ByInput(self._layout, codes, zeros, scales, indices and grouping.groups_in(indices))
        zeros = grouping.zeros_in(Transposed(zeros), _plus_one if self._layout == "gptq" else codes_in)
        is_suspect = grouping.bits == 3 and settings.get("sym") and "gptqmodel" in str(settings.get("meta"))
        if is_suspect and (zeros.rows(0, min(rows, 32)) != 4).any():
            raise Unsupported("3-bit zero points as older releases of GPTQModel wrote them")
        return IntegerSource(
            self.name,
            grouping,
            Repacked(Transposed(codes), (rows, 4 * words), as_bytes),
            stored if grouping.bits == 4 else None,
            scales=Transposed(checked(scales, "scales", FLOATS, (grouping.groups, rows))),
            zeros=zeros,
            groups=stored.groups,
        )

    def declared(self, layer: Layer) -> TensorSource | None:
        settings = self._settings_of(layer.names[0])
        if settings is None or layer.kind == "embedding" or layer.is_listed(settings.get("modules_to_not_convert")):
            return None
        chosen = [name for names in settings.get("modules_in_block_to_quantize") or () for name in names]
        if layer.kind == "head":
            if not settings.get("lm_head"):
                return None
        elif chosen and not layer.is_listed(chosen) and not (layer.kind == "experts" and "experts" in str(chosen)):
            return None
        grouping = _grouping(settings, *layer.shape)
        return grouping.declared(self.name, zeros=True, reordered=bool(settings.get("desc_act")))

    def _settings_of(self, module: str) -> Settings | None:
        """GPTQModel's `dynamic` gives some modules other settings, or with "-:" leaves them unquantised."""
        for pattern, own in (self._settings.get("dynamic") or {}).items():
            if re.match(_without_sign(pattern), module):
                return None if pattern.startswith("-:") else {**self._settings, **own}
        return self._settings


def _without_sign(pattern: str) -> str:
    return pattern.removeprefix("+:").removeprefix("-:")


def _grouping(settings: Settings, rows: int, columns: int) -> Grouping:
    if settings["bits"] not in (2, 3, 4, 8):
        raise Unsupported(f"{settings['bits']} bits")
    return Grouping(rows, columns, settings["bits"], group_size(settings) or columns)


def _plus_one(words: Tensor, bits: int) -> Tensor:
    """The first format stores each zero point less 1."""
    if bits == 3:
        return (codes_in(words, bits) + 1) & 7
    # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next. This carries it back.
    return codes_in(words + sum(1 << at for at in range(0, 32, bits)), bits)
