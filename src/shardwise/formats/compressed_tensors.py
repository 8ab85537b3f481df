"""compressed-tensors, as llm-compressor saves it. Its config has groups of layers, each group with its own scheme."""

import re
from functools import partial

import torch

from shardwise.formats.eight_bits import COLUMN, ROW, WHOLE, declared_eight_bits, eight_bit_matrix, grid
from shardwise.formats.fp4 import declared_fp4, fp4_matrix
from shardwise.formats.integers.source import Grouping, IntegerSource, Repacked
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported, whole_number
from shardwise.formats.stored_parts import FLOATS, FP8, as_grid, checked, matrix_shape, one_or_stacked
from shardwise.weights.packed import Block
from shardwise.weights.sources import Declared, TensorSource

_IN_BYTES = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_IN_WORDS, _NVFP4, _MXFP4 = "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_PARTS = ("", "_packed", "_scale", "_zero_point", "_g_idx", "_shape", "_global_scale")
_Optional = TensorSource | None


class _Scheme:
    """How one group of layers is quantised. It takes the group's own settings, and the layout that groups share."""

    def __init__(self, group: Settings, shared_layout: str | None) -> None:
        weights, self.targets = group["weights"], tuple(group.get("targets") or ())
        self.layout = layout = group.get("format") or shared_layout
        if layout not in (*_IN_BYTES, _IN_WORDS, _NVFP4, _MXFP4):
            raise Unsupported(f"the {layout} layout")
        self.bits = bits = whole_number(weights.get("num_bits", 8), "num_bits")
        self.is_float, self.symmetric = weights.get("type") == "float", weights.get("symmetric", True)
        self.block, self.reordered = _block(weights), weights.get("actorder") in (True, "group", "dynamic")
        if bits > 8 or (self.is_float and (bits != (8 if layout in _IN_BYTES else 4) or layout == _IN_WORDS)):
            raise Unsupported(f"{bits}-bit {'floats' if self.is_float else 'integers'} in the {layout} layout")
        if self.is_float and not self.symmetric:
            raise Unsupported("floats that have zero points")
        if self.block[0] not in (1, None) and not (layout in _IN_BYTES and self.symmetric):
            raise Unsupported(f"blocks of {'' if self.symmetric else 'a'}symmetric integers in the {layout} layout")


class CompressedTensors(Method):
    name, endings = "compressed-tensors", {"_packed": ""}

    def __init__(self, settings: Settings) -> None:
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise Unsupported(f"{sparsity} sparsity")
        for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
            # Those of `weight_input` and `weight_output` are in the weights already.
            if any(not each["location"].startswith("weight") for each in group.get("apply") or ()):
                raise Unsupported(f"{group.get('type')} transforms of its activations")
        groups = list((settings.get("config_groups") or {}).values())
        self._schemes = [_Scheme(group, settings.get("format")) for group in groups if group.get("weights")]
        self._ignored = tuple(settings.get("ignore") or ())
        self.rounds_activations = any(
            each.get("input_activations") or each.get("output_activations") for each in groups
        )
        self.rounds_cache = bool(settings.get("kv_cache_scheme"))

    def weight_key(self, key: str, source: TensorSource) -> str | None:
        is_codes = source.dtype in (FP8, torch.int8) and len(source.shape) > 1
        return super().weight_key(key, source) or (key if is_codes and not key.endswith(_PARTS[1:]) else None)

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        parts = {each: tensors.pop(each) for each in (key + ending for ending in _PARTS) if each in tensors}
        names = (key.removesuffix(".weight"),)
        # A config may name modules otherwise than the file's keys do, so every scheme is tried, the likeliest first.
        errors: list[Exception] = []
        for scheme in sorted(self._schemes, key=lambda each: -_closeness(each.targets, names, "Linear")):
            try:
                return _read(scheme, key, parts)
            except (KeyError, ValueError) as error:
                errors.append(error)
        raise errors[0] if errors else ValueError("the config quantises no weights")

    def declared(self, layer: Layer) -> TensorSource | None:
        kind = "Embedding" if layer.kind == "embedding" else "Linear"
        closeness = partial(_closeness, names=layer.names, kind=kind)
        scheme = max(self._schemes, key=lambda each: closeness(each.targets), default=None)
        if scheme is None or not closeness(scheme.targets) or closeness(self._ignored):
            return None
        if scheme.layout in (_NVFP4, _MXFP4):
            return declared_fp4(layer.shape, "NVFP4" if scheme.layout == _NVFP4 else "MXFP4")
        if scheme.layout == _IN_WORDS:
            grouping = Grouping(*layer.shape, scheme.bits, scheme.block[1] or layer.shape[1])
            return grouping.declared(f"INT{scheme.bits}", zeros=not scheme.symmetric, reordered=scheme.reordered)
        if scheme.symmetric:
            return declared_eight_bits(layer.shape, FP8 if scheme.is_float else torch.int8, scheme.block)
        like = partial(Declared, grid(layer.shape, scheme.block))
        return _with_zeros(scheme, Declared(layer.shape, torch.int8), like(torch.float32), like(torch.int8))


def _block(weights: Settings) -> Block:
    size = weights.get("group_size")
    match weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group"):
        case "tensor":
            return WHOLE
        case "channel":
            return ROW
        case "group" | "tensor_group":
            return 1, whole_number(size, "group_size")
        case "block":
            sizes = weights["block_structure"]
            height, width = map(int, sizes.split("x")) if isinstance(sizes, str) else sizes
            return whole_number(height, "block_structure"), whole_number(width, "block_structure")
        case other:
            raise Unsupported(f"the {other} strategy")


def _closeness(targets: tuple[str, ...], names: tuple[str, ...], kind: str) -> int:
    """A module's own name comes before a pattern, and that before its class. 0 if none of them is a target."""
    if any(name in targets for name in names):
        return 3
    patterns = [each.removeprefix("re:") for each in targets if each.startswith("re:")]
    return 2 if any(re.match(pattern, name) for pattern in patterns for name in names) else int(kind in targets)


def _read(scheme: _Scheme, key: str, parts: Tensors) -> TensorSource:
    codes, scales = parts[key if scheme.layout in _IN_BYTES else f"{key}_packed"], parts[f"{key}_scale"]
    zeros = None if scheme.symmetric else parts[f"{key}_zero_point"]
    divisor = parts[f"{key}_global_scale"] if scheme.layout == _NVFP4 else None
    _refuse_unused(scheme, key, parts)
    if scheme.layout == _IN_WORDS:
        indices = parts[f"{key}_g_idx"] if scheme.reordered else parts.get(f"{key}_g_idx")
        if len(codes.shape) == 3:  # a stack's sizes are stored in several forms, or not
            sizes = parts.get(f"{key}_shape")
        else:
            sizes = checked(parts[f"{key}_shape"], "sizes", (torch.int64, torch.int32), (2,))
        width = int(sizes.read().flatten()[-1]) if sizes else codes.shape[-1] * 32 // scheme.bits
        return one_or_stacked(partial(_from_words, scheme, whole_number(width, "width")), codes, scales, zeros, indices)
    if scheme.reordered:
        raise Unsupported(f"activation order in the {scheme.layout} layout")
    if scheme.layout not in _IN_BYTES:
        return one_or_stacked(fp4_matrix, codes, scales, divisor)
    checked(codes, "codes", [FP8 if scheme.is_float else torch.int8], codes.shape)
    if zeros:
        return one_or_stacked(partial(_with_zeros, scheme), codes, scales, zeros)
    is_by_column = scheme.block == ROW and len(codes.shape) == 3 and scales.shape[1:] == (1, codes.shape[2])
    return one_or_stacked(partial(eight_bit_matrix, block=COLUMN if is_by_column else scheme.block), codes, scales)


def _refuse_unused(scheme: _Scheme, key: str, parts: Tensors) -> None:
    """A part that this scheme has no use for may be stored, if it holds only the values that change nothing."""
    zeros, scale, indices = (parts.get(key + ending) for ending in ("_zero_point", "_global_scale", "_g_idx"))
    if zeros and scheme.symmetric and zeros.read(torch.float32).any():
        raise ValueError("its zero points are not zero, and its config says that it is symmetric")
    if scale and scheme.layout != _NVFP4 and (scale.read(torch.float32) != 1).any():
        raise ValueError(f"it has a global scale, which the {scheme.layout} layout has no place for")
    if indices and scheme.layout != _IN_WORDS:
        found = indices.read()
        in_order = torch.arange(found.shape[-1]) // (scheme.block[1] or found.shape[-1])
        if (found != -1).any() and (found != in_order).any():
            raise Unsupported(f"activation order in the {scheme.layout} layout")


def _from_words(
    scheme: _Scheme, width: int, codes: TensorSource, scales: TensorSource, zeros: _Optional, indices: _Optional
) -> TensorSource:
    """The codes and zero points have half their range added, which makes them unsigned."""
    rows, words = matrix_shape(codes)
    grouping, wanted = Grouping(rows, width, scheme.bits, scheme.block[1] or width), grid((rows, width), scheme.block)
    codes = checked(codes, "codes", [torch.int32], (rows, grouping.words(width))).viewed((rows, 4 * words), torch.uint8)
    scales = checked(as_grid(scales, wanted), "scales", FLOATS, wanted)
    if zeros is not None:
        zeros = grouping.zeros_in(zeros) if zeros.dtype == torch.int32 else _unsigned(zeros, wanted, scheme.bits)
    # A scheme without activation order may have made the indices, and never filled them.
    groups = grouping.groups_in(indices) if indices and (scheme.reordered or (indices.read() != -1).any()) else None
    return IntegerSource(f"INT{scheme.bits}", grouping, codes, scales=scales, zeros=zeros, groups=groups)


def _with_zeros(scheme: _Scheme, codes: TensorSource, scales: TensorSource, zeros: TensorSource) -> TensorSource:
    """Integers that have a byte each, whatever their bits."""
    shape = matrix_shape(codes)
    grouping, wanted = Grouping(*shape, 8, scheme.block[1] or shape[1]), grid(shape, scheme.block)
    scales, zeros = checked(as_grid(scales, wanted), "scales", FLOATS, wanted), _unsigned(zeros, wanted, 8)
    return IntegerSource(f"INT{scheme.bits}", grouping, _unsigned(codes, shape, 8), scales=scales, zeros=zeros)


def _unsigned(signed: TensorSource, shape: tuple[int, int], bits: int) -> TensorSource:
    signed = checked(as_grid(signed, shape), "zero points", [torch.int8], shape)
    return Repacked(signed, shape, lambda run: run.view(torch.uint8) + (1 << bits - 1))
