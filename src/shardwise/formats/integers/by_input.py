"""Multiplies by a 4-bit GPTQ or AWQ matrix as its file holds it, which is [in, out]."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.kernels.library import launch
from shardwise.weights.sources import TensorSource

_LAYOUTS = ("gptq", "gptq_v2", "awq")  # these two are as in by_inputs.c
_TABLE_ROW = 256


@dataclass(frozen=True)
class ByInput:
    layout: str
    codes: TensorSource
    zeros: TensorSource
    scales: TensorSource
    groups: TensorSource | None = None

    def product(self, group: int, x: Tensor, bias: Tensor | None) -> Tensor:
        wide, inputs, threads = x.float().contiguous(), x.shape[-1], torch.get_num_threads()
        zeros, scales = (each.rows(0, each.length).contiguous() for each in (self.zeros, self.scales))
        groups = self.groups.read(torch.int32) if self.groups else torch.arange(inputs, dtype=torch.int32) // group
        y, tables = wide.new_zeros((*x.shape[:-1], scales.shape[1])), wide.new_empty(threads, len(scales), _TABLE_ROW)
        tensors = zeros, scales.float(), groups, tables, y
        sizes = x.numel() // inputs, inputs, len(scales), y.shape[-1]
        step, depth = 1 if self.layout == "awq" else 8, inputs if self.groups else group
        for start, tile in self.codes.tiles():
            span = step * start, min(step * (start + len(tile)), inputs), depth
            launch("by_inputs", wide, tile.contiguous(), *tensors, *sizes, *span, _LAYOUTS.index(self.layout), threads)
        return (y if bias is None else y.add_(bias)).to(x.dtype)
