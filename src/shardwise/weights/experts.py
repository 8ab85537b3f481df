"""Stacked experts as a source whose rows are experts. Each expert is an ordinary matrix source, packed or not."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate

import torch
from torch import Tensor

from shardwise.kernels.gpu.products import DeviceMatrix, stacked
from shardwise.kernels.matrix import Matrix
from shardwise.kernels.mixture import StoredExpert, stored_expert
from shardwise.machine.capabilities import sent
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import FileTensor, MemoryTensor, Move, TensorSource, Transposed

SLAB_BYTES = 32 << 20
"""Experts of up to half this size share an accelerator's allocations."""


class Composite(TensorSource):
    """A tensor that is joined from other sources, which keep their own formats."""

    def __init__(self, shape: Sequence[int], members: Sequence[TensorSource]) -> None:
        super().__init__(shape, reduce(torch.promote_types, {member.dtype for member in members}), *members)
        self.members = tuple(members)
        if any(member.packed_bytes for member in members):
            self.packed_bytes = sum(member.packed_bytes or member.nbytes for member in members)


class Stacked(Composite):
    """A stack of [experts, rows, columns] that is made of one matrix for each expert."""

    def __init__(self, experts: Sequence[TensorSource]) -> None:
        if len({expert.shape for expert in experts}) != 1:
            raise ValueError("its experts differ in shape")
        super().__init__((len(experts), *experts[0].shape), experts)

    def expert(self, index: int) -> TensorSource:
        return self.members[index]

    def rows(self, start: int, stop: int) -> Tensor:
        return self.gather(range(start, stop))

    def gather(self, indices: Sequence[int]) -> Tensor:
        rows = torch.empty((len(indices), *self.shape[1:]), dtype=self.dtype)
        for row, index in zip(rows, indices, strict=True):
            self.members[index]._fill(row)
        return rows

    def held(self, device: str) -> TensorSource:
        if not self.packed_bytes:
            return super().held(device)
        slots = slots_on(device, self.length, self.packed_bytes // self.length)
        return Stacked([in_slot(slot, each.held(device)) for slot, each in zip(slots, self.members, strict=True)])

    def transposed(self) -> TensorSource:
        """Each expert is transposed, and the experts stay first."""
        return each_expert(self, lambda expert: expert.transposed())

    def _fill(self, whole: Tensor) -> None:
        for index, expert in enumerate(self.members):
            expert._fill(whole[index])


class Concatenated(Composite):
    """The rows of several matrices, one matrix after another, such as an expert's gate and up projections."""

    def __init__(self, matrices: Sequence[TensorSource]) -> None:
        if len({matrix.shape[1:] for matrix in matrices}) != 1:
            raise ValueError("its parts differ in width")
        *starts, length = accumulate((matrix.length for matrix in matrices), initial=0)
        super().__init__((length, *matrices[0].shape[1:]), matrices)
        self.placed = tuple(zip(starts, matrices, strict=True))
        """Each matrix, after the index of its first row."""

    def rows(self, start: int, stop: int) -> Tensor:
        rows = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype)
        for first, matrix in self.placed:
            low, high = max(start, first), min(stop, first + matrix.length)
            if low < high:
                rows[low - start : high - start] = matrix.rows(low - first, high - first)
        return rows

    def operands(self, move: Move) -> Iterator[tuple[int, Matrix]]:
        return ((first + start, tile) for first, matrix in self.placed for start, tile in matrix.operands(move))

    def matmul(self, x: Tensor, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
        if inputs_first:
            parts = [each.matmul(x[..., at : at + each.length], None, True, move) for at, each in self.placed]
            y = sum(parts[1:], parts[0])
        else:
            y = torch.cat([each.matmul(x, None, False, move) for each in self.members], -1)
        return y if bias is None else y.add_(bias)

    def held(self, device: str) -> TensorSource:
        return Concatenated([each.held(device) for each in self.members]) if self.packed_bytes else super().held(device)

    def _fill(self, whole: Tensor) -> None:
        for first, matrix in self.placed:
            matrix._fill(whole[first : first + matrix.length])


class Permuted(TensorSource):
    """Row `i` is row `order[i]` of `base`. A copy in memory has the new order, and so costs no time."""

    def __init__(self, base: TensorSource, order: Tensor) -> None:
        super().__init__(base.shape, base.dtype, base)
        self.base, self.order = base, order
        self.overhead += self.tile_bytes

    def rows(self, start: int, stop: int) -> Tensor:
        wanted = self.order[start:stop]
        if isinstance(self.base, FileTensor) and start < stop:  # of a mapping, only the wanted pages are touched
            first, last = map(int, wanted.aminmax())
            return self.base.rows(first, last + 1).index_select(0, wanted - first)
        rows = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype)
        for first, tile in self.base.tiles():
            inside = (wanted >= first) & (wanted < first + len(tile))
            rows[inside] = tile.cpu()[wanted[inside] - first].to(self.dtype)
        return rows

    def gather(self, indices: Sequence[int]) -> Tensor:
        return self.base.gather(self.order[list(indices)].tolist())


class Reordered(Permuted):
    """A permuted matrix that keeps its stored order, and so can stay packed. A product reorders its result."""

    def __init__(self, base: TensorSource, order: Tensor, device: str = "cpu") -> None:
        super().__init__(base, order)
        self.overhead, self._held_order = base.overhead, sent(order, torch.device(device))
        self.packed_bytes = base.packed_bytes

    def held(self, device: str) -> TensorSource:
        return Reordered(self.base.held(device), self.order, device) if self.packed_bytes else super().held(device)

    def matmul(self, x: Tensor, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
        order = self._held_order.to(x.device)
        if inputs_first:
            return self.base.matmul(x.index_select(-1, order.argsort()), bias, True, move)
        y = self.base.matmul(x, None, False, move).index_select(-1, order)
        return y if bias is None else y.add_(bias)


def experts_of(stacked: TensorSource) -> list[TensorSource]:
    """The matrices of any source that has three dimensions."""
    return [stacked.expert(index) for index in range(stacked.length)]


def each_expert(stacked: TensorSource, change: Callable[[TensorSource], TensorSource]) -> Stacked:
    return Stacked([change(expert) for expert in experts_of(stacked)])


def slots_on(device: str | torch.device, count: int, size: int) -> Tensor:
    """Makes one allocation for several experts. Apart, they would leave up to a third of a GPU's segments unused."""
    size = 0 if str(device) == "cpu" or size > SLAB_BYTES // 2 else size + -size % 16 + 64  # This allows for alignment.
    return torch.empty(count, size, dtype=torch.uint8, device=device)


def in_slot(slot: Tensor, copy: TensorSource) -> TensorSource:
    """Moves those of a new copy's tensors that fit into the slot, and returns the copy."""
    for each in copy.walk():
        if isinstance(each, MemoryTensor) and 0 < each.nbytes <= len(slot):
            each.tensor = slot[: each.nbytes].view(each.dtype).view(each.shape).copy_(each.tensor)
            slot = slot[each.nbytes + -each.nbytes % 16 :]
    return copy


def concatenated_experts(stacks: Sequence[TensorSource]) -> Stacked:
    """Joins stacks along their second dimension: each expert has its rows of the first stack, then of the next."""
    return Stacked([Concatenated(matrices) for matrices in zip(*map(experts_of, stacks), strict=True)])


def interleaved_experts(stacked: TensorSource, *, inverse: bool = False) -> Stacked:
    """Each expert's rows are taken from its two halves in turn. The `inverse` puts the even rows before the odd."""
    order = torch.arange(stacked.shape[1]).view((-1, 2) if inverse else (2, -1)).T.flatten()
    return each_expert(stacked, lambda expert: Reordered(expert, order))


def for_kernel(expert: Sequence[TensorSource], inputs_first: bool) -> StoredExpert | None:
    """Describes an expert's two matrices to the mixture's kernel. None unless it can read them where they are."""
    first, down = (each.transposed() if inputs_first else each for each in (expert[0], expert[-1]))
    pieces, order = _pieces(first)
    return stored_expert([down.operand, *pieces], order)


def for_device(stack: TensorSource, inputs_first: bool) -> DeviceMatrix | None:
    """Describes a stack to a GPU's kernels. None unless they can read it where it is."""
    experts = experts_of(stack)
    flipped = type(experts[0]) is Transposed
    pieces, orders = zip(*(_pieces(each.transposed() if flipped else each) for each in experts), strict=True)
    matrix = stacked(pieces, orders[0])
    return matrix and replace(matrix, transposed=flipped != inputs_first)


def _pieces(matrix: TensorSource) -> tuple[list[Matrix | None], Tensor | None]:
    """Gives the operands whose rows make up a matrix, and their order. One that is made for each use counts as None."""
    matrix, order = (matrix.base, matrix.order) if isinstance(matrix, Reordered) else (matrix, None)
    pieces = matrix.members if isinstance(matrix, Concatenated) else (matrix,)
    return [operand if (operand := each.operand) is each.operand else None for each in pieces], order


def bytes_to_read(source: TensorSource) -> int:
    """The memory that whole pages of this source take, or 0 if it is more than an arrangement of files' bytes."""
    if isinstance(source, FileTensor):
        return source.nbytes + 3 * mmap.PAGESIZE
    if isinstance(source, PackedSource) and source.inner == tuple(part.source for part in source.parts.values()):
        widened = sum(part.nbytes for part in source.parts.values() if part.widened)
    elif type(source) in (Concatenated, Reordered, Transposed):
        widened = 0
    else:
        return 0
    sizes = [bytes_to_read(each) for each in source.inner]
    return sum(sizes) + widened if all(sizes) else 0


def relocated(source: TensorSource, place: Callable[[FileTensor], Tensor]) -> TensorSource:
    """The same source, with each of its files' tensors where `place` puts it. `bytes_to_read` must accept it."""
    if isinstance(source, FileTensor):
        return MemoryTensor(place(source))
    inner = [relocated(each, place) for each in source.inner]
    if isinstance(source, PackedSource):
        parts = zip(source.parts.items(), inner, strict=True)
        return source.with_parts({name: replace(part, source=each) for (name, part), each in parts})
    if isinstance(source, Reordered):
        return Reordered(inner[0], source.order)
    return Transposed(inner[0]) if isinstance(source, Transposed) else Concatenated(inner)
