"""Some rows of a matrix in one of bitsandbytes' formats, and how they are made and turned back into numbers."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import import_extra
from shardwise.formats.bitsandbytes.matrix import FourBits
from shardwise.formats.eight_bits.matrix import EightBits
from shardwise.kernels.matrix import Matrix
from shardwise.kernels.quantise import four_bit_table, to_four_bits
from shardwise.machine.capabilities import capabilities
from shardwise.weights.packed import sent

NESTED_BLOCK = 256


def bitsandbytes() -> ModuleType:
    # On some CPUs it would ask users to install or trust a kernel from the hub, which we never call.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return import_extra("bitsandbytes.functional", "bitsandbytes")


def has_kernels(device: str | torch.device) -> bool:
    """Whether bitsandbytes quantises and multiplies there. If not, we quantise on the host and torch dequantises."""
    return capabilities(device).bitsandbytes and _is_installed()


@cache
def _is_installed() -> bool:
    return find_spec("bitsandbytes") is not None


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
        """Our own kernel makes only plain 4-bit matrices, and on a GPU products would be slow without it."""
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


@dataclass(frozen=True)
class Packed:
    scheme: Scheme
    shape: tuple[int, int]
    parts: dict[str, Tensor]
    """All are flat."""

    def matrix(self, tables: Tables | None) -> Matrix:
        """On the device of the codes."""
        codes = self.parts["codes"]
        scales = sent(self.parts["scales"], codes.device)
        if tables is None:
            return EightBits(codes.view(self.shape), scales[:, None] / 127, (1, self.shape[1]))
        tables = tables.to(codes.device)
        if tables.scales is not None:
            nested = sent(self.parts["nested"], codes.device)
            spread = nested[:, None].expand(-1, self.scheme.nested_block).flatten()[: len(scales)]
            scales = tables.scales.index_select(0, scales.int()).mul_(spread).add_(tables.offset)
        arguments = codes, tables.codes, scales, self.scheme.block, self.shape
        if has_kernels(codes.device):
            return BitsandbytesMatrix(*arguments, kind=self.scheme.kind)
        return FourBits(*arguments)


@dataclass(frozen=True)
class BitsandbytesMatrix(FourBits):
    """On a device where bitsandbytes' own kernels multiply and dequantise."""

    kind: str = "nf4"

    @property
    def has_device_kernels(self) -> bool:
        return True

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.transposed or self.stored_shape[1] % self.block:
            return super().product(x, bias)
        multiply = import_extra("bitsandbytes", "bitsandbytes").matmul_4bit
        y: Tensor = multiply(x, self.codes, self._state(x.dtype), bias=bias)
        return y

    def widened(self, dtype: torch.dtype) -> Tensor:
        matrix: Tensor = bitsandbytes().dequantize_4bit(self.codes[:, None], self._state(dtype))
        return matrix

    def _state(self, dtype: torch.dtype) -> Any:
        shape = torch.Size(self.stored_shape)
        return bitsandbytes().QuantState(self.scales, shape, self.table, self.block, self.kind, dtype)


def tables_of(scheme: Scheme, offset: float) -> Tables:
    codes = four_bit_table(scheme.kind)
    return Tables(codes, bitsandbytes().create_dynamic_map(), offset) if scheme.nested_block else Tables(codes)


def quantise(rows: Tensor, scheme: Scheme, offset: float) -> Packed:
    """As transformers would these rows of a matrix. `offset` is the mean of the whole matrix's scales."""
    shape = rows.shape[0], rows.shape[1]
    if scheme.bits == 8:
        codes, scales, _ = bitsandbytes().int8_vectorwise_quant(rows.half().contiguous())
        return Packed(scheme, shape, {"codes": codes.flatten(), "scales": scales})
    if has_kernels(rows.device):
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
    return Packed(scheme, shape, parts)
