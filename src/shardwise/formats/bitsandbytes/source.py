"""Sources for matrices in bitsandbytes' formats, [out, in], whether stored so or quantised on reading."""

from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.formats.bitsandbytes.matrix import FourBits
from shardwise.formats.bitsandbytes.scheme import Scheme, Tables, bitsandbytes, quantise
from shardwise.formats.eight_bits.matrix import EightBits
from shardwise.kernels.bitsandbytes import has_kernels
from shardwise.kernels.matrix import Matrix
from shardwise.kernels.quantise import four_bit_table
from shardwise.weights.packed import PackedSource, Part
from shardwise.weights.sources import Declared, TensorSource

_QUANTISED_AT_ONCE = 1 << 19  # numbers
_WORKING_BYTES = 28  # for each, in the temporaries of bitsandbytes or of torch
QUANTISING_BYTES = _QUANTISED_AT_ONCE * _WORKING_BYTES


class Quantised(PackedSource):
    """A matrix whose parts are in a file or in memory. They are flat, because blocks run on from row to row."""

    tables: Tables | None = None
    """An 8-bit matrix has none."""
    is_operand = True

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
        super().__init__(shape, parts)
        self.scheme, self.name = scheme, f"{scheme.bits}-bit"
        if tables is not None:
            self.tables = tables

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        codes, scales, shape = parts["codes"], parts["scales"], (rows, self.shape[1])
        if self.tables is None:
            return EightBits(codes.view(shape), scales[:, None] / 127, (1, shape[1]))
        tables = self.tables.to(codes.device)
        if tables.scales is not None:
            spread = parts["nested"][:, None].expand(-1, self.scheme.nested_block).flatten()[: len(scales)]
            scales = tables.scales.index_select(0, scales.int()).mul_(spread).add_(tables.offset)
        return FourBits(codes, tables.codes, scales, self.scheme.block, shape, self.scheme.kind)

    def with_parts(self, parts: Mapping[str, Part]) -> "Quantised":
        codes, tables = parts["codes"].source.operand, self.tables
        tables = tables.to(codes.device) if tables and isinstance(codes, Tensor) else tables
        return Quantised(self.shape, self.scheme, {name: part.source for name, part in parts.items()}, tables)

    def part(self, start: int, stop: int) -> TensorSource:
        return TensorSource.part(self, start, stop)

    @property
    def operand(self) -> Matrix | None:
        if not self.scheme.nested_block:
            return super().operand
        codes = self.parts["codes"].source.operand  # its scales are widened for each use
        whole = isinstance(codes, Tensor) and has_kernels(codes.device)
        return self.matrix(self.cut(0, self.length), self.length) if whole else None


class Quantising(Quantised):
    """Quantises another source's rows each time that they are asked for."""

    def __init__(self, wide: TensorSource, scheme: Scheme) -> None:
        super().__init__(wide.shape, scheme, None)
        self.wide, self.inner, self.has_numbers = wide, (wide,), wide.has_numbers
        self.overhead = wide.overhead + _WORKING_BYTES * min(self.tile_rows, self.length) * self.shape[1]

    @property
    def tile_numbers(self) -> int:
        return _QUANTISED_AT_ONCE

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
        rows = self.wide.rows(start, stop).to(device if has_kernels(device) else "cpu")
        return quantise(rows, self.scheme, self._offset)
