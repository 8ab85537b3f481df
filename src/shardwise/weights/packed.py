"""What every quantised format shares: a matrix that stays packed, and is read a run of rows at a time."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import torch
from torch import Tensor

from shardwise.kernels.matrix import Matrix, PackedMatrix
from shardwise.machine.capabilities import capabilities, sent
from shardwise.weights import sources
from shardwise.weights.open_file import check_mapped_files
from shardwise.weights.sources import MemoryTensor, Move, TensorSource

DEVICE_TILE_NUMBERS = 1 << 25
"""An accelerator without our kernels dequantises a matrix that it holds this many numbers at a time."""
Block = tuple[int | None, int | None]
"""The rows and columns that share a scale. None stands for all."""


@dataclass(frozen=True)
class Part:
    """One of the tensors that a packed matrix is stored as."""

    source: TensorSource
    covers: int | Fraction | None = 1
    """How many rows of the matrix each of its rows stands for. None if every run of rows needs all of it."""
    widened: bool = False
    """Whether it is held, and given to `matrix`, in float32."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.widened else self.source.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.source.shape) * self.dtype.itemsize

    def span(self, start: int, stop: int) -> tuple[int, int]:
        """Gives the range of its own rows that these rows of the matrix need."""
        return (0, self.source.length) if self.covers is None else (start // self.covers, -(-stop // self.covers))


class PackedSource(TensorSource):
    """A quantised matrix. Its rows are the dequantised numbers in float32, and products take it packed.

    Plans and messages call it by `name`, as in "its FP8 base". Its `format` and parts are those of a `PackedMatrix`.
    """

    is_operand = True
    """Whether `matrix` gives a `PackedMatrix` that shares the parts' memory, and not dequantised numbers."""

    def __init__(
        self, name: str, format: str, shape: Sequence[int], parts: Mapping[str, Part], block: Block = (1, 1)
    ) -> None:
        super().__init__(shape, torch.float32, *(part.source for part in parts.values()))
        self.name, self.format, self.block = name, format, (block[0] or shape[0], block[1] or shape[1])
        self.parts, self.packed_bytes = parts, sum(part.nbytes for part in parts.values())
        self._whole: Matrix | None = None
        # Rows can be cut off only where every part has a boundary.
        self._together = math.lcm(*(part.covers.numerator for part in parts.values() if part.covers))

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        """A run of rows from its share of each part, on their device, whichever that is. It changes no part."""
        scales, table, shape = parts.get("scales"), parts.get("zeros", parts.get("divisor")), (rows, self.shape[1])
        return PackedMatrix(self.format, parts["codes"], shape, scales, self.block, table, parts.get("groups"))

    @property
    def tile_numbers(self) -> int:
        """Dequantising in torch takes up to three times the result's memory, and a plan allows for two tiles."""
        return sources.TILE_BYTES // (4 if self.is_operand else 8)

    def cut(self, start: int, stop: int, device: str = "cpu") -> dict[str, Tensor]:
        """The parts of the rows between two boundaries. They are for `device`, and need not be on it."""
        return {name: part.source.rows(*part.span(start, stop)).to(part.dtype) for name, part in self.parts.items()}

    def with_parts(self, parts: Mapping[str, Part]) -> "PackedSource":
        """The same matrix, with its parts stored elsewhere."""
        other = copy.copy(self)
        PackedSource.__init__(other, self.name, self.format, self.shape, parts, self.block)
        return other

    @property
    def tile_rows(self) -> int:
        codes = self.parts["codes"].source.operand
        by_torch = isinstance(codes, Tensor) and not (codes.is_cpu or capabilities(codes.device).packed_products)
        rows = (DEVICE_TILE_NUMBERS if by_torch else self.tile_numbers) // self.shape[1]
        return max(rows - rows % self._together, self._together)

    def _runs(self) -> Iterator[tuple[int, int]]:
        step = self.tile_rows
        return ((start, min(start + step, self.length)) for start in range(0, self.length, step))

    def rows(self, start: int, stop: int) -> Tensor:
        if start == stop:
            return torch.empty(0, self.shape[1])
        first, end = start - start % self._together, min(stop + -stop % self._together, self.length)
        return self.matrix(self.cut(first, end), end - first).to(self.dtype)[start - first : stop - first]

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        return ((start, self.rows(start, stop)) for start, stop in self._runs())

    def gather(self, indices: Sequence[int]) -> Tensor:
        if not (indices and self.has_numbers) or any(part.covers not in (1, None) for part in self.parts.values()):
            return super().gather(indices)
        parts = {
            name: (part.source.gather(indices) if part.covers else part.source.rows(*part.span(0, 0))).to(part.dtype)
            for name, part in self.parts.items()
        }
        return self.matrix(parts, len(indices)).to(self.dtype)

    def operands(self, move: Move) -> Iterator[tuple[int, Matrix]]:
        for start, stop in self._runs():
            parts = self.cut(start, stop)
            codes = move(parts.pop("codes"))  # a prefetcher has room for one tensor of each tile
            others = {name: sent(tensor, codes.device) for name, tensor in parts.items()}
            yield start, self.matrix({"codes": codes, **others}, stop - start)

    @property
    def operand(self) -> Matrix | None:
        if self._whole is None and self.is_operand and self.parts["codes"].source.operand is not None:
            self._whole = self.matrix(self.cut(0, self.length), self.length)
        return self._whole

    def held(self, device: str) -> TensorSource:
        tensors = {name: part.source.room(part.dtype, device) for name, part in self.parts.items()}
        for start, stop in self._runs():
            for name, tensor in self.cut(start, stop, device).items():
                tensors[name][slice(*self.parts[name].span(start, stop))].copy_(tensor)
        check_mapped_files()
        return self.with_parts(
            {name: replace(self.parts[name], source=MemoryTensor(tensors[name])) for name in tensors}
        )
