"""The tensors of a GGUF file. Each row is whole blocks, so rows can be cut out and reordered while they are packed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.formats.gguf.matrix import block_of, gguf_library, table_of
from shardwise.kernels.encoding import ENCODED
from shardwise.kernels.matrix import Matrix, PackedMatrix
from shardwise.weights.experts import Permuted, Reordered
from shardwise.weights.packed import PackedSource, Part
from shardwise.weights.sources import Move, TensorSource, Transposed

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufSource(PackedSource):
    """`codes` is [rows, bytes of a row], and `kind` is GGUF's name for their type, such as "Q4_K"."""

    def __init__(self, codes: TensorSource, kind: str) -> None:
        numbers, size = block_of(kind)
        super().__init__(kind, kind, (codes.length, codes.shape[1] // size * numbers), {"codes": Part(codes)})
        self.is_operand = kind in ENCODED
        self.overhead = min(codes.overhead, self.tile_numbers * codes.shape[1] // self.shape[1])

    def matrix(self, parts: Mapping[str, Tensor], rows: int) -> Matrix:
        codes = parts["codes"]
        if self.is_operand:
            return PackedMatrix(self.format, codes, (rows, self.shape[1]), table=table_of(self.format, codes.device))
        gguf = gguf_library()  # it dequantises the other types, on the host
        numbers = gguf.dequantize(codes.cpu().contiguous().numpy(), gguf.GGMLQuantizationType[self.format])
        return torch.from_numpy(numbers).to(codes.device)


@dataclass(frozen=True)
class GgufTensor:
    shape: tuple[int, ...]
    stored: TensorSource
    """Its rows as the file has them: numbers for a floating-point type, and otherwise the bytes of their blocks.

    A vector's rows are its numbers. Stacked matrices are one after another.
    """
    kind: str

    def source(self, order: Tensor | None = None) -> TensorSource:
        """If `order` is given, row `i` is the file's row `order[i]`."""
        stored = self.stored if order is None else Permuted(self.stored, order)
        return stored if self.kind in FLOAT_TYPES else GgufSource(stored, self.kind)

    def part(self, start: int, stop: int) -> "GgufTensor":
        return GgufTensor((stop - start, *self.shape[1:]), self.stored.part(start, stop), self.kind)


class PermutedColumns(Transposed):
    """Column `i` is column `order[i]` of a matrix. Packed columns cannot move, so a product reorders its input."""

    def __init__(self, matrix: TensorSource, order: Tensor, device: str = "cpu") -> None:
        super().__init__(Reordered(matrix.transposed(), order))
        self._matrix, self._order, self._inputs = matrix, order, order.argsort().to(device)
        self.overhead += self.tile_bytes

    def held(self, device: str) -> TensorSource:
        return PermutedColumns(self._matrix.held(device), self._order, device)

    def matmul(self, x: Tensor, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
        if inputs_first:
            return super().matmul(x, bias, inputs_first, move)
        return self._matrix.matmul(x.index_select(-1, self._inputs.to(x.device)), bias, False, move)

    def rows(self, start: int, stop: int) -> Tensor:
        return self._matrix.rows(start, stop)[:, self._order]

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        return ((start, tile[:, self._order]) for start, tile in self._matrix.tiles())

    def _fill(self, whole: Tensor) -> None:
        TensorSource._fill(self, whole)
