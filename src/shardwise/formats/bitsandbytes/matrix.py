"""bitsandbytes' 4-bit matrices: NF4 and FP4."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.kernels.matrix import RUN, PackedMatrix, Packing


@dataclass(frozen=True)
class FourBits(PackedMatrix):
    """Each value is `table[code] * scales[its block]`, and blocks run on from row to row.

    The codes are flat, two in each byte, the first in its high half.
    """

    table: Tensor
    scales: Tensor
    block: int
    size: tuple[int, int]

    def __post_init__(self) -> None:
        count = self.size[0] * self.size[1]
        sizes = [(len(each), each.dtype, each.is_contiguous()) for each in (self.codes, self.table, self.scales)]
        wanted = [(-(-count // 2), torch.uint8), (16, torch.float32), (-(-count // self.block), torch.float32)]
        if sizes != [(*each, True) for each in wanted] or self.block.bit_count() != 1 or self.block < RUN:
            raise ValueError(f"{sizes} is not a 4-bit matrix of {self.size} in blocks of {self.block}")

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.size

    @property
    def packing(self) -> Packing:
        return Packing("four_bits", self.size[1] // 2, self.scales, self.table, self.block.bit_length() - 1)

    def torch_widened(self) -> Tensor:
        count = self.size[0] * self.size[1]
        pairs = torch.stack([self.table[:, None].expand(16, 16), self.table.expand(16, 16)], 2).view(256, 2)
        numbers = pairs.index_select(0, self.codes.int()).view(-1)[:count]
        whole = count // self.block
        numbers[: whole * self.block].view(whole, self.block).mul_(self.scales[:whole, None])
        numbers[whole * self.block :].mul_(self.scales[-1:])
        return numbers.view(self.size)
