"""Matrices in bitsandbytes' formats, [out, in]: how they are quantised, read, and stored under transformers' keys."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.errors import import_extra
from shardwise.formats.method import Layer, Method, Settings, Tensors
from shardwise.formats.stored_parts import FLOATS, checked
from shardwise.kernels.matrix import RUN, Matrix, PackedMatrix
from shardwise.kernels.quantise import four_bit_table, to_four_bits
from shardwise.machine.capabilities import capabilities, sent
from shardwise.weights.packed import PackedSource, Part
from shardwise.weights.sources import Computed, Declared, MemoryTensor, TensorSource

NESTED_BLOCK = 256
_QUANTISED_AT_ONCE = 1 << 19  # numbers
_WORKING_BYTES = 28  # for each, in the temporaries of bitsandbytes or of torch
QUANTISING_BYTES = _QUANTISED_AT_ONCE * _WORKING_BYTES
_STATE = ".quant_state.bitsandbytes__"
_ENDINGS = {"codes": "", "scales": ".absmax", "nested": ".nested_absmax"}


def bitsandbytes() -> ModuleType:
    return import_extra("bitsandbytes.functional", "bitsandbytes")


@dataclass(frozen=True)
class Scheme:
    kind: str
    """nf4, fp4 or int8. With int8 each row has one scale."""
    block: int = 64
    """Numbers that share a scale."""
    nested_block: int = 0
    """With double quantisation the scales are bytes, and this many share a scale of their own."""

    @property
    def bits(self) -> int:
        return 8 if self.kind == "int8" else 4

    def needs_bitsandbytes(self, devices: Iterable[str]) -> bool:
        """Our own kernel makes only plain 4-bit matrices, and only on the host."""
        return self.bits == 8 or bool(self.nested_block) or any(capabilities(each).bitsandbytes for each in devices)

    def parts(self, inputs: int) -> dict[str, tuple[int, torch.dtype]]:
        """For each part of a matrix, how many of its numbers one entry stands for, and the entry's dtype."""
        if self.bits == 8:
            return {"codes": (1, torch.int8), "scales": (inputs, torch.float32)}
        parts = {"codes": (2, torch.uint8), "scales": (self.block, torch.uint8 if self.nested_block else torch.float32)}
        return parts | ({"nested": (self.block * self.nested_block, torch.float32)} if self.nested_block else {})

    def nbytes(self, rows: int, inputs: int) -> int:
        return sum(-(-rows * inputs // numbers) * dtype.itemsize for numbers, dtype in self.parts(inputs).values())


@dataclass(frozen=True)
class Tables:
    """What the codes of one 4-bit matrix stand for."""

    codes: Tensor
    scales: Tensor | None = None
    offset: float = 0.0

    def to(self, device: torch.device) -> "Tables":
        return Tables(sent(self.codes, device), None if self.scales is None else sent(self.scales, device), self.offset)


def quantise(rows: Tensor, scheme: Scheme, offset: float) -> dict[str, Tensor]:
    """Gives the flat parts that transformers would. `offset` is the mean of the whole matrix's scales."""
    if scheme.bits == 8:
        codes, scales, _ = bitsandbytes().int8_vectorwise_quant(rows.half().contiguous())
        return {"codes": codes.flatten(), "scales": scales}
    if not rows.is_cpu:
        codes, state = bitsandbytes().quantize_4bit(
            rows.float().contiguous(), blocksize=scheme.block, quant_type=scheme.kind
        )
        scales = state.absmax
    else:
        codes, scales = to_four_bits(rows, scheme.kind, scheme.block)
    parts = {"codes": codes.flatten(), "scales": scales}
    if scheme.nested_block:
        parts["scales"], inner = bitsandbytes().quantize_blockwise(scales - offset, blocksize=scheme.nested_block)
        parts["nested"] = inner.absmax
    return parts


class Quantised(PackedSource):
    """A matrix whose parts are in a file or in memory. They are flat, because blocks run on from row to row."""

    tables: Tables | None = None
    """An 8-bit matrix has none."""

    def __init__(
        self,
        shape: tuple[int, ...],
        scheme: Scheme,
        stored: Mapping[str, TensorSource] | None,
        tables: Tables | None = None,
    ) -> None:
        parts = {}
        for name, (numbers, dtype) in scheme.parts(shape[1]).items():
            flat: TensorSource = Declared((-(-shape[0] * shape[1] // numbers),), dtype)
            if stored is not None:
                if stored[name].nbytes != flat.nbytes:
                    raise ValueError(f"its {name} do not suit the shape {list(shape)}")
                flat = stored[name].viewed(flat.shape, dtype)  # a file may hold the codes in any shape and dtype
            parts[name] = Part(flat, Fraction(numbers, shape[1]))
        super().__init__(f"{scheme.bits}-bit", "four_bits" if scheme.bits == 4 else "int8", shape, parts)
        self.scheme = scheme
        if tables is not None:
            self.tables = tables

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        codes, scales, shape = parts["codes"], parts["scales"], (rows, self.shape[1])
        if self.tables is None:
            return PackedMatrix(self.format, codes.view(shape), shape, scales[:, None] / 127, (1, shape[1]))
        tables = self.tables.to(codes.device)
        if tables.scales is not None:
            spread = parts["nested"][:, None].expand(-1, self.scheme.nested_block).flatten()[: len(scales)]
            scales = tables.scales.index_select(0, scales.int()).mul_(spread).add_(tables.offset)
        return PackedMatrix(self.format, codes, shape, scales, (1, self.scheme.block), tables.codes)

    def with_parts(self, parts: Mapping[str, Part]) -> "Quantised":
        codes, tables = parts["codes"].source.operand, self.tables
        tables = tables.to(codes.device) if tables and isinstance(codes, Tensor) else tables
        return Quantised(self.shape, self.scheme, {name: part.source for name, part in parts.items()}, tables)

    @property
    def operand(self) -> Matrix | None:
        if not self.scheme.nested_block:
            return super().operand
        codes = self.parts["codes"].source.operand  # its scales are widened for each use
        whole = isinstance(codes, Tensor) and capabilities(codes.device).packed_products
        return self.matrix(self.cut(0, self.length), self.length) if whole else None


class Quantising(Quantised):
    """Quantises another source's rows each time that they are asked for."""

    tile_numbers = _QUANTISED_AT_ONCE

    def __init__(self, wide: TensorSource, scheme: Scheme) -> None:
        super().__init__(wide.shape, scheme, None)
        self.wide, self.inner, self.has_numbers = wide, (wide,), wide.has_numbers
        self.overhead = wide.overhead + _WORKING_BYTES * min(self.tile_rows, self.length) * self.shape[1]

    @cached_property
    def tables(self) -> Tables | None:  # type: ignore[override]
        scales = bitsandbytes().create_dynamic_map() if self.scheme.nested_block else None
        return Tables(four_bit_table(self.scheme.kind), scales, self._offset) if self.scheme.bits == 4 else None

    @cached_property
    def _offset(self) -> float:
        if not self.scheme.nested_block:
            return 0.0
        block, scales = self.scheme.block, []
        for run in self._runs():
            numbers = self.wide.rows(*run).to("cpu", torch.float32).abs().flatten()
            scales.append(functional.pad(numbers, (0, -len(numbers) % block)).view(-1, block).amax(1))
        return float(torch.cat(scales).mean())

    def cut(self, start: int, stop: int, device: str = "cpu") -> dict[str, Tensor]:
        there = capabilities(device).bitsandbytes and find_spec("bitsandbytes")
        return quantise(self.wide.rows(start, stop).to(device if there else "cpu"), self.scheme, self._offset)


class Bitsandbytes(Method):
    """Its tensors describe themselves, so the settings serve only to plan without them."""

    name, endings = "bitsandbytes", {".SCB": ".weight", f"{_STATE}nf4": "", f"{_STATE}fp4": ""}

    def __init__(self, settings: Settings) -> None:
        nested = NESTED_BLOCK if settings.get("bnb_4bit_use_double_quant") else 0
        four_bits = Scheme(settings.get("bnb_4bit_quant_type", "fp4"), nested_block=nested)
        self._scheme = Scheme("int8") if settings.get("load_in_8bit") else four_bits
        self._skipped = settings.get("llm_int8_skip_modules")

    def read(self, key: str, tensors: Tensors) -> TensorSource:
        for kind in ("nf4", "fp4"):
            if key + _STATE + kind in tensors:
                return _four_bits(tensors, key + _STATE + kind)
        if (order := tensors.pop(f"{key}_format", None)) and order.read().any():
            raise ValueError("its rows are in an old GPU's order")
        parts = {"codes": tensors.pop(key), "scales": tensors.pop(key.removesuffix("weight") + "SCB")}
        return Quantised(parts["codes"].shape, Scheme("int8"), parts)

    def declared(self, layer: Layer) -> TensorSource | None:
        if layer.kind != "linear" or layer.is_listed(self._skipped):
            return None
        scheme = self._scheme
        tables = Tables(torch.zeros(16), torch.zeros(256) if scheme.nested_block else None)
        return Quantised(layer.shape, scheme, None, tables if scheme.bits == 4 else None)


def _four_bits(tensors: dict[str, TensorSource], state_key: str) -> Quantised:
    name = state_key.partition(_STATE)[0]
    state = json.loads(tensors.pop(state_key).read().numpy().tobytes())
    scheme = Scheme(state["quant_type"], state["blocksize"], state.get("nested_blocksize", 0))
    rows, inputs = state["shape"]
    if scheme.block.bit_count() != 1 or scheme.block < RUN:
        raise ValueError(f"its blocksize is {scheme.block}")
    values = checked(tensors.pop(f"{name}.quant_map"), "codes' values", FLOATS, (16,)).read(torch.float32)
    nested = tensors.pop(f"{name}.nested_quant_map").read(torch.float32) if scheme.nested_block else None
    tables = Tables(values, nested, state.get("nested_offset", 0.0))
    parts = {part: tensors.pop(name + _ENDINGS[part]) for part in scheme.parts(inputs)}
    return Quantised((rows, inputs), scheme, parts, tables)


def apart(tensors: Mapping[str, TensorSource]) -> dict[str, TensorSource]:
    """The reverse of reading. Each matrix is quantised when its first part is read, and only the latest is kept."""
    held = lru_cache(1)(lambda source: source.held("cpu"))
    stored: dict[str, TensorSource] = {}
    for key, source in tensors.items():
        stored |= _parts(key, source, partial(held, source)) if isinstance(source, Quantised) else {key: source}
    return stored


def _parts(key: str, source: Quantised, held: Callable[[], PackedSource]) -> dict[str, TensorSource]:
    def part(name: str, *shape: int) -> TensorSource:
        return Computed(shape, source.parts[name].dtype, lambda: held().parts[name].source.read().view(shape), 0)

    scheme, tables, (rows, inputs) = source.scheme, source.tables, source.shape
    if tables is None:
        return {key: part("codes", rows, inputs), key.removesuffix("weight") + "SCB": part("scales", rows)}
    stored = {
        key + _ENDINGS[name]: part(name, each.source.length, *[1] * (name == "codes"))
        for name, each in source.parts.items()
    }
    state = {"quant_type": scheme.kind, "blocksize": scheme.block, "dtype": "float32", "shape": source.shape}
    small: dict[str, Tensor] = {".quant_map": tables.codes}
    if tables.scales is not None:
        state |= {"nested_blocksize": scheme.nested_block, "nested_dtype": "float32", "nested_offset": tables.offset}
        small[".nested_quant_map"] = tables.scales
    small[_STATE + scheme.kind] = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    return stored | {key + ending: MemoryTensor(tensor) for ending, tensor in small.items()}
