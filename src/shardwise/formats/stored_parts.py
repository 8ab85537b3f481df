"""Checks and shapes the stored parts of a quantised matrix, such as its codes and scales. A bad one is a ValueError."""

import math
from collections.abc import Callable, Collection, Sequence

import torch

from shardwise.weights.experts import Stacked
from shardwise.weights.sources import TensorSource

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = torch.float8_e4m3fn
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
"""Scales that are powers of two."""


def checked(source: TensorSource, what: str, dtypes: Collection[torch.dtype], shape: Sequence[int]) -> TensorSource:
    if source.dtype not in dtypes:
        raise ValueError(f"its {what} are {str(source.dtype).removeprefix('torch.')}")
    if source.shape != tuple(shape):
        raise ValueError(f"its {what} have the shape {list(source.shape)}, where {list(shape)} is needed")
    return source


def matrix_shape(codes: TensorSource) -> tuple[int, int]:
    if len(codes.shape) != 2 or not all(codes.shape):
        raise ValueError(f"its codes have the shape {list(codes.shape)}, which is not a matrix's")
    return codes.shape[0], codes.shape[1]


def one_or_stacked(
    read: Callable[..., TensorSource], codes: TensorSource, *others: TensorSource | None
) -> TensorSource:
    """Reads a matrix from its parts, or a stack of experts from the stacks of theirs."""
    if len(codes.shape) != 3:
        return read(codes, *others)
    if any(part.shape[:1] != codes.shape[:1] for part in filter(None, others)):
        raise ValueError(f"its scales are not those of {codes.length} experts")
    return Stacked([read(*(part and part.expert(at) for part in (codes, *others))) for at in range(codes.length)])


def as_grid(scales: TensorSource, shape: tuple[int, int]) -> TensorSource:
    """One scale, or one for each row, may be stored with fewer dimensions."""
    is_flat = len(scales.shape) < 2 and shape[1] == 1 and math.prod(scales.shape) == shape[0]
    return scales.viewed(shape) if is_flat else scales
