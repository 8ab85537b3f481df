"""Matrices of unsigned integers of 1 to 8 bits, with a scale and a zero point for each group of a row."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.matrix import RUN, PackedMatrix, Packing, has_dense_rows


@dataclass(frozen=True)
class Integers(PackedMatrix):
    """Each value is `(code - zeros[row, column // group]) * scales[row, column // group]`.

    The codes are uint8, and each row is a stream of bits, the lowest first. The scales are float32 and the zeros uint8.
    Without zeros, the middle code stands for 0.
    """

    scales: Tensor
    zeros: Tensor | None
    bits: int
    columns: int
    group: int
    groups: Tensor | None = None
    """Each column's group, where groups are not runs of columns."""

    def __post_init__(self) -> None:
        grid, zeros = (len(self.codes), -(-self.columns // self.group)), self.zeros
        if (
            self.codes.dtype != torch.uint8
            or self.codes.shape[1] * 8 < self.columns * self.bits
            or (self.scales.dtype, self.scales.shape) != (torch.float32, grid)
            or (zeros is not None and (zeros.dtype, zeros.shape) != (torch.uint8, grid))
        ):
            raise ValueError(f"these parts are not a {self.bits}-bit matrix of {grid} groups")

    @property
    def stored_shape(self) -> tuple[int, int]:
        return len(self.codes), self.columns

    @property
    def packing(self) -> Packing | None:
        whole_runs = self.group >= self.columns or (self.group.bit_count() == 1 and self.group >= RUN)
        # The kernels find a zero point at its scale's index.
        dense = all(each.is_contiguous() for each in (self.scales, self.zeros) if each is not None)
        if not (self.groups is None and whole_runs and dense and has_dense_rows(self.codes)):
            return None
        name = "uint8" if self.bits == 8 else f"int{self.bits}"
        return Packing(name, self.codes.stride(0), self.scales, self.zeros, (self.group - 1).bit_length())

    def torch_widened(self) -> Tensor:
        numbers = unpacked(self.codes, self.bits)[:, : self.columns].float()
        if self.zeros is None:
            numbers -= 1 << self.bits - 1
        else:
            for values, zeros in self._by_group(numbers, self.zeros):
                values.sub_(zeros)
        for values, scales in self._by_group(numbers, self.scales):
            values.mul_(scales)
        return numbers

    def _by_group(self, numbers: Tensor, factors: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views that cover the numbers, each with the factors that broadcast to it."""
        if self.groups is not None:
            return [(numbers, factors.index_select(1, self.groups))]
        whole = self.columns // self.group
        grouped = numbers[:, : whole * self.group].unflatten(1, (whole, self.group))
        return [(grouped, factors[:, :whole, None]), (numbers[:, whole * self.group :], factors[:, -1:])]


def unpacked(stream: Tensor, bits: int) -> Tensor:
    """A byte for each code in these rows of bytes. The rows may gain some codes of padding."""
    if bits == 8:
        return stream
    if 8 % bits == 0:
        return torch.stack([stream >> shift for shift in range(0, 8, bits)], 2).flatten(1).bitwise_and_(2**bits - 1)
    eights = functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))  # the bytes of 8 codes
    codes = []
    for at, shift in (divmod(index * bits, 8) for index in range(8)):
        low = eights[..., at] >> shift
        codes.append(low | eights[..., at + 1] << 8 - shift if shift + bits > 8 else low)
    return torch.stack(codes, 2).flatten(1).bitwise_and_(2**bits - 1)
