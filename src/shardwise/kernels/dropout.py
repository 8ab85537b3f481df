"""Dropout whose mask is computed from a seed, so that it need not be stored for backward."""

import torch
from torch import Tensor

from shardwise.kernels.library import launch, takes

_LEVELS = 1 << 24
_WORD = (1 << 32) - 1


def seeded_dropout(x: Tensor, rate: float, seed: int) -> Tensor:
    if not (0 <= rate < 1 and 0 <= seed <= _WORD):
        raise ValueError(f"cannot drop at the rate {rate} with the seed {seed}")
    if x.is_meta:
        return torch.empty_like(x)
    if not takes(x):
        return torch_seeded_dropout(x, rate, seed)
    x = x.contiguous()
    y = torch.empty_like(x)
    threshold = round(rate * _LEVELS)
    launch("dropout", x, y, x.numel(), seed, threshold, torch.get_num_threads(), 1 / (1 - rate))
    return y


def torch_seeded_dropout(x: Tensor, rate: float, seed: int) -> Tensor:
    hashes = (torch.arange(x.numel(), device=x.device) * 0x9E3779B1 + seed) & _WORD
    hashes = (hashes ^ hashes >> 16) * 0x85EBCA6B & _WORD
    hashes = (hashes ^ hashes >> 13) * 0xC2B2AE35 & _WORD
    return x * ((hashes >> 8 >= round(rate * _LEVELS)).view(x.shape) * (1 / (1 - rate))).to(x.dtype)
