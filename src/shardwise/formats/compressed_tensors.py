"""compressed-tensors, as llm-compressor saves it. Its config has groups of layers, each group with its own scheme."""

import re
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardwise.formats.eight_bits.source import COLUMN, ROW, WHOLE, Block, EightBitSource, declared_eight_bits, grid
from shardwise.formats.fp4.source import Mxfp4Source, Nvfp4Source, declared_mxfp4, declared_nvfp4
from shardwise.formats.integers.source import Grouping, IntegerSource, Repacked, codes_in
from shardwise.formats.method import Layer, Method, Settings, Tensors, Unsupported, whole_number
from shardwise.formats.stored_parts import FLOATS, FP8, as_grid, checked, matrix_shape, one_or_stacked
from shardwise.weights.experts import Stacked
from shardwise.weights.sources import Declared, MemoryTensor, TensorSource

_IN_BYTES = ("float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized")
_IN_WORDS, _NVFP4, _MXFP4 = "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"
_PARTS = ("", "_packed", "_scale", "_zero_point", "_g_idx", "_shape", "_global_scale")


@dataclass(frozen=True)
class _Scheme:
    targets: tuple[str, ...]
    layout: str
    bits: int
    is_float: bool
    symmetric: bool
    reordered: bool
    block: Block

    @property
    def name(self) -> str:
        return f"INT{self.bits}"

    def grouping(self, rows: int, columns: int) -> Grouping:
        return Grouping(rows, columns, self.bits, self.block[1] or columns)


class CompressedTensors(Method):
    name = "compressed-tensors"

    def __init__(self, settings: Settings) -> None:
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise Unsupported(f"{sparsity} sparsity")
        for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
            # Those of `weight_input` and `weight_output` are in the weights already.
            if any(not each["location"].startswith("weight") for each in group.get("apply") or ()):
                raise Unsupported(f"{group.get('type')} transforms of its activations")
        groups = list((settings.get("config_groups") or {}).values())
        self._schemes = [_scheme(group, settings.get("format")) for group in groups if group.get("weights")]
        self._ignored = tuple(settings.get("ignore") or ())
        self.rounds_activations = any(
            each.get("input_activations") or each.get("output_activations") for each in groups
        )
        self.rounds_cache = bool(settings.get("kv_cache_scheme"))

    def weight_key(self, key: str, source: TensorSource) -> str | None:
        if key.endswith("_packed"):
            return key.removesuffix("_packed")
        is_codes = source.dtype in (FP8, torch.int8) and len(source.shape) > 1
        return key if is_codes and not key.endswith(("_scale", "_zero_point")) else None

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
            return (declared_nvfp4 if scheme.layout == _NVFP4 else declared_mxfp4)(layer.shape)
        if scheme.layout == _IN_WORDS:
            grouping = scheme.grouping(*layer.shape)
            return grouping.declared(scheme.name, zeros=not scheme.symmetric, reordered=scheme.reordered)
        if scheme.symmetric:
            return declared_eight_bits(layer.shape, FP8 if scheme.is_float else torch.int8, scheme.block)
        like = partial(Declared, grid(layer.shape, scheme.block))
        return _with_zeros(scheme, Declared(layer.shape, torch.int8), like(torch.float32), like(torch.int8))


def _scheme(group: Settings, shared_layout: str | None) -> _Scheme:
    weights, layout = group["weights"], group.get("format") or shared_layout
    if layout not in (*_IN_BYTES, _IN_WORDS, _NVFP4, _MXFP4):
        raise Unsupported(f"the {layout} layout")
    bits, is_float = whole_number(weights.get("num_bits", 8), "num_bits"), weights.get("type") == "float"
    symmetric, block = weights.get("symmetric", True), _block(weights)
    if bits > 8 or (is_float and (bits != (8 if layout in _IN_BYTES else 4) or layout == _IN_WORDS)):
        raise Unsupported(f"{bits}-bit {'floats' if is_float else 'integers'} in the {layout} layout")
    if is_float and not symmetric:
        raise Unsupported("floats that have zero points")
    if block[0] not in (1, None) and not (layout in _IN_BYTES and symmetric):
        raise Unsupported(f"blocks of {'symmetric' if symmetric else 'asymmetric'} integers in the {layout} layout")
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    return _Scheme(tuple(group.get("targets") or ()), layout, bits, is_float, symmetric, reordered, block)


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
    _refuse_unused(scheme, key, parts)
    if scheme.layout == _IN_WORDS and len(codes.shape) == 3:
        return Stacked([_from_words(scheme, key, each) for each in _each_experts_parts(scheme, key, parts)])
    if scheme.layout == _IN_WORDS:
        return _from_words(scheme, key, parts)
    if scheme.reordered:
        raise Unsupported(f"activation order in the {scheme.layout} layout")
    if scheme.layout == _NVFP4:
        return one_or_stacked(Nvfp4Source, codes, scales, parts[f"{key}_global_scale"])
    if scheme.layout == _MXFP4:
        return one_or_stacked(Mxfp4Source, codes, scales)
    checked(codes, "codes", [FP8 if scheme.is_float else torch.int8], codes.shape)
    if scheme.symmetric:
        is_by_column = scheme.block == ROW and len(codes.shape) == 3 and scales.shape[1:] == (1, codes.shape[2])
        return one_or_stacked(partial(EightBitSource, block=COLUMN if is_by_column else scheme.block), codes, scales)
    return one_or_stacked(partial(_with_zeros, scheme), codes, scales, parts[f"{key}_zero_point"])


def _refuse_unused(scheme: _Scheme, key: str, parts: Tensors) -> None:
    """A part that this scheme has no use for may be stored, if it holds only the values that change nothing."""
    zeros, scale, indices = (parts.get(key + ending) for ending in ("_zero_point", "_global_scale", "_g_idx"))
    if zeros and scheme.symmetric and not _are_zero(zeros, scheme):
        raise ValueError("its zero points are not zero, and its config says that it is symmetric")
    if scale and scheme.layout != _NVFP4 and (scale.read(torch.float32) != 1).any():
        raise ValueError(f"it has a global scale, which the {scheme.layout} layout has no place for")
    if indices and scheme.layout != _IN_WORDS:
        found = indices.read()
        in_order = torch.arange(found.shape[-1]) // (scheme.block[1] or found.shape[-1])
        if (found != -1).any() and (found != in_order).any():
            raise Unsupported(f"activation order in the {scheme.layout} layout")


def _are_zero(zeros: TensorSource, scheme: _Scheme) -> bool:
    if not zeros.read(torch.float32).any():
        return True
    if scheme.layout != _IN_WORDS or zeros.dtype != torch.int32:
        return False
    # Packed ones have half their range added, and each column's last word is filled up with zeros.
    codes, middle = codes_in(zeros.read().mT.flatten(0, -2), scheme.bits), 1 << scheme.bits - 1
    used = int((codes[0] == middle).sum())
    return codes.shape[1] - used < 32 and bool((codes[:, :used] == middle).all()) and not codes[:, used:].any()


def _each_experts_parts(scheme: _Scheme, key: str, parts: Tensors) -> list[Tensors]:
    """The parts of a stack in words, cut into each matrix's. A stack's sizes are stored in several forms, or not."""
    stacks, (count, rows, words) = dict(parts), parts[f"{key}_packed"].shape
    sizes = stacks.pop(f"{key}_shape", None)
    width = int(sizes.read().flatten()[-1]) if sizes else words * 32 // scheme.bits
    if any(stack.shape[:1] != (count,) for stack in stacks.values()):
        raise ValueError(f"its scales are not those of {count} experts")
    shape: Tensors = {f"{key}_shape": MemoryTensor(torch.tensor([rows, width]))}
    return [shape | {name: stack.expert(index) for name, stack in stacks.items()} for index in range(count)]


def _from_words(scheme: _Scheme, key: str, parts: Tensors) -> TensorSource:
    """The codes and zero points have half their range added, which makes them unsigned."""
    rows, words = matrix_shape(parts[f"{key}_packed"])
    shape = checked(parts[f"{key}_shape"], "sizes", (torch.int64, torch.int32), (2,)).rows(0, 2).tolist()
    grouping, wanted = scheme.grouping(shape[0], whole_number(shape[1], "width")), grid(shape, scheme.block)
    codes = checked(parts[f"{key}_packed"], "codes", [torch.int32], (grouping.rows, grouping.words(grouping.columns)))
    zeros = None if scheme.symmetric else parts[f"{key}_zero_point"]
    if zeros is not None:
        zeros = grouping.zeros_in(zeros) if zeros.dtype == torch.int32 else _unsigned(zeros, wanted, scheme.bits)
    indices = parts[f"{key}_g_idx"] if scheme.reordered else parts.get(f"{key}_g_idx")
    if indices and not scheme.reordered and (indices.read() == -1).all():
        indices = None  # it was made, and never filled
    return IntegerSource(
        scheme.name,
        grouping,
        codes.viewed((rows, 4 * words), torch.uint8),
        scales=checked(as_grid(parts[f"{key}_scale"], wanted), "scales", FLOATS, wanted),
        zeros=zeros,
        groups=indices and grouping.groups_in(indices),
    )


def _with_zeros(scheme: _Scheme, codes: TensorSource, scales: TensorSource, zeros: TensorSource) -> TensorSource:
    """Integers that have a byte each, whatever their bits."""
    shape = matrix_shape(codes)
    wanted = grid(shape, scheme.block)
    return IntegerSource(
        scheme.name,
        Grouping(*shape, 8, scheme.block[1] or shape[1]),
        _unsigned(codes, shape, 8),
        scales=checked(as_grid(scales, wanted), "scales", FLOATS, wanted),
        zeros=_unsigned(zeros, wanted, 8),
    )


def _unsigned(signed: TensorSource, shape: tuple[int, int], bits: int) -> TensorSource:
    def shifted(run: Tensor) -> Tensor:
        return run.view(torch.uint8) + (1 << bits - 1)

    return Repacked(checked(as_grid(signed, shape), "zero points", [torch.int8], shape), shape, shifted)
