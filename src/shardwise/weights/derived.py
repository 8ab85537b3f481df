"""Sources that are worked out from others a tile at a time, so that no whole copy is ever made."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError
from shardwise.kernels.linear import linear
from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.weights.sources import Move, TensorSource


class WithRows(TensorSource):
    """A tensor with the rows at some rising `ids` replaced. Those that follow its last row make it longer."""

    def __init__(self, base: TensorSource, ids: Sequence[int], values: Tensor, dtype: torch.dtype) -> None:
        super().__init__((max(base.length, ids[-1] + 1), *base.shape[1:]), dtype, base)
        assert self.length - base.length == len(ids) - bisect_left(ids, base.length)
        self._base, self._ids, self._values = base, ids, values.to("cpu", dtype)
        self.overhead += self.tile_bytes

    def rows(self, start: int, stop: int) -> Tensor:
        first, end = bisect_left(self._ids, start), bisect_left(self._ids, stop)
        if first == end:
            return self._base.rows(start, stop).to(self.dtype)
        rows = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype)
        if start < (stored := min(stop, self._base.length)):
            rows[: stored - start] = self._base.rows(start, stored)
        rows[[index - start for index in self._ids[first:end]]] = self._values[first:end]
        return rows

    def gather(self, indices: Sequence[int]) -> Tensor:
        places = {index: place for place, index in enumerate(self._ids)}
        new = [at for at, index in enumerate(indices) if index in places]
        rows = self._base.gather([0 if index in places else index for index in indices]).to("cpu", self.dtype)
        rows[new] = self._values[[places[indices[at]] for at in new]]
        return rows


def lora_update(x: Tensor, down: Callable[..., Tensor], up: Callable[..., Tensor], scale: float = 1.0) -> Tensor:
    """What LoRA adds to a layer's output. The scale is applied at the low rank, where there are few numbers."""
    return up(down(x) if scale == 1 else down(x) * scale)


class PlusProduct(TensorSource):
    """`base + left @ right`, in float32: a weight with a low-rank update merged in."""

    def __init__(self, base: TensorSource, left: Tensor, right: Tensor) -> None:
        super().__init__(base.shape, torch.float32, base)
        self.base, self.left, self.right = base, left, right
        self.overhead += 2 * self.tile_bytes
        self.packed_bytes = base.packed_bytes and base.packed_bytes + left.nbytes + right.nbytes

    def rows(self, start: int, stop: int) -> Tensor:
        return self._merged(start, self.base.rows(start, stop))

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        return ((start, self._merged(start, tile)) for start, tile in self.base.tiles())

    def _merged(self, start: int, rows: Tensor) -> Tensor:
        merged = rows.to(self.left.device, torch.float32, copy=True)
        return merged.addmm_(self.left[start : start + len(rows)], self.right)

    def held(self, device: str) -> TensorSource:
        return PlusProduct(self.base.held(device), self.left.to(device), self.right.to(device))

    def transposed(self) -> "PlusProduct":
        return PlusProduct(self.base.transposed(), self.right.T, self.left.T)

    def matmul(self, x: Tensor, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
        # Merging would cost more than the product itself.
        return self.base.matmul(x, bias, inputs_first, move).add_(untraced(self._update, x, inputs_first))

    def _update(self, x: Tensor, inputs_first: bool) -> Tensor:
        down, up = (self.left.T, self.right.T) if inputs_first else (self.right, self.left)
        return lora_update(x, partial(linear, weight=down.to(x.device)), partial(linear, weight=up.to(x.device)))


class Converted(TensorSource):
    """A floating-point tensor in another dtype. Any other tensor keeps its own."""

    def __init__(self, base: TensorSource, dtype: torch.dtype, name: str) -> None:
        super().__init__(base.shape, dtype if base.dtype.is_floating_point else base.dtype, base)
        self._base, self._name = base, name

    def rows(self, start: int, stop: int) -> Tensor:
        return self._converted(self._base.rows(start, stop))

    def tiles(self) -> Iterator[tuple[int, Tensor]]:
        return ((start, self._converted(tile)) for start, tile in self._base.tiles())

    def _converted(self, tile: Tensor) -> Tensor:
        converted = tile.to("cpu", self.dtype)
        if converted.dtype == torch.float16 != tile.dtype and converted.isinf().any():
            raise ShardwiseError(f"{self._name} is too large for float16. Use --save-dtype bfloat16.")
        return converted
