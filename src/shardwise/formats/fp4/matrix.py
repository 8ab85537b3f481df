"""MXFP4 and NVFP4 as safetensors files hold them, with the blocks and the scales apart."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from shardwise.kernels.matrix import PackedMatrix, Packing, has_dense_rows

_BLOCK = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Mxfp4(PackedMatrix):
    """Each value is an E2M1 code times `2 ** (scale - 127)`, with one scale for 32 values of a row.

    The codes are uint8 [rows, columns / 2], the first of each two in the low half of its byte.
    The scales are uint8 [rows, columns / 32].
    """

    scales: Tensor

    def __post_init__(self) -> None:
        found = [(each.dtype, list(each.shape)) for each in (self.codes, self.scales)]
        rows, blocks = self.scales.shape[0], self.scales.shape[-1]
        if found != [(torch.uint8, [rows, blocks * _BLOCK // 2]), (torch.uint8, [rows, blocks])]:
            raise ValueError(f"{found} is not an MXFP4 matrix")

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 2

    @property
    def packing(self) -> Packing | None:
        return Packing("mxfp4", self.codes.stride(0), self.scales) if has_dense_rows(self.codes, self.scales) else None

    def torch_widened(self) -> Tensor:
        numbers = e2m1_pairs(self.codes.device).index_select(0, self.codes.flatten().int())
        powers = (self.scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)  # An exponent of 0 is a subnormal.
        return numbers.view(-1, _BLOCK).mul_(powers.reshape(-1, 1)).view(self.stored_shape)


@dataclass(frozen=True)
class Nvfp4(PackedMatrix):
    """Each value is an E2M1 code times `scale / divisor`, with one scale for 16 values of a row.

    The codes are like MXFP4's. The scales are [rows, columns / 16], and the divisor is one float32.
    """

    scales: Tensor
    divisor: Tensor

    def __post_init__(self) -> None:
        if (self.codes.dtype, self.codes.shape) != (torch.uint8, (len(self.scales), self.scales.shape[1] * 8)):
            raise ValueError(f"{list(self.codes.shape)} and {list(self.scales.shape)} are not an NVFP4 matrix")

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1] * 2

    @property
    def packing(self) -> Packing | None:
        if self.scales.dtype is not torch.float8_e4m3fn or not has_dense_rows(self.codes, self.scales):
            return None
        return Packing("nvfp4", self.codes.stride(0), self.scales, self.divisor)

    def torch_widened(self) -> Tensor:
        numbers = e2m1_pairs(self.codes.device).index_select(0, self.codes.flatten().int())
        return numbers.view(-1, 16).mul_((self.scales.float() / self.divisor).reshape(-1, 1)).view(self.stored_shape)


@cache
def e2m1_pairs(device: torch.device) -> Tensor:
    """The two values that each byte stands for."""
    values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.float32, device=device)
    return torch.stack([values.expand(16, 16), values[:, None].expand(16, 16)], 2).view(256, 2)
