"""Reads GPTQ, as AutoGPTQ and GPTQModel save it, and AWQ in AutoAWQ's GEMM layout. Their tensors are [in, out]."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from shardwise.formats.integers.source import ByInput, Grouping, IntegerSource, Repacked, as_bytes, codes_in, group_size
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported
from shardwise.formats.stored_parts import FLOATS, checked, matrix_shape
from shardwise.kernels.matrix import Matrix
from shardwise.weights.sources import TensorSource, Transposed

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""AWQ packs the codes of 8 outputs into each int32, at these places."""
_LOW_HALVES = 0x0F0F0F0F
# In a block with no gate, AutoAWQ divides the activation function's result by scales of its own.
_SCALED_ACTIVATIONS = ("act", "gelu_impl")
_AFTER_ACTIVATIONS = ("dense_4h_to_h", "fc_out", "c_proj", "down_proj")


class Gptq(Method):
    """Each int32 holds the codes of several inputs."""

    name, endings = "GPTQ", {".qweight": ".weight"}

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


class Awq(Method):
    name, endings = "AWQ", Gptq.endings

    def __init__(self, settings: Settings) -> None:
        variant = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if variant != "gemm" or settings.get("backend") == "llm-awq":
            raise Unsupported(f"the {'llm-awq' if variant == 'gemm' else variant} layout")
        if settings.get("bits", 4) != 4:
            raise Unsupported(f"{settings['bits']} bits")
        self._group = group_size(settings)
        self._skipped = settings.get("modules_to_not_convert")

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        module = key.removesuffix(".weight")
        codes, zeros, scales = (tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
        columns, words = matrix_shape(codes)
        grouping = Grouping(8 * words, columns, 4, self._group or columns)
        checked(codes, "codes", [torch.int32], (columns + columns % 2, words))
        checked(zeros, "zero points", [torch.int32], (grouping.groups, words))
        parent, _, own = module.rpartition(".")
        activations = [f"{parent}.{name}.scales" for name in _SCALED_ACTIVATIONS if own in _AFTER_ACTIVATIONS]
        divisors = next((tensors.pop(each) for each in activations if each in tensors), None)
        return (_WithDivisors if divisors else IntegerSource)(
            self.name,
            grouping,
            Repacked(Transposed(codes), (grouping.rows, columns // 2), _in_pairs, gives=8),
            ByInput("awq", codes, zeros, scales),
            scales=Transposed(checked(scales, "scales", FLOATS, (grouping.groups, grouping.rows))),
            zeros=Repacked(Transposed(zeros), (grouping.rows, grouping.groups), _apart, gives=8),
            divisors=divisors and checked(divisors, "activation's scales", FLOATS, (columns,)),
        )

    def declared(self, layer: Layer) -> TensorSource | None:
        if layer.kind not in ("linear", "experts") or layer.is_listed(self._skipped):
            return None
        return Grouping(*layer.shape, 4, self._group or layer.shape[1]).declared(self.name, zeros=True, reordered=False)


class _WithDivisors(IntegerSource):
    """Dividing its columns has the effect of dividing its inputs, so the model needs no other activation module."""

    is_operand = False

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        return super().matrix(parts, rows).to(torch.float32).div_(parts["divisors"])


def _apart(words: Tensor) -> Tensor:
    """From [outputs / 8, groups] to a byte for each of [outputs, groups]."""
    return codes_in(words, 4).view(*words.shape, 8)[..., _PLACES].transpose(1, 2).flatten(0, 1)


def _in_pairs(words: Tensor) -> Tensor:
    """From [outputs / 8, inputs] to [outputs, inputs / 2], with the codes of two inputs in each byte."""
    first, second = words[:, 0::2], words[:, 1::2]
    even = first & _LOW_HALVES | (second & _LOW_HALVES) << 4  # for the outputs at places 0, 2, 4 and 6
    odd = first >> 4 & _LOW_HALVES | second & ~_LOW_HALVES
    # Byte 2a + b of half h is for output 4b + 2h + a.
    pairs = torch.stack([even, odd], 1).view(torch.uint8).view(len(words), 2, first.shape[1], 2, 2)
    return pairs.permute(0, 4, 1, 3, 2).flatten(0, 3)
