"""Sources that are worked out from others a tile at a time, so that no whole copy is ever made."""

import torch
from torch import Tensor

from shardwise.checkpoint.sources import TILE_BYTES, TensorSource

_SAMPLED_ROWS = 64


class WithRows(TensorSource):
    """A tensor with some consecutive rows replaced, which may make it longer."""

    def __init__(self, base: TensorSource, first: int, values: Tensor, dtype: torch.dtype) -> None:
        super().__init__((max(base.length, first + len(values)), *base.shape[1:]), dtype)
        assert first <= base.length
        self._base, self._first, self._values = base, first, values.to("cpu", dtype)

    @property
    def overhead(self) -> int:
        return self._base.overhead + min(TILE_BYTES, self.nbytes)

    def rows(self, start: int, stop: int) -> Tensor:
        first, end = self._first, self._first + len(self._values)
        if stop <= first or (start >= end and stop <= self._base.length):
            return self._base.rows(start, stop).to(self.dtype)
        parts = [self._base.rows(start, first)] if start < first else []
        parts.append(self._values[max(start - first, 0) : stop - first])
        parts += [self._base.rows(end, stop)] if stop > end else []
        return torch.cat([part.to("cpu", self.dtype) for part in parts])


class PlusProduct(TensorSource):
    """`base + left @ right`, in float32: a weight with a low-rank update merged in."""

    def __init__(self, base: TensorSource, left: Tensor, right: Tensor) -> None:
        super().__init__(base.shape, torch.float32)
        self._base, self._left, self._right = base, left, right

    @property
    def overhead(self) -> int:
        return self._base.overhead + 2 * min(TILE_BYTES, self.nbytes)

    def rows(self, start: int, stop: int) -> Tensor:
        merged = self._base.rows(start, stop).to("cpu", torch.float32, copy=True)
        return merged.addmm_(self._left[start:stop], self._right)

    def rounding(self, dtype: torch.dtype) -> tuple[float, float]:
        """Over the first rows: the squared error that storing them in `dtype` makes, and the squared update."""
        exact = self.rows(0, min(self.length, _SAMPLED_ROWS))
        update = self._left[: len(exact)] @ self._right
        return float((exact.to(dtype).float() - exact).square().sum()), float(update.square().sum())
