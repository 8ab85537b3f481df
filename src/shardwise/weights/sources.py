"""Tensors that are read only when asked for, a few rows at a time."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from shardwise.kernels.matrix import Matrix
from shardwise.machine.allocator import HUGE_PAGE, host_zeros
from shardwise.sizes import MIB
from shardwise.weights.open_file import OpenFile, check_mapped_files

TILE_BYTES = 16 * MIB

Move = Callable[[Tensor], Tensor]


class TensorSource(ABC):
    """A tensor's shape and dtype, and its numbers on request."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype

    @abstractmethod
    def rows(self, start: int, stop: int) -> Tensor:
        """A slice of the first dimension, only for reading. A scalar counts as one row."""

    @property
    def length(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.length * self.row_bytes

    @property
    def overhead(self) -> int:
        """Bytes held beyond the rows themselves while they are fetched."""
        return 0

    @property
    def has_numbers(self) -> bool:
        """False for a tensor that is known only from a config."""
        return True

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        """Each tile of rows, with the index of its first."""
        # A tile fits TILE_BYTES once converted to float32, and all tiles have about the same number of rows.
        most = max(TILE_BYTES // max(math.prod(self.shape[1:]) * 4, 1), 1)
        step = math.ceil(self.length / math.ceil(self.length / most)) if self.length else 1
        for start in range(0, self.length, step):
            yield start, self.rows(start, min(start + step, self.length))

    def operands(self, move: Move) -> Iterator[tuple[int, Matrix]]:
        """The tiles as operands of a matrix multiplication, on the device that `move` copies tensors to."""
        return ((start, move(tile)) for start, tile in self.tiles())

    @property
    def operand(self) -> Matrix | None:
        """The whole tensor as an operand of a matrix multiplication, if it is in memory."""
        return None

    @property
    def packed_bytes(self) -> int | None:
        """The size of the copy that `held` makes, if this is quantised."""
        return None

    def held(self, device: str) -> "TensorSource":
        """A copy in a device's memory, and still quantised if it was."""
        return MemoryTensor(self.read(device=device))

    def transposed(self) -> "TensorSource":
        return Transposed(self)

    def read_ahead(self) -> None:  # noqa: B027
        """A hint that all rows will be asked for soon."""

    def part(self, start: int, stop: int) -> "TensorSource":
        """Some of the rows, still unread."""
        return _Part(self, start, stop)

    def expert(self, index: int) -> "TensorSource":
        """One matrix of a stack of experts, still unread."""
        return _Expert(self, index)

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> "TensorSource":
        """The same bytes as a tensor of another shape or dtype. Those in a file stay unread."""
        return MemoryTensor(self.read()).viewed(shape, dtype)

    def gather(self, indices: Sequence[int]) -> Tensor:
        """A copy of these rows."""
        # Each row is copied at once, because it may be a view of a mapping, which holds a file descriptor.
        return torch.cat([self.rows(0, 0), *(self.rows(index, index + 1).clone() for index in indices)])

    def read(self, dtype: torch.dtype | None = None, device: str | torch.device = "cpu") -> Tensor:
        """A copy of the whole, which needs only a tile of memory beyond its own."""
        shape, dtype = self.shape or (1,), dtype or self.dtype
        on_host = torch.device(device).type == "cpu"
        whole = host_zeros(shape, dtype) if on_host else torch.empty(shape, dtype=dtype, device=device)
        self._fill(whole)
        check_mapped_files()
        return whole.view(self.shape).detach()

    def _fill(self, whole: Tensor) -> None:
        for start, tile in self.tiles():
            whole[start : start + len(tile)].copy_(tile)


class _Part(TensorSource):
    def __init__(self, whole: TensorSource, start: int, stop: int) -> None:
        super().__init__((stop - start, *whole.shape[1:]), whole.dtype)
        self._whole, self._start = whole, start

    @property
    def overhead(self) -> int:
        return self._whole.overhead

    def rows(self, start: int, stop: int) -> Tensor:
        return self._whole.rows(self._start + start, self._start + stop)

    @property
    def has_numbers(self) -> bool:
        return self._whole.has_numbers


class _Expert(TensorSource):
    """For a stack that gives nothing smaller than an expert."""

    def __init__(self, stack: TensorSource, index: int) -> None:
        super().__init__(stack.shape[1:], stack.dtype)
        self._stack, self._index = stack, index

    @property
    def overhead(self) -> int:
        return self._stack.overhead + self.nbytes

    @property
    def has_numbers(self) -> bool:
        return self._stack.has_numbers

    def rows(self, start: int, stop: int) -> Tensor:
        return self._stack.rows(self._index, self._index + 1)[0, start:stop]

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        return MemoryTensor(self.rows(0, self.length)).tiles()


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
        self.tensor = tensor.detach()

    @property
    def has_numbers(self) -> bool:
        return not self.tensor.is_meta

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

    @property
    def has_numbers(self) -> bool:
        return False

    def rows(self, start: int, stop: int) -> Tensor:
        return torch.zeros((stop - start, *self.shape[1:]), dtype=self.dtype)

    def expert(self, index: int) -> TensorSource:
        return Declared(self.shape[1:], self.dtype)

    def viewed(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> TensorSource:
        return Declared(shape, dtype or self.dtype)


class Transposed(TensorSource):
    """A matrix that is stored the other way round."""

    def __init__(self, stored: TensorSource) -> None:
        super().__init__(stored.shape[::-1], stored.dtype)
        self.stored = stored

    @property
    def overhead(self) -> int:
        return self.stored.overhead

    @property
    def has_numbers(self) -> bool:
        return self.stored.has_numbers

    @property
    def packed_bytes(self) -> int | None:
        return self.stored.packed_bytes

    def held(self, device: str) -> TensorSource:
        return Transposed(self.stored.held(device))

    def transposed(self) -> TensorSource:
        return self.stored

    def read_ahead(self) -> None:
        self.stored.read_ahead()

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        # Each tile needs every stored row, so they are quantised once and not once for each.
        return TensorSource.tiles(self.held("cpu") if self.packed_bytes else self)

    def rows(self, start: int, stop: int) -> Tensor:
        return torch.cat([tile[:, start:stop].clone() for _, tile in self.stored.tiles()]).T

    def gather(self, indices: Sequence[int]) -> Tensor:
        return torch.cat([tile[:, list(indices)] for _, tile in self.stored.tiles()]).T

    def _fill(self, whole: Tensor) -> None:
        for start, tile in self.stored.tiles():
            whole[:, start : start + len(tile)].copy_(tile.T)


class Computed(TensorSource):
    """A tensor that can only be made whole, such as one that a checkpoint stores in another arrangement."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, compute: Callable[[], Tensor], overhead: int) -> None:
        super().__init__(shape, dtype)
        self._compute, self._overhead = compute, overhead

    @property
    def overhead(self) -> int:
        return self._overhead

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
