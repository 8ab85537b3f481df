"""Sums a weight's gradient in a store, a tile at a time, and keeps each tile's norm."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise.layouts.offload.workspace import Link
from shardwise.runtime.layers.linear import add_outer_product
from shardwise.weights.sources import TensorSource
from shardwise.weights.stores import Store

_SMALLEST_SHARE = 64  # of a staging buffer, that is worth a tile of its own


class Gradient:
    """Its rows run through all dimensions but the last. A tile that nothing was added to is zero, and is never read."""

    def __init__(self, store: Store, link: Link) -> None:
        self.store, self._link = store, link
        self.columns = store.shape[-1]
        self.tiles = _tiles(store.shape, link.size)
        self._norms: dict[range, Tensor | None] = {}
        """Of the tiles that were added to. That of a tile in the device's own memory is taken only when needed."""
        self.upcoming: list[tuple[TensorSource, Gradient]] = []
        """The weights that backward comes to next, with their gradients."""
        self._first = 0
        """The row at which additions begin."""

    def add_outer_product(self, left: Tensor, right: Tensor, factor: float) -> None:
        if not len(left):
            return
        for weight, gradient in self.upcoming:
            weight.read_ahead()
            if gradient._norms:
                gradient.store.read_ahead()
        for rows, total in self._parts(left.shape[1]):
            add_outer_product(total, left[:, rows], right, factor)

    def add(self, whole: Tensor) -> None:
        whole = whole.reshape(-1, self.columns)
        for rows, total in self._parts(len(whole)):
            total.add_(whole[rows])

    def add_rows(self, ids: Tensor, rows: Tensor) -> None:
        assert not self._first, "an expert is not an embedding"
        for tile in self.tiles:
            inside = ((ids >= tile.start) & (ids < tile.stop)).nonzero()[:, 0]
            if len(inside):
                chosen, at = torch.stack([inside, ids[inside] - tile.start]).to(rows.device)
                with self._adding(tile) as total:
                    total.index_add_(0, at, rows.index_select(0, chosen).float())

    def expert(self, index: int) -> "Gradient":
        """Shares the store, the norms and `upcoming` with this gradient, and adds to one matrix of the stack."""
        part = copy.copy(self)
        part._first = index * self.store.shape[-2]
        return part

    def is_zero(self, tile: range) -> bool:
        return tile not in self._norms

    def norm(self) -> Tensor:
        """On the device that computes, so that asking for it does not wait for that device."""
        norms = [torch.zeros((), device=self._link.device)]
        for tile, norm in self._norms.items():
            if norm is None:
                with self._link.tile(self.store, *self.span(tile), load=True, save=False) as numbers:
                    norm = torch.linalg.vector_norm(numbers)
            norms.append(norm)
        total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
        return total

    def discard(self) -> None:
        self._norms.clear()

    def span(self, tile: range) -> tuple[int, int]:
        """The index of its first number in the flattened store, and how many it has."""
        return tile.start * self.columns, len(tile) * self.columns

    def _parts(self, count: int) -> Iterator[tuple[slice, Tensor]]:
        """Yields `count` rows to add to, a tile at a time. The slices count from the first of them."""
        first = self._first
        for tile in self.tiles:
            start, stop = max(tile.start, first), min(tile.stop, first + count)
            if start < stop:
                with self._adding(tile) as total:
                    yield slice(start - first, stop - first), total[start - tile.start : stop - tile.start]

    @contextmanager
    def _adding(self, tile: range) -> Iterator[Tensor]:
        zero = self.is_zero(tile)
        with self._link.tile(self.store, *self.span(tile), load=not zero, save=True) as numbers:
            yield (numbers.zero_() if zero else numbers).view(len(tile), self.columns)
            self._norms[tile] = None if self._link.is_local(self.store) else torch.linalg.vector_norm(numbers)


def _tiles(shape: Sequence[int], most: int) -> list[range]:
    """Ranges of rows with at most `most` numbers each. One does not span two experts, unless they are very small."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    matrix = shape[-2] if shape[-2] * columns * _SMALLEST_SHARE >= most else rows
    step = math.ceil(matrix / math.ceil(matrix / (most // columns)))
    return [
        range(start, min(start + step, first + matrix))
        for first in range(0, rows, matrix)
        for start in range(first, first + matrix, step)
    ]
