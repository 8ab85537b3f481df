"""Turns a recorded decoding step into C calls, as far as it can.

Between two matrix products, which have just emptied the caches, one of torch's operations on a few hundred numbers
takes longer than its arithmetic by a factor of tens. A step has hundreds of them, in rotary positions and residuals.
"""

import ctypes
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from shardwise.kernels.library import KernelCall, in_turn, takes
from shardwise.kernels.replay import cpu_graph
from shardwise.kernels.replay.cpu_graph import Replay, Step, Work, aten

_COPY, _NEGATE, _ADD, _SUBTRACT, _MULTIPLY = range(5)  # as in elementwise.c
_CODES = {
    aten.clone.default: _COPY,
    aten.neg.default: _NEGATE,
    aten.add.Tensor: _ADD,
    aten.add_.Tensor: _ADD,
    aten.sub.Tensor: _SUBTRACT,
    aten.mul.Tensor: _MULTIPLY,
    aten.mul_.Tensor: _MULTIPLY,
}
_MOST_NUMBERS = 1 << 15  # from here on torch uses its threads


def record(work: Work, fixed: Tensor) -> tuple[Tensor, Replay | None]:
    """As `cpu_graph.record`, with a faster replay that gives the same bits."""
    return cpu_graph.record(work, fixed, _lowered)


def _lowered(steps: Sequence[Step]) -> Iterator[Replay]:
    parts: list[Any] = []
    for step in steps:
        parts.extend((step.call and _as_kernels(*step.call)) or (step.run,))
    for are_kernels, run in groupby(parts, lambda step: isinstance(step, KernelCall)):
        calls = list(run)
        yield from [in_turn(calls)] if are_kernels else calls


def _as_kernels(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], y: Tensor) -> list[KernelCall] | None:
    if operation is aten.cat.default:
        return _joined(y, *args, **kwargs)
    if operation not in _CODES or kwargs.get("alpha", 1) != 1:
        return None
    inputs = [torch.tensor(each, dtype=torch.float32) if type(each) in (int, float) else each for each in args]
    return [_elementwise(_CODES[operation], y, inputs[0], inputs[-1])] if _are_small(y, *inputs) else None


def _joined(y: Tensor, parts: Sequence[Tensor], dim: int = 0) -> list[KernelCall] | None:
    parts = [part for part in parts if part.numel()]
    if not _are_small(y, *parts):
        return None
    places = y.split_with_sizes([part.shape[dim] for part in parts], dim)
    return [_elementwise(_COPY, place, part, part) for place, part in zip(places, parts, strict=True)]


def _are_small(*values: object) -> bool:
    return all(cpu_graph.is_plain(each) and takes(each) and 0 < each.numel() <= _MOST_NUMBERS for each in values)


def _elementwise(code: int, y: Tensor, a: Tensor, b: Tensor) -> KernelCall:
    dimensions = _dimensions(*((each.shape, each.stride()) for each in (y, a, b)))
    return KernelCall("elementwise", y, a, b, dimensions, len(dimensions) // 4, code)


@lru_cache(256)  # every block of a model has the same
def _dimensions(*layouts: tuple[Sequence[int], Sequence[int]]) -> "ctypes.Array[ctypes.c_int64]":
    """For each dimension of the first tensor that is longer than 1: its size, and all the tensors' strides along it."""
    table = []
    for at in range(-len(layouts[0][0]), 0):
        if (size := layouts[0][0][at]) > 1:
            table += [size, *(strides[at] if -at <= len(shape) and shape[at] > 1 else 0 for shape, strides in layouts)]
    table = table or [1, 0, 0, 0]
    return (ctypes.c_int64 * len(table))(*table)
