"""Quantises to NF4 and FP4, with the codes and scales that bitsandbytes gives on a CPU, bit for bit."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.kernels.library import launch, variant
from shardwise.kernels.matrix import PLAIN_DTYPES, RUN

# NF4's values are quantiles of the normal distribution (Dettmers et al., QLoRA, appendix E).
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_TABLES = {"nf4": _NF4, "fp4": (*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES))}
_LEAST_SCALE = 1e-38


def four_bit_table(kind: str) -> Tensor:
    """What the 16 codes of nf4 or fp4 stand for, between -1 and 1."""
    return torch.tensor(_TABLES[kind], dtype=torch.float32, device="cpu")


@cache
def _intervals(kind: str) -> tuple[Tensor, Tensor]:
    """The ascending midpoints between the table's values, and the code of each interval that they bound."""
    values, order = four_bit_table(kind).sort(stable=True)
    return (values[:-1] + values[1:]) / 2, order.byte()


def to_four_bits(numbers: Tensor, kind: str, block: int) -> tuple[Tensor, Tensor]:
    """The flat codes and scales of a "four_bits" matrix. The numbers are on the host. The last block may be short."""
    flat = numbers.contiguous().view(-1) if numbers.dtype in PLAIN_DTYPES else numbers.float().reshape(-1)
    codes = flat.new_empty(-(-len(flat) // 2), dtype=torch.uint8)
    scales = flat.new_empty(-(-len(flat) // block), dtype=torch.float32)
    blocks = len(flat) // block if variant() and flat.is_cpu and block % RUN == 0 else 0
    if blocks:
        sizes = blocks, block, PLAIN_DTYPES.index(flat.dtype), torch.get_num_threads()
        launch("to_four_bits", flat, *_intervals(kind), codes, scales, *sizes)
    if (done := blocks * block) < len(flat):
        codes[done // 2 :], scales[blocks:] = _in_torch(flat[done:].float(), kind, block)
    return codes, scales


def _in_torch(flat: Tensor, kind: str, block: int) -> tuple[Tensor, Tensor]:
    blocks = functional.pad(flat, (0, -len(flat) % block)).view(-1, block)
    scales = blocks.abs().amax(1)
    scaled = (blocks * scales.clamp(min=_LEAST_SCALE).reciprocal()[:, None]).view(-1)
    if rest := len(flat) % block:  # bitsandbytes divides a short block, which rounds differently
        scales[-1:].clamp_(min=_LEAST_SCALE)
        scaled[-block:] = functional.pad(flat[-rest:] / scales[-1], (0, block - rest))
    bounds, order = _intervals(kind)
    codes = order.index_select(0, torch.bucketize(scaled[: len(flat) + len(flat) % 2], bounds, out_int32=True))
    return codes[::2] << 4 | codes[1::2], scales
