"""Tensors that are read only when asked for, a few rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardwise.kernels.linear import linear, needs_no_copy
from shardwise.kernels.matrix import Matrix
from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.machine.allocator import HUGE_PAGE, host_zeros
from shardwise.sizes import MIB
from shardwise.weights.open_file import OpenFile, check_mapped_files

TILE_BYTES = 16 * MIB

Move = Callable[[Tensor], Tensor]


class TensorSource(ABC):
    """A tensor's shape and dtype, and its numbers on request.

    A source that wraps others gives them as `inner`, and so takes over their `overhead`, `has_numbers` and
    `read_ahead`.
    """

    packed_bytes: int | None = None
    """The size of the copy that `held` makes, if this is quantised."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, *inner: "TensorSource") -> None:
        self.shape, self.dtype, self.inner = tuple(shape), dtype, inner
        self.length = shape[0] if shape else 1
        self.row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        self.nbytes = self.length * self.row_bytes
        self.overhead: int = max((each.overhead for each in inner), default=0)
        """Bytes held beyond the rows themselves while they are fetched."""
        self.has_numbers: bool = all(each.has_numbers for each in inner)
        """False for a tensor that is known only from a config."""

    @abstractmethod
    def rows(self, start: int, stop: int) -> Tensor:
        """A slice of the first dimension, only for reading. A scalar counts as one row."""

    @property
    def tile_bytes(self) -> int:
        return min(TILE_BYTES, self.nbytes)

    def walk(self) -> Iterator["TensorSource"]:
        """Yields this source, and then all that it is made of."""
        yield self
        for each in self.inner:
            yield from each.walk()

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        """Yields each tile of rows, with the index of its first."""
        # A tile fits TILE_BYTES once converted to float32, and all tiles have about the same number of rows.
        most = max(TILE_BYTES // max(math.prod(self.shape[1:]) * 4, 1), 1)
        step = math.ceil(self.length / math.ceil(self.length / most)) if self.length else 1
        for start in range(0, self.length, step):
            yield start, self.rows(start, min(start + step, self.length))

    def operands(self, move: Move) -> Iterator[tuple[int, Matrix]]:
        """Yields the tiles as operands of a product, on the device that `move` copies tensors to."""
        return ((start, move(tile)) for start, tile in self.tiles())

    @property
    def operand(self) -> Matrix | None:
        """The whole tensor as an operand of a matrix multiplication, if it is in memory."""
        return None

    def matmul(self, x: Tensor, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
        """Multiplies x by this matrix, which is [in, out] if `inputs_first` and otherwise [out, in]."""
        whole = self.operand
        if whole is not None and needs_no_copy(x, whole := whole.T if inputs_first else whole):
            return linear(x, whole, bias)
        return untraced(self._sum_over_tiles if inputs_first else self._side_by_side, x, bias, move)

    def _side_by_side(self, x: Tensor, bias: Tensor | None, move: Move) -> Tensor:
        y = x.new_empty((*x.shape[:-1], self.length))
        for start, tile in self.operands(move):
            outputs = slice(start, start + tile.shape[0])
            part = linear(x, tile, None if bias is None else bias[outputs])
            if tile.shape[0] == self.length:
                return part
            y[..., outputs] = part
        return y

    def _sum_over_tiles(self, x: Tensor, bias: Tensor | None, move: Move) -> Tensor:
        total = None
        for start, tile in self.operands(move):
            part = linear(x[..., start : start + tile.shape[0]], tile.T, None if start else bias)
            total = part if total is None else total.float().add_(part)
        assert total is not None
        return total.to(x.dtype)

    def held(self, device: str) -> "TensorSource":
        """A copy in a device's memory, and still quantised if it was."""
        return MemoryTensor(self.read(device=device))

    def transposed(self) -> "TensorSource":
        return Transposed(self)

    def read_ahead(self) -> None:
        """Hints that all rows will be asked for soon."""
        for each in self.inner:
            each.read_ahead()

    def part(self, start: int, stop: int) -> "TensorSource":
        """Some of the rows, still unread."""
        return _Part(self, start, stop)

    def expert(self, index: int) -> "TensorSource":
        """One matrix of a stack of experts, still unread."""
        if not self.has_numbers:
            return Declared(self.shape[1:], self.dtype)
        overhead = self.overhead + self.row_bytes
        return Computed(self.shape[1:], self.dtype, lambda: self.rows(index, index + 1)[0], overhead)

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "TensorSource":
        """The same bytes as a tensor of another shape or dtype. Those in a file stay unread."""
        return MemoryTensor(self.read()).viewed(shape, dtype)

    def gather(self, indices: Sequence[int]) -> Tensor:
        """A copy of these rows."""
        # Each row is copied at once, because it may be a view of a mapping, which holds a file descriptor.
        return torch.cat([self.rows(0, 0), *(self.rows(index, index + 1).clone() for index in indices)])

    def read(self, dtype: torch.dtype | None = None, device: str | torch.device = "cpu") -> Tensor:
        """A copy of the whole, which needs only a tile of memory beyond its own."""
        whole = self.room(dtype or self.dtype, device)
        self._fill(whole)
        check_mapped_files()
        return whole.view(self.shape).detach()

    def room(self, dtype: torch.dtype, device: str | torch.device) -> Tensor:
        """Allocates memory for a copy."""
        shape, on_host = self.shape or (1,), torch.device(device).type == "cpu"
        return host_zeros(shape, dtype) if on_host else torch.empty(shape, dtype=dtype, device=device)

    def _fill(self, whole: Tensor) -> None:
        for start, tile in self.tiles():
            whole[start : start + len(tile)].copy_(tile)


class _Part(TensorSource):
    def __init__(self, whole: TensorSource, start: int, stop: int) -> None:
        super().__init__((stop - start, *whole.shape[1:]), whole.dtype, whole)
        self._whole, self._start = whole, start

    def rows(self, start: int, stop: int) -> Tensor:
        return self._whole.rows(self._start + start, self._start + stop)


class FileTensor(TensorSource):
    """A contiguous tensor at an offset in a file. Weights that a plan puts on disk are read through this."""

    def __init__(self, file: OpenFile, offset: int, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self.file, self.offset = file, offset

    def rows(self, start: int, stop: int) -> Tensor:
        # Mapped pages count as resident, so each slice has its own mapping, which ends with the tensor.
        shape = (stop - start, *self.shape[1:])
        if not math.prod(shape):
            return torch.empty(shape, dtype=self.dtype)
        first = self.offset + start * self.row_bytes
        lead = first % HUGE_PAGE
        size = lead + (stop - start) * self.row_bytes
        window = self.file.map(first - lead, size)
        return torch.frombuffer(window, dtype=self.dtype, offset=lead).view(shape)

    def expert(self, index: int) -> TensorSource:
        return FileTensor(self.file, self.offset + index * self.row_bytes, self.shape[1:], self.dtype)

    def gather(self, indices: Sequence[int]) -> Tensor:
        # Read, not mapped: touching one mapped row can make a whole huge page resident.
        size = self.row_bytes
        raw = torch.empty(len(indices), size, dtype=torch.uint8)
        count = 0
        for row, index in zip(raw.numpy(), indices, strict=True):
            if not 0 <= index < self.length:
                raise IndexError(f"row {index} of {self.length}")
            count += self.file.read_into(row.data, self.offset + index * size)
        self.file.check_unchanged()
        if count != raw.nbytes:
            raise OSError(f"{self.file.path} gave {count} of {raw.nbytes} bytes")
        return raw.view(self.dtype).view(len(indices), *self.shape[1:])

    def read_ahead(self) -> None:
        self.file.read_ahead(self.offset, self.nbytes)

    def part(self, start: int, stop: int) -> TensorSource:
        return FileTensor(self.file, self.offset + start * self.row_bytes, (stop - start, *self.shape[1:]), self.dtype)

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> TensorSource:
        return FileTensor(self.file, self.offset, shape, dtype or self.dtype)


class MemoryTensor(TensorSource):
    """A tensor that exists already, on any device."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.shape, tensor.dtype)
        self.tensor, self.has_numbers = tensor.detach(), not tensor.is_meta

    @property
    def operand(self) -> Tensor:
        return self.tensor

    def rows(self, start: int, stop: int) -> Tensor:
        return (self.tensor if self.shape else self.tensor[None])[start:stop]

    def expert(self, index: int) -> TensorSource:
        return MemoryTensor(self.tensor[index])

    def gather(self, indices: Sequence[int]) -> Tensor:
        return self.tensor.index_select(0, torch.tensor(indices, dtype=torch.long, device=self.tensor.device))

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> TensorSource:
        flat = self.tensor.reshape(-1)
        return MemoryTensor((flat if dtype in (None, self.dtype) else flat.view(dtype)).view(tuple(shape)))


class Declared(TensorSource):
    """A tensor that is known only from a config, for planning. It reads as zeros, so that a dry run can edit it."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(shape, dtype)
        self.has_numbers = False

    def rows(self, start: int, stop: int) -> Tensor:
        return torch.zeros((stop - start, *self.shape[1:]), dtype=self.dtype)

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> TensorSource:
        return Declared(shape, dtype or self.dtype)


class Transposed(TensorSource):
    """A matrix that is stored the other way round."""

    def __init__(self, stored: TensorSource) -> None:
        super().__init__(stored.shape[::-1], stored.dtype, stored)
        self.stored, self.packed_bytes = stored, stored.packed_bytes

    def held(self, device: str) -> TensorSource:
        return Transposed(self.stored.held(device))

    def transposed(self) -> TensorSource:
        return self.stored

    def matmul(self, x: Tensor, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
        return self.stored.matmul(x, bias, not inputs_first, move)

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        # Each tile needs every stored row, so they are quantised once and not once for each.
        return TensorSource.tiles(self.held("cpu") if self.packed_bytes else self)

    def rows(self, start: int, stop: int) -> Tensor:
        return self._columns(slice(start, stop))

    def gather(self, indices: Sequence[int]) -> Tensor:
        return self._columns(list(indices))

    def _columns(self, wanted: slice | list[int]) -> Tensor:
        """Gives contiguous rows. Each tile's share is copied at once, so that its mapping ends."""
        shares = [tile[:, wanted].T.clone(memory_format=torch.contiguous_format) for _, tile in self.stored.tiles()]
        return torch.cat(shares, 1)

    def _fill(self, whole: Tensor) -> None:
        for start, tile in self.stored.tiles():
            whole[:, start : start + len(tile)].copy_(tile.T)


class Computed(TensorSource):
    """A tensor that can only be made whole, such as one that a checkpoint stores in another arrangement."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], Tensor], overhead: int) -> None:
        super().__init__(shape, dtype)
        self._compute, self.overhead = compute, overhead

    def rows(self, start: int, stop: int) -> Tensor:
        return MemoryTensor(self._compute()).rows(start, stop).clone()

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        return MemoryTensor(self._compute()).tiles()

    def gather(self, indices: Sequence[int]) -> Tensor:
        return MemoryTensor(self._compute()).gather(indices)


def same_numbers(one: TensorSource, other: TensorSource) -> bool:
    if one is other or one.shape != other.shape or not (one.has_numbers and other.has_numbers):
        return one is other
    pairs = zip(one.tiles(), other.tiles(), strict=True)
    return all(torch.equal(a.cpu(), b.to("cpu", a.dtype)) for (_, a), (_, b) in pairs)
