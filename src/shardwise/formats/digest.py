"""Hashes a tensor from its stored bytes, so that the hash does not depend on any machine's arithmetic."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shardwise.formats.bitsandbytes.source import Quantising
from shardwise.formats.integers.source import Repacked
from shardwise.weights.derived import PlusProduct
from shardwise.weights.experts import Concatenated, Reordered, experts_of
from shardwise.weights.packed import PackedSource
from shardwise.weights.sources import TensorSource, Transposed

_LONGEST_VECTOR = 1 << 16  # a longer one holds a packed matrix, and is sampled in runs
_RUN = 256


def digest_of(source: TensorSource, rows: int | None) -> bytes:
    """Reads this many evenly spaced rows of each matrix in the tensor, or all. An adapter's update is read whole."""
    digest = hashlib.sha256(repr(source.shape).encode())
    if source.has_numbers:
        for piece in _pieces(source, rows):
            digest.update(piece.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _pieces(source: TensorSource, rows: int | None) -> Iterator[Tensor]:
    if not source.nbytes:
        return
    if isinstance(source, PlusProduct):
        yield from (source.left, source.right)
        yield from _pieces(source.base, rows)
    elif isinstance(source, Quantising):
        scheme = source.scheme
        yield torch.tensor([*scheme.kind.encode(), scheme.block, scheme.nested_block])
        yield from _pieces(source.wide, rows)
    elif isinstance(source, PackedSource):
        for name in sorted(source.parts):
            yield from _pieces(source.parts[name].source, rows)
    elif len(source.shape) == 3 and min(source.shape) > 1:
        for expert in experts_of(source):
            yield from _pieces(expert, rows)
    elif isinstance(source, Transposed | Reordered | Repacked):  # one of their rows needs all stored ones
        yield from _pieces(source.inner[0], rows)
    elif rows and len(source.shape) == 1 and source.length > _LONGEST_VECTOR:
        run = math.gcd(source.length, _RUN)
        yield from _pieces(source.viewed((source.length // run, run)), rows)
    elif rows and len(source.shape) == 2 and source.length > rows:
        yield from _rows(source, [(source.length - 1) * at // (rows - 1) for at in range(rows)])
    elif isinstance(source, Concatenated):
        for member in source.members:
            yield from _pieces(member, rows)
    else:
        yield from (tile for _, tile in source.tiles())


def _rows(matrix: TensorSource, indices: Sequence[int]) -> Iterator[Tensor]:
    """Matrices that are stored apart give the bytes that they would give if joined, as they are in a built model."""
    if not isinstance(matrix, Concatenated):
        yield matrix.gather(indices)
        return
    for first, member in matrix.placed:
        if member.packed_bytes or member.overhead:
            yield from _pieces(member, len(indices))
        elif inside := [index - first for index in indices if 0 <= index - first < member.length]:
            yield member.gather(inside)
