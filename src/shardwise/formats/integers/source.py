"""A source for the grouped integers of GPTQ, AWQ and compressed-tensors, each of which orders the bits its own way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardwise.formats.gguf.source import PermutedColumns
from shardwise.formats.method import Settings, whole_number
from shardwise.formats.stored_parts import checked
from shardwise.kernels.encoding import unpacked
from shardwise.kernels.library import launch, variant
from shardwise.kernels.replay.cpu_graph import untraced
from shardwise.weights import sources
from shardwise.weights.packed import PackedSource, Part
from shardwise.weights.sources import Declared, Move, TensorSource

_LAYOUTS = ("gptq", "gptq_v2", "awq")  # these two are as in by_inputs.c
_TABLE_ROW = 256


def as_bytes(words: Tensor) -> Tensor:
    return words.reshape(-1).view(torch.uint8).view(len(words), words.shape[1] * words.itemsize)


def codes_in(words: Tensor, bits: int) -> Tensor:
    """A byte for each code in these rows of int32s."""
    return unpacked(as_bytes(words), bits)


@dataclass(frozen=True)
class Grouping:
    """A matrix of [rows, columns], whose rows have a scale for each `group` columns."""

    rows: int
    columns: int
    bits: int
    group: int

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group)

    def words(self, count: int) -> int:
        """The int32s that hold this many codes."""
        return -(-count * self.bits // 32)

    def zeros_in(self, words: TensorSource, decode: Callable[[Tensor, int], Tensor] = codes_in) -> TensorSource:
        """Unpacks zero points from [words, groups], in which each column is a stream of bits."""
        checked(words, "zero points", [torch.int32], (self.words(self.rows), self.groups))
        bits = self.bits
        return Repacked(words, (self.rows, self.groups), lambda run: decode(run.T, bits).T, takes=bits, gives=32)

    def groups_in(self, indices: TensorSource) -> TensorSource | None:
        """Each column's group, as quantising in the order of the activations leaves it. None if the groups are runs."""
        found = checked(indices, "group indices", (torch.int32, torch.int64), (self.columns,)).rows(0, indices.length)
        if torch.equal(found, torch.arange(self.columns, dtype=found.dtype) // self.group):
            return None
        if found.min() < 0 or found.max() >= self.groups:
            raise ValueError(f"its group indices are not all among its {self.groups} groups")
        return indices

    def declared(self, name: str, *, zeros: bool, reordered: bool) -> TensorSource:
        """Returns a matrix that is grouped so, without its numbers."""
        return IntegerSource(
            name,
            self,
            Declared((self.rows, 4 * self.words(self.columns)), torch.uint8),
            scales=Declared((self.rows, self.groups), torch.float32),
            zeros=Declared((self.rows, self.groups), torch.uint8) if zeros else None,
            groups=Declared((self.columns,), torch.int32) if reordered and self.groups > 1 else None,
        )


def group_size(settings: Settings) -> int | None:
    """GPTQ's and AWQ's setting. None stands for whole rows."""
    size = settings.get("group_size", 128)
    return None if size == -1 else whole_number(size, "group_size")


@dataclass(frozen=True)
class ByInput:
    """Multiplies by a 4-bit GPTQ or AWQ matrix as its file holds it, which is [in, out]."""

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


class IntegerSource(PackedSource):
    """Each row of its codes is a stream of bits, and its zeros are uint8. Scales and zeros of one row serve all."""

    def __init__(
        self,
        name: str,
        grouping: Grouping,
        codes: TensorSource,
        stored: ByInput | None = None,
        **others: TensorSource | None,
    ) -> None:
        parts = {"codes": Part(codes)}
        for part, source in others.items():
            if source is not None:
                by_row = len(source.shape) == 2 and source.length == grouping.rows
                parts[part] = Part(source, 1 if by_row else None, widened=source.dtype.is_floating_point)
        format = "uint8" if grouping.bits == 8 else f"int{grouping.bits}"
        block = 1 if parts["scales"].covers else None, grouping.group
        super().__init__(name, format, (grouping.rows, grouping.columns), parts, block)
        self._stored = stored

    @property
    def tile_numbers(self) -> int:
        return sources.TILE_BYTES // 8  # most variants are dequantised by torch

    def matmul(self, x: Tensor, bias: Tensor | None, inputs_first: bool, move: Move) -> Tensor:
        stored = self._stored if isinstance(self.parts["codes"].source, Repacked) else None  # a copy is rearranged
        if stored and not inputs_first and self.is_operand and x.is_cpu and x.numel() and variant():
            return untraced(stored.product, self.block[1], x, bias)
        return super().matmul(x, bias, inputs_first, move)

    def held(self, device: str) -> TensorSource:
        """Sorts the columns of a 4-bit matrix in activation order, so that its groups are runs and kernels read it."""
        columns, parts = self.shape[1], dict(self.parts)
        if "groups" in parts and self.format == "int4" and columns % 2 == 0:
            groups, order = parts.pop("groups").source.read(torch.int64).sort(stable=True)
            if torch.equal(groups, torch.arange(columns) // self.block[1]):
                codes = Repacked(parts["codes"].source, (self.length, columns // 2), partial(_in_order, order))
                return PermutedColumns(self.with_parts(parts | {"codes": Part(codes)}), order.argsort()).held(device)
        return super().held(device)


def _in_order(order: Tensor, stream: Tensor) -> Tensor:
    codes = stream.gather(1, (order // 2).expand(len(stream), -1)).bitwise_right_shift_((order % 2 * 4).byte())
    return torch.bitwise_or(codes[:, 0::2] & 15, codes[:, 1::2] << 4)


class Repacked(TensorSource):
    """Bytes that are rearranged as they are read. Each `takes` rows of the stored tensor make `gives` rows."""

    def __init__(
        self,
        stored: TensorSource,
        shape: tuple[int, int],
        change: Callable[[Tensor], Tensor],
        takes: int = 1,
        gives: int = 1,
    ) -> None:
        super().__init__(shape, torch.uint8, stored)
        self.stored, self._change, self._takes, self._gives = stored, change, takes, gives

    def rows(self, start: int, stop: int) -> Tensor:
        first, end = start // self._gives, -(-stop // self._gives)
        stored = self.stored.rows(first * self._takes, min(end * self._takes, self.stored.length))
        return self._change(stored)[start - first * self._gives : stop - first * self._gives].contiguous()
