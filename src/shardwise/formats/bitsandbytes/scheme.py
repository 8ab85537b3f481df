"""The variants of bitsandbytes' formats, and how rows of a matrix are quantised in each."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from shardwise.errors import import_extra
from shardwise.kernels.bitsandbytes import has_kernels
from shardwise.kernels.quantise import to_four_bits
from shardwise.machine.capabilities import capabilities, sent

NESTED_BLOCK = 256


def bitsandbytes() -> ModuleType:
    # On some CPUs it would ask users to install or trust a kernel from the hub, which we never call.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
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


def quantise(rows: Tensor, scheme: Scheme, offset: float) -> dict[str, Tensor]:
    """Gives the flat parts that transformers would. `offset` is the mean of the whole matrix's scales."""
    if scheme.bits == 8:
        codes, scales, _ = bitsandbytes().int8_vectorwise_quant(rows.half().contiguous())
        return {"codes": codes.flatten(), "scales": scales}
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
    return parts
