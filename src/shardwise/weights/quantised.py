"""Sources for quantised matrices, [out, in]. Their rows are the dequantised numbers; products take them packed."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.matrix import Matrix
from shardwise.machine.allocator import host_zeros
from shardwise.machine.capabilities import capabilities
from shardwise.weights.bitsandbytes import Packed, Scheme, Tables, quantise, tables_of
from shardwise.weights.sources import TILE_BYTES, MemoryTensor, Move, TensorSource

_QUANTISED_AT_ONCE = 1 << 19  # numbers
_WORKING_BYTES = 28  # for each, in bitsandbytes' temporaries
QUANTISING_BYTES = _QUANTISED_AT_ONCE * _WORKING_BYTES


class Quantised(TensorSource):
    tables: Tables | None

    def __init__(self, shape: tuple[int, ...], scheme: Scheme, tile_numbers: int) -> None:
        super().__init__(shape, torch.float32)
        self.scheme, self.layout = scheme, scheme.parts(shape[1])
        # Blocks run on from row to row, so rows can be cut off only where every part has a boundary.
        self._together = math.lcm(shape[1], *(numbers for numbers, _ in self.layout.values())) // shape[1]
        self._step = max(tile_numbers // (shape[1] * self._together), 1) * self._together

    @abstractmethod
    def packed(self, start: int, stop: int, device: str = "cpu") -> Packed:
        """Rows between two boundaries. They are for `device`, and need not be on it."""

    @property
    def packed_bytes(self) -> int:
        return self.scheme.nbytes(*self.shape)

    def _runs(self) -> Iterator[tuple[int, int]]:
        return ((start, min(start + self._step, self.length)) for start in range(0, self.length, self._step))

    def _entries(self, part: str, start: int, stop: int) -> slice:
        numbers, _ = self.layout[part]
        return slice(start * self.shape[1] // numbers, -(-stop * self.shape[1] // numbers))

    def rows(self, start: int, stop: int) -> Tensor:
        if start == stop:
            return torch.empty(0, self.shape[1])
        first, end = start - start % self._together, min(stop + -stop % self._together, self.length)
        return self.packed(first, end).matrix(self.tables).to(self.dtype)[start - first : stop - first]

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        return ((start, self.rows(start, stop)) for start, stop in self._runs())

    def operands(self, move: Move) -> Iterator[tuple[int, Matrix]]:
        for start, stop in self._runs():
            packed = self.packed(start, stop)
            yield (
                start,
                replace(packed, parts=packed.parts | {"codes": move(packed.parts["codes"])}).matrix(self.tables),
            )

    def held(self, device: str) -> "StoredQuantised":
        parts = {}
        for name, (_, dtype) in self.layout.items():
            shape = (self._entries(name, 0, self.length).stop,)
            parts[name] = (
                host_zeros(shape, dtype) if device == "cpu" else torch.empty(shape, dtype=dtype, device=device)
            )
        for start, stop in self._runs():
            for name, part in self.packed(start, stop, device).parts.items():
                parts[name][self._entries(name, start, stop)].copy_(part)
        sources = {name: MemoryTensor(part) for name, part in parts.items()}
        return StoredQuantised(self.shape, self.scheme, sources, self.tables and self.tables.to(torch.device(device)))


class StoredQuantised(Quantised):
    """Its parts are in a file or in memory."""

    def __init__(
        self, shape: tuple[int, ...], scheme: Scheme, parts: Mapping[str, TensorSource], tables: Tables | None
    ) -> None:
        super().__init__(shape, scheme, TILE_BYTES // 4)
        self.parts, self.tables = parts, tables
        for name, (_, dtype) in self.layout.items():
            if parts[name].nbytes != self._entries(name, 0, self.length).stop * dtype.itemsize:
                raise ValueError(f"its {name} do not suit the shape {list(shape)}")

    def packed(self, start: int, stop: int, device: str = "cpu") -> Packed:
        return Packed(
            self.scheme, (stop - start, self.shape[1]), {name: self._cut(name, start, stop) for name in self.layout}
        )

    def _cut(self, name: str, start: int, stop: int) -> Tensor:
        """A file may hold the codes in any shape and dtype."""
        source, entries, (_, dtype) = self.parts[name], self._entries(name, start, stop), self.layout[name]
        in_a_row = source.row_bytes // dtype.itemsize
        flat = source.rows(entries.start // in_a_row, -(-entries.stop // in_a_row)).flatten()
        return flat if flat.dtype == dtype else flat.view(dtype)

    @property
    def operand(self) -> Matrix | None:
        codes = self.parts["codes"].operand
        if not isinstance(codes, Tensor) or self.scheme.bits != 4:
            return None
        has_kernels = capabilities(codes.device).bitsandbytes
        if self.scheme.nested_block:  # its scales are widened for each use
            return self.packed(0, self.length).matrix(self.tables) if has_kernels else None
        return self._whole if codes.is_cpu or has_kernels else None

    @cached_property
    def _whole(self) -> Matrix:
        return self.packed(0, self.length).matrix(self.tables)

    def read_ahead(self) -> None:
        for part in self.parts.values():
            part.read_ahead()


class Quantising(Quantised):
    """Quantises another source's rows each time that they are asked for."""

    def __init__(self, wide: TensorSource, scheme: Scheme) -> None:
        super().__init__(wide.shape, scheme, _QUANTISED_AT_ONCE)
        self._wide = wide

    @property
    def overhead(self) -> int:
        return self._wide.overhead + _WORKING_BYTES * min(self._step, self.length) * self.shape[1]

    @property
    def has_numbers(self) -> bool:
        return self._wide.has_numbers

    @cached_property
    def tables(self) -> Tables | None:  # type: ignore[override]
        return tables_of(self.scheme, self._offset) if self.scheme.bits == 4 else None

    @cached_property
    def _offset(self) -> float:
        if not self.scheme.nested_block:
            return 0.0
        block, scales = self.scheme.block, []
        for run in self._runs():
            numbers = self._wide.rows(*run).to("cpu", torch.float32).abs().flatten()
            scales.append(functional.pad(numbers, (0, -len(numbers) % block)).view(-1, block).amax(1))
        return float(torch.cat(scales).mean())

    def packed(self, start: int, stop: int, device: str = "cpu") -> Packed:
        rows = self._wide.rows(start, stop).to(device if capabilities(device).bitsandbytes else "cpu")
        return quantise(rows, self.scheme, self._offset)

    def read_ahead(self) -> None:
        self._wide.read_ahead()
